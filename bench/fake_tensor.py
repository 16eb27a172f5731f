#!/usr/bin/env python3
"""Propagates archives with PyTorch's FakeTensor and with refold, each from an empty cache."""

import argparse
import json
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class FirstPass:
    seconds: float
    hits: int
    misses: int
    bypasses: dict[str, int]


def with_pytorch(archive: Path) -> FirstPass:
    import torch
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.fake_tensor import FakeTensorMode

    module = torch.export.load(archive).graph_module
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    mode = torch._guards.detect_fake_mode(inputs)
    FakeTensorMode.cache_clear()
    mode.shape_env.fake_tensor_cache.clear()
    with mode, enable_python_dispatcher():
        start = time.perf_counter()
        torch.fx.Interpreter(module).run(*inputs)
        seconds = time.perf_counter() - start
    counts = FakeTensorMode.cache_info()
    return FirstPass(seconds, counts.hits, counts.misses, dict(counts.bypasses))


def with_refold(refold: Path, archive: Path) -> FirstPass:
    """The median over fresh processes."""
    command = [str(refold), "propagate", str(archive), "--json"]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(9)]
    seconds, cache = (
        statistics.median(run["seconds"]["propagate"] for run in runs),
        runs[0]["cache"],
    )
    return FirstPass(seconds, cache["hits"], cache["misses"], cache["bypasses"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", type=Path, nargs="+")
    parser.add_argument("--bin", type=Path, default=Path("build/release/bin"))
    options = parser.parse_args()
    for archive in options.archives:
        theirs, ours = with_pytorch(archive), with_refold(options.bin / "refold", archive)
        print(f"{archive.stem}: {theirs.seconds / ours.seconds:,.0f} times faster")
        print(f"  PyTorch: {theirs}\n  refold:  {ours}")


if __name__ == "__main__":
    main()

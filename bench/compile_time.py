#!/usr/bin/env python3
"""Measures what it costs to compile a decoder, in CPU seconds with g++ included.

Each cell is a fresh process whose caches have nothing of the model, and covers the first two
steps. Not counted: imports, building the model, and the start-up that Inductor has whatever the
model (loading, probing the C++ compiler and precompiling its header), unless --with-start-up is
given. A step of `generate` makes eight tokens, with transformers' own cache, which grows.

    plain     torch.compile with Inductor
    compile   refold.compile
    repeats   refold.compile with repeats_only
    refold    torch.compile with refold's backend
    marked    each layer marked by hand with nested_compile_region
    layers    layer.compile() on each layer, with the rest left eager
    tracing   Dynamo alone, with the eager backend

--work also takes the set-ups of training_setups.py. Of two ranks, the first is measured. Each has
caches of its own, so that neither is spared a part of the work.

bench/step_cost.py measures the compiled model's speed and memory.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import json
import logging.handlers
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

WORK = ("prefill", "decoding", "training", "generate")
SETUPS = ("trainer", "ddp", "fsdp", "tensor_parallel", "mixtral", "whisper", "vit")
METHODS = ("plain", "compile", "repeats", "refold", "marked", "layers", "tracing")


class CellFailed(Exception):
    pass


def cpu_seconds() -> float:
    """User and system time, of this process and of the children that it has waited for."""
    return sum(os.times()[:4])


def start_up() -> dict[str, Any]:
    import torch

    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))
    return {}


def measure(
    kind: str, layers: int, method: str, width: int, architecture: str, with_start_up: bool
) -> dict[str, Any]:
    import torch
    from decoder_work import compile_with, make_work

    if torch.distributed.is_initialized() and torch.distributed.get_rank():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] += "-of-other-rank"
    work = make_work(kind, layers, width, batch=2, tokens=64, architecture=architecture)
    if not with_start_up:
        start_up()
    # Or whichever method comes to the threshold pays for collecting what the imports have made.
    gc.collect()

    logged = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logging.getLogger("torch._dynamo").addHandler(logged)
    counters = torch._dynamo.utils.counters
    counters.clear()
    before, children, start = cpu_seconds(), sum(os.times()[2:4]), time.perf_counter()
    compiled = compile_with(method, work)
    # The second step shows a method that has to compile again once the cache has moved on.
    for _ in range(2):
        work.step(compiled)
    return {
        "seconds": cpu_seconds() - before,
        "in_children": sum(os.times()[2:4]) - children,
        "wall": time.perf_counter() - start,
        "graphs": counters["stats"]["unique_graphs"],
        "disk_hits": counters["inductor"]["fxgraph_cache_hit"],
        "disk_misses": counters["inductor"]["fxgraph_cache_miss"],
        "hit_limit": any("recompile_limit" in record.getMessage() for record in logged.buffer),
    }


def run_cell(cell: list[Any]) -> dict[str, Any]:
    from training_setups import on_each_rank

    return on_each_rank(cell[0], lambda: measure(*cell))


def in_fresh_process(cell: list[Any], cache: str) -> dict[str, Any]:
    # With one compile thread there is no pool of workers, whose time would go uncounted.
    settings = {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, __file__, "--cell", json.dumps(cell)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        errors = [line for line in done.stderr.splitlines() if line[:1].isalpha() and ": " in line]
        raise CellFailed(errors[-1] if errors else f"exit status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def cache_after_start_up() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    in_fresh_process([], folder.name)
    return folder


@contextlib.contextmanager
def new_cache() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cache", "cache-of-other-rank"):
            shutil.copytree(cache_after_start_up().name, f"{folder}/{name}")
        yield f"{folder}/cache"


def cold_start(cell: list[Any]) -> dict[str, Any]:
    with new_cache() as cache:
        return in_fresh_process(cell, cache)


def summary(runs: list[dict[str, Any]]) -> str:
    def median(field: str) -> float:
        return statistics.median(run[field] for run in runs)

    notes = [f"{median('in_children'):.1f} s in g++ and probes", f"wall {median('wall'):.1f} s"]
    notes.append(f"graphs traced {median('graphs'):g}")
    notes.append(f"disk cache hits {median('disk_hits'):g}, misses {median('disk_misses'):g}")
    if len(runs) > 1:
        notes.insert(0, "median of " + ", ".join(f"{run['seconds']:.2f}" for run in runs))
    if any(run["hit_limit"] for run in runs):
        notes.append("hit the recompile limit, so some layers were not compiled")
    return f"{median('seconds'):6.2f} s  ({'; '.join(notes)})"


def report(cell: list[Any], repeats: int, restarts: bool) -> None:
    kind, layers, method, _, architecture, _ = cell
    label = f"{kind:8} {f'{layers:3} layers' if layers else architecture}  {method:7}"
    try:
        if not restarts:
            print(label, "cold", summary([cold_start(cell) for _ in range(repeats)]))
            return
        with new_cache() as cache:
            print(label, "cold", summary([in_fresh_process(cell, cache)]), flush=True)
            print(label, "warm", summary([in_fresh_process(cell, cache) for _ in range(repeats)]))
    except CellFailed as error:
        print(label, "fails:", error)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", nargs="+", choices=WORK + SETUPS, default=WORK)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 32, 80])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--architecture", default="llama", help="a model_type of transformers")
    parser.add_argument(
        "--pretrained",
        metavar="OWNER/MODEL",
        help="a decoder on the Hugging Face hub, with its own depth, width and weights",
    )
    parser.add_argument("--with-start-up", action="store_true", help="count Inductor's start-up")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many")
    parser.add_argument(
        "--warm-restart",
        action="store_true",
        help="fill the caches with one cold start, then repeat fresh processes that use them",
    )
    parser.add_argument("--cell", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cell is not None:
        print(json.dumps(run_cell(options.cell) if options.cell else start_up()))
        return
    depths = [None] if options.pretrained else options.layers
    shared = [options.width, options.pretrained or options.architecture, options.with_start_up]
    for cell in itertools.product(options.work, depths, options.methods):
        report([*cell, *shared], options.repeats, options.warm_restart)
        sys.stdout.flush()


if __name__ == "__main__":
    main()

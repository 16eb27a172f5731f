#!/usr/bin/env python3
"""Compares cold compiles of a Llama, each in a fresh process with the disk caches off."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

WAYS = ("plain", "deduplication", "marked", "refold")


def prepare(way: str, layers: int, width: int, trains: bool) -> tuple[Callable[[], None], Any]:
    """One step of the compiled model, and refold's backend if it is used."""
    import torch
    import transformers

    import refold

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=max(2, width // 64),
        num_hidden_layers=layers,
        vocab_size=1000,
        use_cache=False,
    )
    model, tokens = transformers.LlamaModel(config).train(trains), torch.randint(1000, (2, 64))
    torch._dynamo.config.use_graph_deduplication = way == "deduplication"
    if way == "marked":
        layer = type(model.layers[0])
        layer.forward = torch.compiler.nested_compile_region(layer.forward)
    backend = refold.backend() if way == "refold" else "inductor"
    compiled = torch.compile(model, backend=backend)

    def step() -> None:
        with torch.set_grad_enabled(trains):
            output = compiled(tokens).last_hidden_state
        if trains:
            output.sum().backward()

    return step, backend


def seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_compile(way: str, layers: int, width: int, trains: bool) -> None:
    import torch

    step, backend = prepare(way, layers, width, trains)
    # Inductor's first compile probes the C++ compiler and imports its passes, whatever the model.
    torch.compile(lambda x: x.sin() + 1)(torch.ones(8))
    print(json.dumps({"compile": seconds(step), "own": getattr(backend, "seconds", 0)}))


def measure_run(layers: int, width: int, trains: bool) -> None:
    steps = [prepare(way, layers, width, trains)[0] for way in ("plain", "refold")]
    rounds = [[seconds(step) for step in steps] for _ in range(32)][2:]
    print(json.dumps({"ratio": statistics.median(ours / plain for plain, ours in rounds)}))


def in_fresh_process(way: str, layers: int, width: int, trains: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": cache,
            "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
        }
        command = [
            sys.executable,
            __file__,
            "--child",
            way,
            "--layers",
            str(layers),
            "--width",
            str(width),
        ]
        output = subprocess.check_output(command + ["--train"] * trains, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--train", action="store_true")
    parser.add_argument(
        "--run-time", action="store_true", help="compare the compiled models' speed"
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child == "run":
        return measure_run(options.layers[0], options.width, options.train)
    if options.child:
        return measure_compile(options.child, options.layers[0], options.width, options.train)
    for layers in options.layers:
        if options.run_time:
            ratio = in_fresh_process("run", layers, options.width, options.train)["ratio"]
            print(
                f"{layers} layers, width {options.width}: run time {ratio:.3f} of plain Inductor's"
            )
            continue
        for way in options.ways:
            taken = in_fresh_process(way, layers, options.width, options.train)
            share = (
                f", {taken['own'] / taken['compile']:.1%} of it in refold"
                if way == "refold"
                else ""
            )
            print(f"{layers} layers, {way}: {taken['compile']:.1f} s{share}", flush=True)
    return None


if __name__ == "__main__":
    main()

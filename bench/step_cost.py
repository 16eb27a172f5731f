#!/usr/bin/env python3
"""Compares a step's time and peak memory between ways of compiling.

Each method compiles its own copy of one decoder, in one process, and then they take steps in turn.
A ratio of times is the median over those rounds, against the first method. Memory is the most that
a step has allocated at once, as PyTorch's CPU allocator reports it: activations and gradients,
without weights or the compiler. compile_time.py describes the methods.
"""

import argparse
import functools
import itertools
import statistics
import subprocess
import sys
import time
from typing import Any

import torch
from decoder_work import Work, compile_with, make_work
from training_setups import SETUPS, Setup, on_each_rank

WORK = ("prefill", "decoding", "training")
METHODS = ("plain", "refold", "compile", "layers")


def step_seconds(work: Work | Setup, compiled: Any) -> float:
    work.reset()
    start = time.process_time()
    work.step(compiled)
    return time.process_time() - start


def peak_bytes(work: Work | Setup, compiled: Any) -> int:
    work.reset()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work.step(compiled)
        work.reset()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def compare(works: dict[str, Work | Setup], rounds: int) -> None:
    steps = {method: (work, compile_with(method, work)) for method, work in works.items()}
    methods = list(steps)
    for method in methods * 2:
        step_seconds(*steps[method])

    times: dict[str, list[float]] = {method: [] for method in methods}
    with torch.compiler.set_stance("fail_on_recompile"):
        for index in range(rounds):
            for method in reversed(methods) if index % 2 else methods:
                times[method].append(step_seconds(*steps[method]))
        peaks = {method: peak_bytes(*steps[method]) for method in methods}

    for method in methods:
        pairs = zip(times[method], times[methods[0]], strict=True)
        low, ratio, high = statistics.quantiles(own / first for own, first in pairs)
        print(
            f"  {method:8} {statistics.median(times[method]) * 1e3:7.1f} ms, {ratio:.3f} times "
            f"(quartiles {low:.3f} and {high:.3f}); "
            f"{peaks[method] / 2**20:7.2f} MiB, {peaks[method] / peaks[methods[0]]:.3f} times"
        )


def measure(kind: str, model: tuple, methods: list[str], rounds: int) -> None:
    torch._dynamo.reset()
    compare({method: make_work(kind, *model) for method in methods}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=(*WORK, *SETUPS), default=WORK)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--architecture", default="llama", help="a model_type of transformers")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="in decoding, the cache's length")
    parser.add_argument("--rounds", type=int, default=20, help="how many steps of each are timed")
    options = parser.parse_args()
    model = (options.layers, options.width, options.batch, options.tokens, options.architecture)
    if len(options.work) > 1:
        # A rank that is forked from a process that has compiled may hang.
        for kind in options.work:
            subprocess.run([sys.executable, *sys.argv, "--work", kind], check=True)
        return
    (kind,) = options.work
    print(f"{kind}, {options.layers} layers of width {options.width}", flush=True)
    on_each_rank(kind, functools.partial(measure, kind, model, options.methods, options.rounds))


if __name__ == "__main__":
    main()

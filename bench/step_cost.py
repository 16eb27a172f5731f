#!/usr/bin/env python3
"""Compares a step's time and peak memory with refold's backend and with plain Inductor.

Both compile one Llama of realistic width, in one process, and then take steps in turn. A ratio of
times is the median over those pairs. Memory is the most that a step has allocated at once, as
PyTorch's CPU allocator reports it: activations and gradients, without weights or the compiler.
"""

import argparse
import itertools
import statistics
import time
from typing import Any

import torch
from compile_time import WORK
from llama_work import Work, compile_with

METHODS = ("plain", "refold")


def step_seconds(work: Work, compiled: Any) -> dict[str, float]:
    work.reset()
    cpu, wall = time.process_time(), time.perf_counter()
    work.step(compiled)
    return {"CPU": time.process_time() - cpu, "wall": time.perf_counter() - wall}


def peak_bytes(work: Work, compiled: Any) -> int:
    work.reset()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work.step(compiled)
        work.zero_grad()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def compare(work: Work, rounds: int) -> None:
    compiled = {method: compile_with(method, work) for method in METHODS}
    for method in METHODS * 2:
        step_seconds(work, compiled[method])

    times: dict[str, list[dict[str, float]]] = {method: [] for method in METHODS}
    with torch.compiler.set_stance("fail_on_recompile"):
        for index in range(rounds):
            for method in reversed(METHODS) if index % 2 else METHODS:
                times[method].append(step_seconds(work, compiled[method]))
        plain_peak, our_peak = (peak_bytes(work, compiled[method]) / 2**20 for method in METHODS)

    for clock in ("CPU", "wall"):
        plain, ours = ([step[clock] * 1e3 for step in times[method]] for method in METHODS)
        low, ratio, high = statistics.quantiles(a / b for a, b in zip(ours, plain, strict=True))
        print(
            f"  {clock} time: {ratio:.3f} of plain Inductor's (quartiles {low:.3f} and {high:.3f}; "
            f"{statistics.median(ours):.1f} and {statistics.median(plain):.1f} ms)"
        )
    weights = sum(t.nbytes for t in (*work.parameters(), *work.buffers())) / 2**20
    print(
        f"  peak memory: {our_peak / plain_peak:.3f} of plain Inductor's "
        f"({our_peak:.2f} and {plain_peak:.2f} MiB); "
        f"{(our_peak + weights) / (plain_peak + weights):.3f} "
        f"with the {weights:.0f} MiB of weights and buffers"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="in decoding, the cache's length")
    parser.add_argument("--rounds", type=int, default=20, help="how many pairs of steps are timed")
    options = parser.parse_args()
    for kind in options.work:
        print(f"{kind}, {options.layers} layers of width {options.width}", flush=True)
        torch._dynamo.reset()
        work = Work(kind, options.layers, options.width, options.batch, options.tokens)
        compare(work, options.rounds)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Measures a compiled call without its kernels: the guards, the driver and the replay of writes.

Each graph is replaced by a function that returns what it returned at first. The methods take turns,
and each time is the least of all rounds.
"""

import argparse
import copy
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers
from decoder_work import Work

import refold

_CALLS = 20


def without_kernels(module: torch.fx.GraphModule, _examples: list[Any]) -> Callable[..., Any]:
    first: list[Any] = []

    def run(*operands: Any) -> Any:
        if not first:
            first.append(module(*operands))
        return first[0]

    return run


def calls(layers: int, has_cache: bool) -> dict[str, Callable[[], Any]]:
    work = Work("prefill", layers, width=64, batch=2, tokens=8, architecture="llama")
    cache = transformers.StaticCache(config=work.model.config, max_cache_len=64)
    work.model(work.ids, past_key_values=cache)

    def call_of(compiled: Any) -> Callable[[], Any]:
        own = copy.deepcopy(cache) if has_cache else None
        return lambda: compiled(work.ids, past_key_values=own, use_cache=has_cache)

    return {
        "plain": call_of(torch.compile(work.model, backend=without_kernels, fullgraph=True)),
        "compile": call_of(refold.compile(work.model, inner=without_kernels, fullgraph=True)),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=50)
    options = parser.parse_args()
    for has_cache in (False, True):
        methods = calls(options.layers, has_cache)
        best = dict.fromkeys(methods, float("inf"))
        for method in [*methods] * options.rounds:
            seconds = timeit.timeit(methods[method], number=_CALLS, timer=time.process_time)
            best[method] = min(best[method], seconds / _CALLS)
        times = ", ".join(f"{method} {it * 1e6:.0f}" for method, it in best.items())
        ratio = best["compile"] / best["plain"]
        print(f"{'With' if has_cache else 'Without'} a cache: {times} microseconds ({ratio:.2f})")


if __name__ == "__main__":
    main()

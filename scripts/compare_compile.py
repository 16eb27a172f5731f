#!/usr/bin/env python3
"""Compares refold.compile with eager execution on transformers, timm and diffusers.

Each model is called as it comes, once for inference and once for a step of training. It is tried
with `fullgraph` first. If that is refused, the obstacle is named and the model is tried without.
"""

import argparse
import collections
import copy
import fnmatch
import sys
import warnings
from typing import Any

import numpy
import torch
from narrow_models import MODELS

import refold


def observe(run: Any, model: torch.nn.Module, inputs: dict[str, Any], trains: bool) -> Any:
    torch.manual_seed(1)
    numpy.random.seed(1)
    with torch.set_grad_enabled(trains):
        result = run(**inputs)
        first = result if isinstance(result, torch.Tensor) else result[0]
    if trains:
        (first * torch.arange(first.numel()).cos().view(first.shape)).mean().backward()
    # A compiled part gives a gradient of zero to a weight that no loss reaches.
    gradients = [torch.zeros_like(it) if it.grad is None else it.grad for it in model.parameters()]
    return [first, *gradients, *model.buffers()]


def is_close(got: list[torch.Tensor], want: list[torch.Tensor]) -> bool:
    def limit(tensor: torch.Tensor) -> float:
        return 2e-3 * max(tensor.nan_to_num().abs().max().item(), 0.1) if tensor.numel() else 0

    pairs = [(a.double(), b.double()) for a, b in zip(got, want, strict=True)]
    return all(torch.allclose(a, b, 0, limit(b), equal_nan=True) for a, b in pairs)


def compare(name: str, trains: bool, inner: str) -> tuple[str, str]:
    torch.manual_seed(0)
    example = MODELS[name]()
    model: Any = example.model.model
    model.train(trains)
    ours, outcome, obstacle = copy.deepcopy(model), "whole", ""
    want = observe(model, model, example.inputs, trains)
    try:
        got = observe(
            refold.compile(ours, inner=inner, fullgraph=True), ours, example.inputs, trains
        )
    except refold.TraceError as error:
        outcome, obstacle = "local", str(error)
        got = observe(refold.compile(ours, inner=inner), ours, example.inputs, trains)
    return outcome if is_close(got, want) else "differs", obstacle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="globs, such as 'qwen*'")
    parser.add_argument("--inner", default="aot_eager")
    parser.add_argument("--part", default="1/1", help="such as 2/5: every fifth, from the second")
    options = parser.parse_args()
    part, parts = map(int, options.part.split("/"))
    names = [name for name in MODELS if any(fnmatch.fnmatch(name, p) for p in options.names)]
    warnings.simplefilter("ignore")
    outcomes = collections.Counter[str]()
    for name in names[part - 1 :: parts]:
        for work in ("inference", "training"):
            torch._dynamo.reset()
            try:
                outcome, detail = compare(name, work == "training", options.inner)
            except Exception as error:
                outcome, detail = "error", repr(error)
            outcomes[outcome] += 1
            print(f"{name}, {work}: {outcome} {detail:.300}", flush=True)
    print(dict(outcomes))
    return 1 if outcomes["differs"] + outcomes["error"] else 0


if __name__ == "__main__":
    sys.exit(main())

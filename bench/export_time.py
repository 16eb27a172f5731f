"""Times refold.export and refold.decompose beside PyTorch's, on a narrow Llama, in CPU seconds.

python bench/export_time.py [--layers 80] [export] [decompose] [depth] [calls] [memory]
"""

import argparse
import gc
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import LlamaConfig, LlamaModel

import refold
from refold._trace import run

FREE = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
EXPORTERS: dict[str, Callable[..., Any]] = {
    "torch": torch.export.export,
    "flat": refold.export,
    "folded": lambda *args, **options: refold.export(*args, **options, fold=True),
}


class Llama(torch.nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes, **heads)
        self.model = LlamaModel(config).eval()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens)[0]


def example() -> tuple[torch.Tensor]:
    return (torch.randint(3, 60, (3, 11)),)


def seconds(work: Callable[..., Any], *args: Any, repeats: int = 1, **options: Any) -> float:
    """The median. Each export starts from an empty dispatch cache."""
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        result = work(*args, **options)
        times.append(time.process_time() - start)
        del result
    return sorted(times)[repeats // 2]


def compare_exports(layers: int) -> None:
    model = Llama(layers)
    for form, shapes in (("static", None), ("dynamic", FREE)):
        theirs = seconds(torch.export.export, model, example(), dynamic_shapes=shapes)
        print(f"{form}: torch.export.export {theirs:.2f} s")
        for name, work in (*list(EXPORTERS.items())[1:], ("analyze", refold.analyze)):
            ours = seconds(work, model, example(), dynamic_shapes=shapes, repeats=3)
            print(f"  {name} {ours:.3f} s, {theirs / ours:.1f}x", flush=True)


def compare_decompositions(layers: int) -> None:
    model = Llama(layers)
    flat, folded = (refold.export(model, example(), fold=fold) for fold in (False, True))
    theirs = seconds(flat.run_decompositions)
    print(f"run_decompositions {theirs:.2f} s")
    for name, program in (("flat", flat), ("folded", folded)):
        ours = seconds(refold.decompose, program)
        print(f"  refold.decompose of the {name} program {ours:.2f} s, {theirs / ours:.1f}x")


def compare_depths(layers: int) -> None:
    models = Llama(layers), Llama(10 * layers)
    for name in ("flat", "folded"):
        for form, shapes in (("static", None), ("dynamic", FREE)):
            few, many = (
                seconds(EXPORTERS[name], model, example(), dynamic_shapes=shapes, repeats=3)
                for model in models
            )
            print(f"{name} {form}: {few:.3f} s, and {many:.3f} s at ten times the layers", end="")
            print(f", {many / few:.1f}x", flush=True)


def compare_calls(layers: int) -> None:
    model, tokens = Llama(layers), example()
    calls = refold.analyze(model, tokens).nodes
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def on_fake_tensors() -> None:
        with mode:
            model(mode.from_tensor(tokens[0]))

    for name, work in {
        "eager": lambda: model(*tokens),
        "refold's trace": lambda: run.trace(model, tokens, {}, None, is_for_folding=True),
        "with dynamic shapes": lambda: run.trace(model, tokens, {}, FREE, is_for_folding=True),
        "PyTorch's fake tensors": on_fake_tensors,
    }.items():
        print(f"{name}: {seconds(work, repeats=5) / calls * 1e6:.1f} us for each of {calls} calls")


def compare_memory(layers: int) -> None:
    for name in EXPORTERS:
        subprocess.run(
            [sys.executable, __file__, f"--layers={layers}", f"--peak={name}"], check=True
        )


def print_peak(name: str, layers: int) -> None:
    model, before = Llama(layers), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    EXPORTERS[name](model, example())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{name}: a peak of {peak / 1024:.0f} MiB, from {before / 1024:.0f} before the export")


def main() -> None:
    parts = {
        "export": compare_exports,
        "decompose": compare_decompositions,
        "depth": compare_depths,
        "calls": compare_calls,
        "memory": compare_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--peak", choices=EXPORTERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peak:
        return print_peak(options.peak, options.layers)
    # Both sides import much on their first call.
    for export in EXPORTERS.values():
        export(Llama(2), example(), dynamic_shapes=FREE)
    for name in options.parts or parts:
        if name == "decompose":
            refold.decompose(refold.export(Llama(2), example()))
        parts[name](options.layers)
    return None


if __name__ == "__main__":
    main()

"""Times of a cold compile and of a step, beside plain torch.compile and a compile of each layer."""

import statistics
import time

import gpu_models
import torch
from torch._inductor.utils import fresh_cache

import refold


def _each_layer(model, backend, mode):
    for layer in model.model.layers:
        layer.compile(backend=backend, mode=mode)
    return model


WAYS = {
    "refold.compile": lambda model, inner, mode: refold.compile(model, inner=inner, mode=mode),
    "torch.compile": lambda model, inner, mode: torch.compile(model, backend=inner, mode=mode),
    "each layer": _each_layer,
}


@torch.no_grad()
def _seconds(run, x):
    start = time.perf_counter()
    torch.compiler.cudagraph_mark_step_begin()
    # Reading a value waits for the device.
    run(x).logits[0, 0, 0].item()
    return time.perf_counter() - start


def print_times(device, inner, layers, width):
    print(f"A Llama of {layers} layers and width {width}, in inference, from an empty cache")
    has_graphs = inner == "inductor" and device.type == "cuda"
    for mode in (None, "reduce-overhead") if has_graphs else (None,):
        for name, way in WAYS.items():
            # Each layer's CUDA graph would write over the result of the layer before.
            if mode and way is _each_layer:
                continue
            model, x = gpu_models.llama(device, layers, width)
            torch.compiler.reset()
            with fresh_cache():
                run = way(model, inner, mode)
                first, *steps = (_seconds(run, x) for _ in range(25))
            step = statistics.median(steps[4:]) * 1e3
            print(f"  {name:15} {mode or '':16} first call {first:6.1f} s, step {step:7.2f} ms")

#!/usr/bin/env python3
"""Compares refold.export with torch.export.export on transformers, timm and diffusers.

They agree if they have one signature, call the same operators from the same modules and lines, and
give the same bits, also folded. With a dynamic batch they are run at a second size too.
"""

import argparse
import collections
import fnmatch
import math
import sys
import time
import warnings
from typing import Any

import torch
from narrow_models import MODELS, Example
from torch.export import Dim, ExportedProgram

import refold

# Each tracer has its own way with these, and they compute nothing.
_BOOKKEEPING = ("aten._assert", "aten.sym_", "aten.lift_fresh", "aten.detach")


def operators(program: ExportedProgram) -> collections.Counter[tuple]:
    graphs = (module.graph for module in program.graph_module.modules() if hasattr(module, "graph"))
    return collections.Counter(
        (name, [*node.meta["nn_module_stack"].values()][-1][0], node.meta["stack_trace"][-120:])
        for graph in graphs
        for node in graph.nodes
        if (name := str(node.target)).startswith("aten.") and not name.startswith(_BOOKKEEPING)
    )


def signature(program: ExportedProgram) -> Any:
    specs = [*program.graph_signature.input_specs, *program.graph_signature.output_specs]
    named = [(s.kind, s.target) for s in specs if s.kind.name != "CONSTANT_TENSOR"]
    return named, program.graph_signature.user_inputs, program.call_spec


def result(module: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            return module(inputs).nan_to_num().tolist()
    except Exception:
        return "refused"


def compare(example: Example, is_dynamic: bool) -> tuple[str, str, float]:
    """The outcome, its detail, and how many times as fast refold was."""
    model, args = example.model.eval(), (example.inputs,)
    free = {name: dict.fromkeys((0, *example.free.get(name, ())), Dim.AUTO) for name in args[0]}
    shapes = (free,) if is_dynamic else None
    start = time.process_time()
    try:
        theirs = torch.export.export(model, args, dynamic_shapes=shapes)
    except Exception as error:
        return "PyTorch fails", repr(error), 0
    middle = time.process_time()
    try:
        ours = refold.export(model, args, dynamic_shapes=shapes, fallback=False)
        speed = (middle - start) / (time.process_time() - middle)
        folded = refold.export(model, args, dynamic_shapes=shapes, fallback=False, fold=True)
    except Exception as error:
        return "falls back" if "cannot trace" in str(error) else "differs", repr(error), 0
    if signature(ours) != signature(theirs):
        return "differs", "in its signature", speed
    if (a := operators(ours)) != (b := operators(theirs)):
        return "differs", f"extra {list(a - b)[:1]}, missing {list(b - a)[:1]}", speed
    if operators(refold.inline(folded)) != b:
        return "differs", "in the operators of the folded program", speed
    modules = [program.module() for program in (theirs, ours, folded)]
    for inputs in (args[0], {name: torch.cat([x, x[1:]]) for name, x in args[0].items()}):
        expected, *others = (result(module, inputs) for module in modules)
        if (expected == "refused" and inputs is args[0]) or any(it != expected for it in others):
            return "differs", f"in its results, where PyTorch's is {expected!s:.20}", speed
    return "agrees", "", speed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="globs, such as 'qwen*'")
    parser.add_argument("--form", choices=["static", "dynamic"], help="both by default")
    parser.add_argument("--part", default="1/1", help="such as 2/5: every fifth, from the second")
    options = parser.parse_args()
    part, parts = map(int, options.part.split("/"))
    names = [name for name in MODELS if any(fnmatch.fnmatch(name, p) for p in options.names)]
    warnings.simplefilter("ignore")
    outcomes, speeds = collections.Counter[str](), []
    for name in names[part - 1 :: parts]:
        for form in [options.form] if options.form else ["static", "dynamic"]:
            torch.manual_seed(0)
            try:
                outcome, detail, speed = compare(MODELS[name](), form == "dynamic")
            except Exception as error:
                outcome, detail, speed = "error", repr(error), 0
            outcomes[outcome] += 1
            speeds += [math.log(speed)] if speed else []
            print(f"{name}.{form}: {outcome}, {speed:.0f}x {detail:.500}", flush=True)
    print(f"{dict(outcomes)}; {math.exp(sum(speeds) / max(len(speeds), 1)):.1f}x as fast")
    return 0 if outcomes["agrees"] and not outcomes["differs"] + outcomes["error"] else 1


if __name__ == "__main__":
    sys.exit(main())

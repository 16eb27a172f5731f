"""`analyze` and `fold` for an `ExportedProgram` or an FX graph module."""

import copy
import functools
import itertools
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from refold._describe import Description, Settings
from refold._outline import Outliner
from refold._report import Report

_TESTED_VERSION = "2.14"


@functools.cache
def warn_if_untested() -> None:
    if not torch.__version__.startswith(f"{_TESTED_VERSION}."):
        message = (
            f"refold is tested with PyTorch {_TESTED_VERSION}, and this is {torch.__version__}"
        )
        warnings.warn(message, stacklevel=4)


def _graph_module(program: Any) -> fx.GraphModule:
    warn_if_untested()
    module = program.graph_module if isinstance(program, ExportedProgram) else program
    if not isinstance(module, fx.GraphModule):
        raise TypeError(
            f"expected an ExportedProgram or an FX graph module, but got {type(program).__name__}; "
            "make one with torch.export.export"
        )
    return module


def _describe(
    program: Any, module: fx.GraphModule, min_nodes: int, pure: Collection[str]
) -> Description:
    trained: set[str] = set()
    named: set[str] = set()
    if isinstance(program, ExportedProgram):
        parameters = program.graph_signature.inputs_to_parameters
        trained = {
            name for name, key in parameters.items() if program.state_dict[key].requires_grad
        }
        signatures = [entry.signature for entry in program.module_call_graph if entry.signature]
        named = {value.name for call in signatures for value in (*call.inputs, *call.outputs)}
    return Description(module, Settings(min_nodes, pure, trained=trained, named=named))


def _copy_graph(module: fx.GraphModule) -> fx.GraphModule:
    """A module of the same class with a graph of its own, and the same weights and submodules."""
    copied = copy.copy(module)
    tables = ("_modules", "_parameters", "_buffers", "meta")
    state = {
        key: copy.copy(value) if key in tables or key.endswith("_hooks") else value
        for key, value in vars(module).items()
    }
    vars(copied).update(state)
    graph = fx.Graph(tracer_cls=module.graph._tracer_cls)
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].name = node.name
    graph._codegen = copy.deepcopy(module.graph._codegen)
    copied._replace_hooks = []
    copied.graph = graph
    module.graph.owning_module = module
    return copied


def analyze(program: Any, min_nodes: int, pure: Collection[str]) -> Report:
    described = _describe(program, _graph_module(program), min_nodes, pure)
    return Report(described.find_regions(type(program).__name__)[0])


def fold(program: Any, min_nodes: int, pure: Collection[str]) -> Any:
    module = _copy_graph(_graph_module(program))
    described = _describe(program, module, min_nodes, pure)
    names = (f"refold_{number}" for number in itertools.count())
    outliner = Outliner(module, described, names, keeps_examples=True)
    for calls in described.find_regions(type(program).__name__)[1]:
        outliner.outline(calls)
    module.recompile()
    if isinstance(program, ExportedProgram):
        return program._update(module, copy.deepcopy(program.graph_signature))
    return module

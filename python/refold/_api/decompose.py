"""`decompose`: fold, lower each distinct body once, and inline."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from refold._api import programs
from refold._emit.inline import inline, is_call
from refold._report import recording
from refold._torch import collector, private

# A smaller region takes PyTorch longer to call than to lower.
_MIN_NODES = 12
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _graphs(program: ExportedProgram) -> list[fx.GraphModule]:
    return [it for it in program.graph_module.modules() if isinstance(it, fx.GraphModule)]


def _has_calls(program: ExportedProgram) -> bool:
    return any(is_call(node) for module in _graphs(program) for node in module.graph.nodes)


def _tidy(graph: fx.Graph) -> None:
    """Removes what only the calls kept: unused results, and sizes that are read again."""
    output, sizes = graph.output_node(), dict[Any, fx.Node]()
    for node in graph.nodes:
        if isinstance(value := node.meta.get("val"), _SYMBOLIC) and node.op == "call_function":
            is_read = node.target is torch.ops.aten.sym_size.int
            if is_read or not isinstance(node.target, private.OpOverload):
                key = private.first_expression(value) if is_read else (node.target, node.args)
                if sizes.setdefault(key, node) is not node and output not in node.users:
                    node.replace_all_uses_with(sizes[key])
    for node in reversed(graph.nodes):
        is_unused = not node.users and node.op == "call_function"
        if is_unused and node.meta.get("val") is not None and not node.is_impure():
            graph.erase_node(node)


@collector.paused()
def _lower_each_body_once(program: ExportedProgram, table: Any) -> ExportedProgram | None:
    folded = program if _has_calls(program) else programs.fold(program, _MIN_NODES, (), False)
    if not _has_calls(folded):
        return None
    try:
        with recording.phase("lowering"):
            lowered = folded.run_decompositions(table)
    except Exception as error:
        # Lowering may give a body what PyTorch refuses there. A fault of the program's recurs.
        recording.note_plan(None)
        recording.note_fallback(
            f"the graph is lowered flat, since its bodies gave {error!r}. "
            "The result is the same; run_decompositions would save the attempt"
        )
        return None
    # The signatures of submodules name values that may have no other use.
    names_values = any(entry.signature for entry in lowered.module_call_graph[1:])
    with recording.phase("inlining"):
        return inline(lowered, None if names_values else _tidy)


def decompose(program: Any, table: Mapping[Any, Any] | None) -> ExportedProgram:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"expected an ExportedProgram, but got {type(program).__name__}")
    lowered = _lower(program, table)
    # PyTorch finds the guards anew, and misses some of a program that was loaded.
    guards = dict.fromkeys([*private.guards_code(lowered), *private.guards_code(program)])
    private.replace_parts(lowered, guards_code=list(guards))
    return lowered


def _lower(program: ExportedProgram, table: Mapping[Any, Any] | None) -> ExportedProgram:
    with recording.graph("decompose of ExportedProgram"):
        recording.note_module(program.graph_module, is_folded=not _has_calls(program))
        if (lowered := _lower_each_body_once(program, table)) is not None:
            return lowered
        with recording.phase("lowering"):
            return (inline(program) if _has_calls(program) else program).run_decompositions(table)

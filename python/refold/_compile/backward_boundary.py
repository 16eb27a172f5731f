"""Hooks that mend what a compiled backward pass takes and gives.

It reads a lazily conjugated or negated gradient as if it were plain. And it gives zeros to an
operand that only unused results depend on, so an optimiser would move a weight that it should skip.
"""

import collections
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from refold._fx.examples import SYMBOLIC
from refold._torch import private

_COMPILED_NODE = "CompiledFunctionBackward"


def _written(node: fx.Node) -> list[Any]:
    """The arguments that it writes, with None for any that it may."""
    if not isinstance(node.target, private.OpOverload):
        return [None] * (node.op.startswith("call_") and node.target is not operator.getitem)
    arguments = private.schema(node.target).arguments
    places = [at for at, it in enumerate(arguments) if it.alias_info and it.alias_info.is_write]
    return [
        node.args[0] if at == 0 and node.args and type(node.args[0]) is fx.Node else None
        for at in places
    ]


def _sources(graph: fx.Graph, storages: Mapping[Any, int | None]) -> list[int]:
    """For each result, a bit for each input that it may depend on."""
    bits = {node: 1 << at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    # A write reaches other views, to which no edge leads. Under None are those to any storage.
    writes = collections.defaultdict[int | None, int](int)

    def now(node: fx.Node) -> int:
        if isinstance(node.meta.get("val"), SYMBOLIC):
            return 0
        storage = storages.get(node)
        seen = writes.values() if storage is None else (writes[storage], writes[None])
        return functools.reduce(operator.or_, seen, bits[node])

    for node in graph.nodes:
        bits[node] = functools.reduce(
            operator.or_, map(now, node.all_input_nodes), bits.get(node, 0)
        )
        if node.target is torch.ops.aten.detach.default:
            bits[node] = 0
        for target in _written(node):
            writes[storages.get(target)] |= bits[node]
    results = private.tree_leaves(graph.output_node().args)
    return [now(it) if isinstance(it, fx.Node) else 0 for it in results]


def _has_edges_to(node: Any, tensors: Sequence[Tensor]) -> bool:
    """In this order, but for those that the compiler has detached."""
    edges = node.next_functions
    return len(edges) == len(tensors) and all(
        getattr(to, "variable", None) is tensor or (to, at) == (tensor.grad_fn, tensor.output_nr)
        for (to, at), tensor in zip(edges, tensors, strict=True)
        if to is not None
    )


def _resolved(given: tuple) -> tuple | None:
    if not any(it is not None and (it.is_conj() or it.is_neg()) for it in given):
        return None
    return tuple(it if it is None else it.resolve_conj().resolve_neg() for it in given)


def _takes_none(node: Any, is_internal: bool) -> bool:
    """Autograd still visits what lies upstream, and would give a hook of the user's None."""
    if (leaf := getattr(node, "variable", None)) is not None:
        return not private.has_gradient_hooks(leaf)
    return is_internal and type(node).__name__ == _COMPILED_NODE


class BackwardBoundary:
    """It is made before the compiler gets the graph, which it may change."""

    def __init__(self, graph: fx.Graph, storages: Mapping[Any, int | None]) -> None:
        self._sources = _sources(graph, storages)
        # The first call finds a result that has the node, and where each gradient belongs.
        self._has_looked = False
        self._result: int | None = None
        self._operands: list[int] = []
        self._sources_by_slot: dict[int, int] = {}

    def add_hooks(self, results: Sequence[Any], internal: int, *arguments: Any) -> None:
        """After each call. `internal` has a bit for each argument that no user can reach."""
        if not self._has_looked:
            self._find_node(arguments, results)
        node: Any = None if self._result is None else results[self._result].grad_fn
        if type(node).__name__ == _COMPILED_NODE:
            node.register_prehook(_resolved)
            node.register_hook(functools.partial(self._prune, internal))

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """For a whole graph."""

        def run(*arguments: Any) -> Any:
            results = compiled(*arguments)
            self.add_hooks(results, 0, *arguments)
            return results

        return run

    def _find_node(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        operands = [at for at, it in enumerate(arguments) if isinstance(it, Tensor)]
        tensors = [arguments[at] for at in operands]
        own = {
            at: result
            for at, result in enumerate(results)
            if type(node := getattr(result, "grad_fn", None)).__name__ == _COMPILED_NODE
            and not any(result is it for it in tensors)
            and _has_edges_to(node, tensors)
        }
        self._operands = operands
        self._sources_by_slot = {it.output_nr: self._sources[at] for at, it in own.items()}
        self._result, self._has_looked = next(iter(own), None), True

    def _prune(self, internal: int, found: tuple, given: tuple) -> tuple | None:
        used = [slot for slot, gradient in enumerate(given) if gradient is not None]
        if len(used) == len(given) or len(found) != len(self._operands):
            return None
        reached = 0
        for slot in used:
            reached |= self._sources_by_slot.get(slot, -1)
        rows = zip(self._operands, found, private.running_node().next_functions, strict=True)
        return tuple(
            None if not reached >> at & 1 and _takes_none(to, bool(internal >> at & 1)) else it
            for at, it, (to, _) in rows
        )

"""What each node without a rule does: observed once for each signature, or from its graphs."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from refold import _core
from refold._fx import arguments
from refold._fx.described import DescribedCall, DescribedGraph, items_of
from refold._fx.examples import example
from refold._fx.observer import Behaviour, Observer, is_foreign, unknown
from refold._torch import private
from refold._torch.ambient import Ambient


class Behaviours:
    """`obstacle` says why nothing in the graph may be shared, if a node has given a reason."""

    def __init__(self, pure: Collection[str]) -> None:
        self.obstacle = ""
        self._pure = {name.replace("::", ".").removesuffix(".default") for name in pure}
        self._observer = Observer()
        self.live = self._observer.live
        self._known: dict[tuple[Any, ...], Behaviour] = {}

    def of(self, call: DescribedCall, graph: DescribedGraph, state: Ambient) -> Behaviour:
        node = call.node
        inner = [graph.inner[used] for used in node.all_input_nodes if used in graph.inner]
        if node.op == "call_module":
            call.op, call.identity = "a module call", str(node.target)
            seen = unknown("may do anything")
        elif call.op in self._pure:
            seen = Behaviour(is_local=True)
        elif inner:
            seen = _of_inner_graphs(node, graph, inner)
        elif isinstance(node.target, private.HigherOrderOperator):
            seen = unknown("is a higher-order operator without a graph, so it may do anything")
        elif state.transforms:
            seen = self._observer.observe(node)
            self._keep_live(node, seen)
        else:
            seen = self._observed(call, graph, state)
        call.is_local |= seen.is_local or call.identity.startswith("0x")
        return seen

    def _keep_live(self, node: fx.Node, seen: Behaviour) -> None:
        if seen.doubt or seen.is_stateful:
            return
        self.live[node] = seen.result
        if items_of(node, seen.result) is not None:
            self.live.update({user: seen.result[user.args[1]] for user in node.users})

    def _observed(self, call: DescribedCall, graph: DescribedGraph, state: Ambient) -> Behaviour:
        signature = _signature(call, graph, state)
        known = self._known.get(signature)
        if known is not None and not is_foreign(call.node.target):
            return known
        seen = self._observer.observe(call.node)
        if known is not None and known.trace != seen.trace:
            self.obstacle = f"{call.op} does different things to equal arguments"
        if not seen.is_stateful:
            self._known[signature] = seen
        return seen


def _signature(call: DescribedCall, graph: DescribedGraph, state: Ambient) -> tuple[Any, ...]:
    nodes = call.node.all_input_nodes
    places = {graph.numbers.get(used): at for at, used in enumerate(nodes)}
    result = example(call.node)
    return (
        call.op,
        call.identity,
        state,
        tuple(call.names),
        any(map(torch.is_tensor, result if isinstance(result, tuple | list) else [result])),
        *[_operand(graph, used) for used in nodes],
        *[
            places[item.value] if type(item) is _core.Use else arguments.text_of(item)
            for argument in call.arguments
            for item in (argument if type(argument) is list else (argument,))
        ],
    )


def _operand(graph: DescribedGraph, node: fx.Node) -> object:
    if node not in graph.numbers:
        return None
    value = graph.values[graph.numbers[node]]
    if type(value.facts) is tuple:
        return (value.facts[0], private.is_view(value.example))
    if type(value.facts) is _core.Opaque:
        # Only a subclass's description says all about it.
        return value.facts.text if private.is_wrapper_subclass(value.example) else node
    return (type(value.facts), value.facts)


def _of_inner_graphs(
    node: fx.Node, outer: DescribedGraph, inner: list[DescribedGraph]
) -> Behaviour:
    seen = Behaviour(is_local=any(graph.is_local for graph in inner))
    written: set[int | None] = set()
    for graph in inner:
        seen.effects |= graph.effects
        seen.has_sparse_gradient |= graph.has_sparse_gradient
        seen.doubt = seen.doubt or graph.doubt
        numbers = [number for call in graph.calls for number in call.written]
        written |= graph.storages(graph.inputs) & graph.storages(numbers)
    # Dynamo gives an inner graph the very examples of its operands; otherwise any may be meant.
    storages = [
        outer.storages([outer.numbers[used]] if used in outer.numbers else [])
        for used in node.all_input_nodes
    ]
    is_traceable = written <= set().union(*storages)
    seen.written = [
        at for at, own in enumerate(storages) if own & written or (own and not is_traceable)
    ]
    return seen

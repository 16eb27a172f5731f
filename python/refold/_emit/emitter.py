"""Makes an FX graph of one graph of a program.

The order of the nodes, the calls and the lifted numbers are the engine's. A subclass adds only what
its source knows better: how to write one of its own nodes.
"""

import abc
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from refold import _core
from refold._emit import draws
from refold._torch import private

# A value of a graph, in its source's terms.
ValueKey = Hashable


class Graph(NamedTuple):
    """A node is a `BodyCall`, or one of the source's. Lifted numbers are the last inputs."""

    inputs: list[Any]
    nodes: list[Any]
    outputs: list[Any]


def append_node(
    graph: fx.Graph, op: str, target: Any, args: tuple, kwargs: dict, name: str
) -> fx.Node:
    """A placeholder keeps its name even if that is one of Python's, as in `torch.export`."""
    unique = private.unique_name(graph, name)
    node = fx.Node(graph, name if op == "placeholder" else unique, op, target, args, kwargs)
    private.insert_node(graph, node)
    return node


class Emitter(abc.ABC):
    """`values` has what stands for each value so far."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self.values: dict[ValueKey, Any] = {}

    @abc.abstractmethod
    def add_node(self, node: Any) -> None:
        """One of the source's."""

    def value(self, key: Any) -> Any:
        return self.values[key]

    def add_nodes(self, nodes: Sequence[Any], add_call: Callable[[_core.BodyCall], None]) -> None:
        for node in nodes:
            if type(node) is _core.BodyCall:
                add_call(node)
            else:
                self.add_node(node)

    def add(
        self, op: str, target: Any, args: Any = (), kwargs: Any = None, name: str = "v"
    ) -> fx.Node:
        return self.graph.create_node(op, target, tuple(args), kwargs, name=name)

    def call(self, target: Callable[..., Any], *args: Any, name: str = "v") -> fx.Node:
        return self.add("call_function", target, args, name=name)

    def item(self, results: fx.Node, position: int, name: str = "refold_item") -> fx.Node:
        return self.call(operator.getitem, results, position, name=name)

    def placeholder(self, name: str = "") -> fx.Node:
        # Release 0.2 named them `arg`. Its entries in PyTorch's disk cache must not be found: they
        # detach no operand, and the key does not show that.
        name = name or f"operand{len(self.graph.nodes)}"
        return self.add("placeholder", name, name=name)

    def storages(self) -> dict[fx.Node, int]:
        """A number for the memory of each node for which that is known."""
        return {}

    def attribute(self, name: str, value: Any) -> fx.Node:
        self.attributes[name] = value
        return self.add("get_attr", name, name=name)

    def lifted_form(self, aten: Any, args: tuple) -> tuple[Any, tuple]:
        """What to call for an operator whose last argument has become an operand."""
        if aten not in draws.USES_OF_NOISE:
            return aten, args
        noise, use = draws.add_noise(self.graph, aten, *args), draws.USES_OF_NOISE[aten]
        return (use, (args[0], noise)) if use else (torch.ops.aten.alias.default, (noise,))

    def module(self) -> fx.GraphModule:
        return fx.GraphModule(self.attributes, self.graph)


class FunctionEmitter(Emitter):
    """For a graph that is run: a function, or the driver."""

    @abc.abstractmethod
    def add_inputs(self, inputs: list[Any]) -> None:
        """Those of the root."""

    @abc.abstractmethod
    def add_in_scopes(self, nodes: Sequence[Any]) -> None:
        """The nodes of a function. It enters the scopes that they lie in, and leaves them again."""

    @abc.abstractmethod
    def add_output(self, outputs: list[Any]) -> None:
        """That of the root."""


class Source(abc.ABC):
    """What a program that was folded into functions came from."""

    folding: _core.Folding

    @abc.abstractmethod
    def graph(self, number: int) -> Graph: ...

    @abc.abstractmethod
    def emitter(self, is_driver: bool) -> FunctionEmitter: ...

    @abc.abstractmethod
    def example(self, value: Any) -> Any:
        """A fake tensor or a scalar."""

    @abc.abstractmethod
    def storage(self, value: Any) -> int | None:
        """Equal for plain tensors that share memory, and None for anything else."""

    @abc.abstractmethod
    def is_static(self, value: Any) -> bool:
        """Whether it is an input that stays from call to call, as a weight does."""

    @abc.abstractmethod
    def is_leaf(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def is_local(self, nodes: Sequence[Any]) -> bool:
        """Whether they depend on something that may be defined anew before the next graph."""

    @abc.abstractmethod
    def scope_key(self, nodes: Sequence[Any]) -> Hashable:
        """What their function has of the scopes around it, beyond the engine's key."""

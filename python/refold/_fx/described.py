"""An FX graph with the numbers that the engine knows its nodes and values by.

A node that returns a tuple and the `getitem` nodes that take it apart count as one node.
"""

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from refold import _core
from refold._fx.arguments import spelling


def items_of(node: fx.Node, value: Any) -> list[Any] | None:
    """The items of a tuple that is only ever taken apart."""
    if not isinstance(value, tuple | list) or any(isinstance(item, tuple | list) for item in value):
        return None
    is_taken_apart = all(
        user.target is operator.getitem and type(user.args[1]) is int for user in node.users
    )
    return list(value) if is_taken_apart else None


@dataclass(slots=True)
class Value:
    """A result of `node`, or with `index` an item of it. `reader` is a node that holds it."""

    node: fx.Node
    index: int | None
    example: Any
    reader: fx.Node | None
    # What the engine was told.
    facts: Any
    use: _core.Use

    @property
    def storage(self) -> int | None:
        """Equal for plain tensors that share memory."""
        return self.facts[1] if type(self.facts) is tuple else None


@dataclass(slots=True)
class Scope:
    """By the positions of its two nodes. One that is never closed has no closer."""

    opener: int
    closer: int | None = None


@dataclass(slots=True)
class Call:
    node: fx.Node
    op: str
    identity: str
    arguments: list[object]
    names: list[str]
    annotation: str
    # Those that are open just before it, outermost first.
    scopes: tuple[Scope, ...]
    results: range = range(0)
    written: list[int] = field(default_factory=list)
    is_scope_marker: bool = False
    # The ATen operator and the tensor, if the call is no more than that with a number.
    with_number: tuple[Any, fx.Node] | None = None
    # It depends on an object or on state that only this graph is known to have.
    is_local: bool = False


@dataclass
class DescribedGraph:
    module: fx.GraphModule
    number: int = -1
    calls: list[Call] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    # The value that each node holds. A node that gives a constant or a graph has none.
    numbers: dict[fx.Node, int] = field(default_factory=dict)
    # By the `get_attr` nodes that give them, and by their numbers.
    inner: dict[Any, "DescribedGraph"] = field(default_factory=dict)
    outputs: list[object] = field(default_factory=list)
    annotation: str = ""
    # What one run of it does.
    effects: _core.Effects = _core.Effects.none
    doubt: str = ""
    is_local: bool = False

    def storages(self, numbers: Iterable[int]) -> set[int | None]:
        return {self.values[number].storage for number in numbers} - {None}

    def structure(
        self,
        positions: Iterable[int],
        operands: Iterable[int],
        outputs: Iterable[object],
        lifted: Collection[int] = (),
    ) -> tuple[Any, ...]:
        """Equal for runs that do the same to equal operands, in any graph of this process."""
        places: dict[int, object] = {number: place for place, number in enumerate(operands)}

        def spelled(item: Any) -> object:
            if type(item) is _core.Use:
                return places[item.value]
            if type(item) is _core.Inner:
                inner = self.inner[item.graph]
                whole = inner.structure(range(len(inner.calls)), inner.inputs, inner.outputs)
                return (inner.annotation, len(inner.inputs), whole)
            return tuple(map(spelled, item)) if type(item) is list else spelling(item)

        parts: list[object] = []
        for position in positions:
            call = self.calls[position]
            given = call.arguments[:1] if position in lifted else call.arguments
            parts.append((call.op, call.identity, call.annotation, *call.names, spelled(given)))
            places.update({number: (len(parts), at) for at, number in enumerate(call.results)})
        return (*parts, spelled(list(outputs)))

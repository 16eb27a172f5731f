"""An FX graph with the numbers that the engine knows its nodes and values by.

A node that returns a tuple and the `getitem` nodes that take it apart count as one node.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from refold import _core


def items_of(node: fx.Node, value: Any) -> list[Any] | None:
    """The items of a tuple that is only ever taken apart."""
    if not isinstance(value, tuple | list) or any(isinstance(item, tuple | list) for item in value):
        return None
    is_taken_apart = all(
        user.target is operator.getitem and type(user.args[1]) is int for user in node.users
    )
    return list(value) if is_taken_apart else None


@dataclass(slots=True)
class DescribedValue:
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
class OpenScope:
    """By the positions of its two nodes. One that is never closed has no closer."""

    opener: int
    closer: int | None = None


@dataclass(slots=True)
class DescribedCall:
    node: fx.Node
    op: str
    identity: str
    arguments: list[object]
    names: list[str]
    annotation: str
    # Those that are open just before it, outermost first.
    scopes: tuple[OpenScope, ...]
    position: int = -1
    results: range = range(0)
    written: list[int] = field(default_factory=list)
    is_scope_marker: bool = False
    # The ATen operator and the arguments before its number, if the call is no more than that.
    with_number: tuple[Any, tuple[Any, ...]] | None = None
    # It depends on an object or on state that only this graph is known to have.
    is_local: bool = False


@dataclass
class DescribedGraph:
    module: fx.GraphModule
    number: int = -1
    calls: list[DescribedCall] = field(default_factory=list)
    values: list[DescribedValue] = field(default_factory=list)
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
    has_sparse_gradient: bool = False
    is_local: bool = False

    def storages(self, numbers: Iterable[int]) -> set[int | None]:
        return {self.values[number].storage for number in numbers} - {None}

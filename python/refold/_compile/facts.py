"""What a compiled call relies on besides tensors and integers, in a form that can be compared.

A fact is `(owner, field, token)`. No token keeps an object alive that can be weakly referred to.
"""

import itertools
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from refold._trace import containers

Fact = tuple[str, str, Any]

# Their `repr` is all of them.
PLAIN = containers.PLAIN | {torch.Size, torch.layout, torch.memory_format, range, type(...)}


class Same:
    """Equal for one object, while it lives."""

    __slots__ = ("_get", "_id", "_name")

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        is_named = isinstance(value, type | types.FunctionType)
        self._name = value.__qualname__ if is_named else f"a {type(value).__name__}"
        self._get = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __eq__(self, other: object) -> bool:
        value = self._get()
        return type(other) is Same and value is not None and value is other._get()

    def __hash__(self) -> int:
        return self._id

    def __str__(self) -> str:
        return f"{self._name} at {self._id:#x}"


class Interned:
    """Many facts that are compared at once, by the identity of this object."""

    def __init__(self, facts: tuple[Fact, ...]) -> None:
        self.facts = facts

    def __iter__(self) -> Any:
        return iter(self.facts)


def _shown(token: Any) -> str:
    text = f"({', '.join(map(_shown, token))})" if type(token) is tuple else str(token)
    return " ".join(text.split())


def first_difference(
    old: Iterable[Iterable[Fact]], new: Iterable[Iterable[Fact]]
) -> tuple[str, str, str, str]:
    """`(owner, field, old value, new value)`, for two groups of facts that differ."""
    before, after = (
        {(owner, field): token for owner, field, token in itertools.chain(*groups)}
        for groups in (old, new)
    )
    for place in (*before, *after):
        tokens = [side.get(place, "absent") for side in (before, after)]
        if tokens[0] != tokens[1]:
            return (*place, _shown(tokens[0])[:200], _shown(tokens[1])[:200])
    return "model", "attributes", "in one order", "in another"

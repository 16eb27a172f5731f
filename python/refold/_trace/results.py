"""How to make a traced call's result again from the outputs of its graph."""

import enum
import types
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NoReturn

import torch

from refold._torch import private
from refold._trace.containers import PLAIN
from refold._trace.run import TRACED_TYPES
from refold._trace.tensors import TracedTensor

Maker = Callable[[Sequence[Any]], Any]

_CONSTANT = (enum.Enum, type, torch.layout, torch.memory_format, types.BuiltinFunctionType)


def _is_plain_object(value: Any) -> bool:
    """Its `__dict__` is all of it."""
    kind = type(value)
    return (
        kind.__new__ is object.__new__
        and hasattr(value, "__dict__")
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        and not isinstance(value, torch.nn.Module)
    )


def _new_object(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    return made


class Results:
    """`outputs` is what the graph must give. A maker holds none of the trace's tensors."""

    def __init__(self, is_old: Callable[[Any], bool], refuse: Callable[[str], NoReturn]) -> None:
        """`is_old` says whether a container was there before the call."""
        self.outputs: list[Any] = []
        self._positions: dict[int, int] = {}
        self._objects: set[int] = set()
        self._is_old, self._refuse = is_old, refuse

    def maker(self, value: Any) -> Maker:
        if type(value) is TracedTensor and vars(value):
            self._refuse(f"a result that is a tensor with the attribute {min(vars(value))}")
        if isinstance(value, TRACED_TYPES):
            if self._positions.setdefault(id(value), len(self.outputs)) == len(self.outputs):
                self.outputs.append(value)
            return itemgetter(self._positions[id(value)])
        if type(value) in PLAIN or isinstance(value, _CONSTANT):
            return lambda _: value
        kind = type(value)
        if kind in (tuple, list, torch.Size):
            items = [self.maker(item) for item in value]
            return lambda outputs: kind([item(outputs) for item in items])
        leaves, structure = private.pytree.tree_flatten(value)
        if not structure.is_leaf():
            flat = self.maker(leaves)
            return lambda outputs: structure.unflatten(flat(outputs))
        if not _is_plain_object(value):
            self._refuse(f"a result of type {kind.__name__}")
        if self._is_old(vars(value)):
            return lambda _: value
        if id(value) in self._objects:
            self._refuse(f"a result that holds one {kind.__name__} twice")
        self._objects.add(id(value))
        attributes = self.maker(vars(value))
        return lambda outputs: _new_object(kind, attributes(outputs))

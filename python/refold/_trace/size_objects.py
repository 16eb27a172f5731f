"""The `SymInt`s of a compile's trace, which the model's code must take for plain numbers."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from refold._trace import patches
from refold._trace.sizes import SizeNode
from refold._trace.varying import Varying, is_watched


def value_of(size: Any) -> Any:
    """With a guard."""
    return size.node.pytype(size.node.guard_int())


def any_depends_on_data(original: Callable[[Any], bool], value: Any) -> bool:
    """For `has_free_unbacked_symbols`, which would look for SymPy's expressions."""
    if isinstance(value, torch.Tensor | tuple | list):
        parts = value.shape if isinstance(value, torch.Tensor) else value
        return any(any_depends_on_data(original, it) for it in parts)
    if isinstance(value, Varying):
        return False
    node = getattr(value, "node", None)
    return not node.has_hint() if type(node) is SizeNode else original(value)


def _inherited(size: Any, name: str) -> Any:
    return getattr(super(type(size), size), name)


def _comparison(name: str) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, Varying):
            return NotImplemented
        result = _inherited(self, name)(other)
        # So that it is `True` or `False` itself. One that depends on data may be for a check.
        is_decided = isinstance(result, torch.SymBool) and result.node.has_hint()
        return bool(result) if is_decided and is_watched(sys._getframe(1)) else result

    return method


def _leaving_to_varying(name: str) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        is_theirs = isinstance(other, Varying)
        return NotImplemented if is_theirs else _inherited(self, name)(other)

    return method


class _AsNumber:
    """No base class: an object can be given another class only if that has the same bases."""

    __slots__ = ()
    node: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.node.pytype if is_watched(sys._getframe(1)) else type(self)

    def __hash__(self) -> int:
        return (
            hash(value_of(self)) if is_watched(sys._getframe(1)) else _inherited(self, "__hash__")()
        )

    def __repr__(self) -> str:
        frame, session = sys._getframe(1), patches.thread.session
        if session is None or not is_watched(frame):
            return _inherited(self, "__repr__")()
        return session.numbers.text_of(frame, self, "") or repr(value_of(self))

    def __format__(self, spec: str) -> str:
        frame, session = sys._getframe(1), patches.thread.session
        if session is None or not is_watched(frame):
            return str(self.node)
        return session.numbers.text_of(frame, self, spec) or format(value_of(self), spec)

    def __round__(self, digits: Any = None) -> Any:
        if digits is None:
            return _inherited(self, "__round__")()
        return round(value_of(self), operator.index(digits))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "node" or not hasattr(self.node.pytype, name):
            raise AttributeError(f"a number has no attribute {name!r}")
        return getattr(value_of(self), name)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_AsNumber, f"__{_name}__", _comparison(f"__{_name}__"))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_AsNumber, f"__{_name}__", _leaving_to_varying(f"__{_name}__"))


_CLASSES = {
    base: type(f"Symbolic{name}", (base,), dict(vars(_AsNumber)))
    for base, name in ((torch.SymInt, "Size"), (torch.SymFloat, "Ratio"))
}
_SET_CLASS = vars(object)["__class__"].__set__
INITIALISERS = tuple(kind.__init__ for kind in _CLASSES)


def initialise(original: Callable[..., None], number: Any, node: Any) -> None:
    """PyTorch's C++ makes each of these, and knows only its own two classes."""
    original(number, node)
    if isinstance(node, SizeNode) and type(number) in _CLASSES:
        _SET_CLASS(number, _CLASSES[type(number)])

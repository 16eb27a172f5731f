"""Stand-ins for the integers and floats that differ between calls.

Python's arithmetic on them goes on the call's prologue, which does it again on real numbers. So
it is exact, and the graph sees only what reaches a tensor. Whatever needs a value guards it.
"""

import contextlib
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from refold._state import code_levels
from refold._state.code_levels import Level
from refold._state.replay import Prologue
from refold._torch import private

_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
_PLAIN = (int, float, bool)


def is_watched(frame: FrameType) -> bool:
    """Whether its code must take a stand-in for a number. PyTorch's own knows better."""
    file = frame.f_code.co_filename
    return code_levels.level_of_file(file) is Level.WATCHED or file.endswith(("abc>", "abc.py"))


class Numbers:
    """Those of one trace. On another thread, or after the trace, each is its plain value."""

    def __init__(self) -> None:
        self.prologue = Prologue()
        self.count = 0
        # As `Entry.number_uses`.
        self.uses: dict[int, tuple[str, str, int, Any]] = {}
        self._origins: dict[str, tuple[int, Any]] = {}
        # Gives the `SymInt` or the plain integer that the graph has for one.
        self.as_size: Callable[[Varying], Any] = self.fixed
        self.on_fixed: Callable[[Varying], None] = lambda _: None
        self.text_of: Callable[[FrameType, Any, str], str | None] = lambda *_: None
        self._thread: int | None = threading.get_ident()

    def close(self) -> None:
        vars(self).clear()
        self._thread = None

    @contextlib.contextmanager
    def as_plain(self) -> Iterator[None]:
        thread, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = thread

    def is_live(self) -> bool:
        return self._thread == threading.get_ident()

    def new(self, path: str, value: Any, node: int) -> Any:
        self.count += 1
        self._origins[path] = len(self.prologue.wanted), value
        return self._wrap(value, self.prologue.node(node), path)

    def _wrap(self, value: Any, step: int, path: str) -> Any:
        made: Any = object.__new__(SymbolicInteger if type(value) is int else SymbolicFloat)
        vars(made).update(_numbers=self, _value=value, _step=step, _path=path)
        return made

    def fixed(self, number: Any) -> Any:
        """Its value, with a guard."""
        if not isinstance(number, Varying):
            return number
        if self.is_live():
            self._expect(number, number._step, number._value)
        return number._value

    def _expect(self, number: "Varying", step: int, value: Any) -> None:
        self.on_fixed(number)
        source = code_levels.line_of(sys._getframe())
        use = number._path, source, *self._origins[number._path]
        self.uses[self.prologue.expect(step, value)] = use

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        own = [it for it in operands if isinstance(it, Varying)]
        if not own or not all(type(it) in _PLAIN or isinstance(it, Varying) for it in operands):
            return NotImplemented
        values = [it._value if isinstance(it, Varying) else it for it in operands]
        if not self.is_live():
            return function(*values)
        try:
            result = function(*values)
        except (ArithmeticError, ValueError):
            for number in own:
                self.fixed(number)
            raise
        script = self.prologue
        steps = (it._step if isinstance(it, Varying) else script.constant(it) for it in operands)
        step = script.call(function, *steps)
        if type(result) is not int and not isinstance(result, float):
            self._expect(own[0], step, result)
            return result
        if function in (operator.pow, min, max):
            script.expect(script.call(type, step), type(result))
        return self._wrap(result, step, own[0]._path)


def _binary(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Varying", other: Any) -> Any:
        numbers = self._numbers
        if type(other) in _PLAIN or isinstance(other, Varying):
            return numbers.apply(function, *((other, self) if is_reflected else (self, other)))
        if isinstance(other, torch.Tensor) and numbers.is_live():
            return NotImplemented
        is_size = issubclass(type(other), torch.SymInt) and type(self._value) is int
        own = numbers.as_size(self) if is_size else numbers.fixed(self)
        return function(other, own) if is_reflected else function(own, other)

    return method


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *more: self._numbers.apply(function, self, *more)


def _of_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *more: function(self._numbers.fixed(self), *more)


class Varying:
    _numbers: Numbers
    _value: Any
    _step: int
    # That of the first place that it comes from.
    _path: str

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        is_hidden = is_watched(sys._getframe(1)) or not self._numbers.is_live()
        return type(self._value) if is_hidden else type(self)

    @property
    def node(self) -> Any:
        """For PyTorch's code, which takes it for a `SymInt` or a `SymFloat`."""
        numbers = self._numbers
        is_size = type(self._value) is int and numbers.is_live()
        value = numbers.as_size(self) if is_size else numbers.fixed(self)
        return value.node if isinstance(value, torch.SymInt) else private.constant_node(value)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: tuple, kwargs: Any = None) -> Any:
        args, kwargs = replaced((args, kwargs or {}), plain)
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} object has no attribute {name!r}")
        return getattr(self._numbers.fixed(self), name)

    def __format__(self, spec: str) -> str:
        numbers = self._numbers
        mark = numbers.text_of(sys._getframe(1), self, spec) if numbers.is_live() else None
        return mark or format(numbers.fixed(self), spec)

    def __copy__(self, _memo: object = None) -> "Varying":
        return self

    def __reduce_ex__(self, _protocol: object) -> tuple:
        return type(self._value), (self._numbers.fixed(self),)

    def __bool__(self) -> bool:
        return self._numbers.apply(bool, self)

    __deepcopy__ = __copy__
    __rdivmod__ = _binary(divmod, True)


for _name in _ARITHMETIC.split():
    setattr(Varying, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Varying, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Varying, f"__{_name}__", _binary(getattr(operator, _name)))
_OF_VALUE: list[Any] = [hash, int, float, str, repr, divmod]
for _function in _OF_VALUE:
    setattr(Varying, f"__{_function.__name__}__", _of_value(_function))
_UNARY: list[Any] = [operator.neg, operator.pos, operator.invert, abs, round]
for _function in (*_UNARY, math.floor, math.ceil, math.trunc):
    setattr(Varying, f"__{_function.__name__}__", _unary(_function))
for _name in ("as_integer_ratio", "bit_length", "conjugate", "hex", "is_integer"):
    setattr(Varying, _name, property(operator.methodcaller("__getattr__", _name)))


# PyTorch's parser of arguments takes these for numbers, and no C code reads a value out of them.
class SymbolicInteger(Varying, torch.SymInt):
    __index__ = _of_value(int)


class SymbolicFloat(Varying, torch.SymFloat):
    pass


def plain(value: Any) -> Any:
    return value._numbers.fixed(value) if isinstance(value, Varying) else value


def replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """The arguments of a call, or its result, with each leaf replaced."""
    kind = type(value)
    if kind is dict:
        return {name: replaced(item, replace) for name, item in value.items()}
    if kind is slice:
        return slice(*map(replace, (value.start, value.stop, value.step)))
    if not issubclass(kind, tuple | list):
        return replace(value)
    items = [replaced(item, replace) for item in value]
    if all(map(operator.is_, items, value)):
        return value
    return items if issubclass(kind, list) else tuple(items)

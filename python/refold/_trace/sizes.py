"""The node inside each `torch.SymInt`, `SymBool` and `SymFloat` of a trace.

It only has a number. The recorder does the arithmetic, and keeps one node for each value.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.fx.experimental.sym_node import SymNode

from refold import _core
from refold._trace.size_steps import is_asked_by_model

_WRAPPERS = {int: torch.SymInt, bool: torch.SymBool, float: torch.SymFloat}
_INT64_MAX = 2**63 - 1
# A size that is known to be below this has a maximum.
_LARGE = 2**40


def _unary(function: Any) -> Callable[..., Any]:
    return lambda self: self.noted(function, sys._getframe(1))


def _binary(function: Any) -> Callable[..., Any]:
    def method(self: "SizeNode", other: "SizeNode") -> "SizeNode":
        if other.recorder is not self.recorder:
            raise _core.UsageError("a symbolic size of one trace was used in another")
        return self.noted(function, sys._getframe(1), other)

    return method


def _guard(otherwise: bool | None) -> Callable[..., Any]:
    def method(self: "SizeNode", *_where: object) -> Any:
        if self.constant is not None:
            return self.constant
        return self.recorder.guard(self.number, otherwise)

    return method


class _Questions:
    """Stands where `guard_or_false` and its kin expect a `ShapeEnv`."""

    def __init__(self, refuse: Callable[[str], Any]) -> None:
        self._refuse = refuse

    def evaluate_sym_node(
        self, node: "SizeNode", size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> Any:
        return node.recorder.guard(node.number, fallback_value)

    def _maybe_evaluate_static(self, node: "SizeNode") -> Any:
        return node.maybe_as_int()

    def is_unbacked_symint(self, node: "SizeNode") -> bool:
        return not node.has_hint()

    def __getattr__(self, name: str) -> Any:
        return self._refuse(f"code that uses ShapeEnv.{name}")


class SizeNode(SymNode):
    """It derives from `SymNode` for the sake of `isinstance`, and uses none of its state."""

    # Where an export keeps what is worked out from sizes.
    steps: dict[tuple[Any, ...], None] | None = None

    def __init__(
        self,
        recorder: _core.Recorder,
        refuse: Callable[[str], Any],
        number: int,
        pytype: type,
        constant: Any,
    ) -> None:
        self.recorder, self.number, self.pytype, self.constant = recorder, number, pytype, constant
        self.shape_env: Any = _Questions(refuse)
        self._hint = None

    def noted(self, function: Any, caller: Any, *others: "SizeNode") -> "SizeNode":
        result = self.recorder.compute(function, self.number, *[it.number for it in others])
        if self.steps is not None and (result.pytype is not bool or is_asked_by_model(caller)):
            self.steps[(function, self, *others, result)] = None
        return result

    def wrapped(self) -> Any:
        return _WRAPPERS[self.pytype](self)

    @property
    def expr(self) -> "SizeNode":
        return self

    @property
    def hint(self) -> Any:
        hint = self.constant if self.constant is not None else self.recorder.hint(self.number)
        return hint if hint is None else self.pytype(hint)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.shape_env._refuse(f"code that looks inside a symbolic size, for {name}")

    def __repr__(self) -> str:
        return str(self.recorder.scalar_to_python(self.number))

    __str__ = _graph_repr = __repr__
    __hash__ = object.__hash__

    def has_hint(self) -> bool:
        return self.hint is not None

    def is_constant(self) -> bool:
        return self.constant is not None

    def is_nested_int(self) -> bool:
        return False

    def maybe_as_int(self) -> Any:
        return self.constant if self.constant is not None else self.recorder.known(self.number)

    def wrap_int(self, value: Any) -> "SizeNode":
        return self.recorder.scalar_node(value)

    def clone(self) -> "SizeNode":
        return self

    def expect_true(self, *_where: object) -> Any:
        return self.constant if self.constant is not None else self.recorder.expect(self.number)

    def statically_known_true(self, *_where: object) -> bool:
        return self.maybe_as_int() is True

    def le(self, other: "SizeNode") -> "SizeNode":
        # `x[:]` asks this. Of a size without a maximum PyTorch cannot prove it, so it slices.
        is_unproved = other.constant == _INT64_MAX and self.constant is None and self.has_hint()
        if is_unproved and not self.le(self.wrap_int(_LARGE)).statically_known_true():
            return _Unproved(
                self.recorder, self.shape_env._refuse, self.wrap_int(True).number, bool, True
            )
        return self.noted(operator.le, sys._getframe(1), other)

    def sym_ite(self, if_true: "SizeNode", if_false: "SizeNode") -> "SizeNode":
        return self.recorder.compute(torch.sym_ite, self.number, if_true.number, if_false.number)

    def sym_sum(self, terms: list["SizeNode"]) -> "SizeNode":
        total, *others = terms
        for term in others:
            total = total.add(term)
        return total

    def round(self, digits: int | None = None) -> "SizeNode":
        if digits is not None:
            self.shape_env._refuse("rounding a symbolic float to some digits")
        return self.recorder.compute(round, self.number)

    def is_integer(self) -> "SizeNode":
        return self.eq(self.floor())

    def _all(self, sizes: list["SizeNode"], strides: list["SizeNode"], order: Any) -> "SizeNode":
        """Whether the strides are dense, with the dimensions in `order` from the innermost."""
        one, zero = self.wrap_int(1), self.wrap_int(0)
        dense, is_empty, expected = self.wrap_int(True), self.wrap_int(False), one
        for dimension in order:
            size = sizes[dimension]
            dense = dense.sym_and(size.eq(one).sym_or(strides[dimension].eq(expected)))
            is_empty, expected = is_empty.sym_or(size.eq(zero)), expected.mul(size)
        return dense.sym_or(is_empty)

    def is_contiguous(self, sizes: list["SizeNode"], strides: list["SizeNode"]) -> "SizeNode":
        return self._all(sizes, strides, reversed(range(len(sizes))))

    def is_channels_last_contiguous_2d(self, sizes: list, strides: list) -> "SizeNode":
        return self._all(sizes, strides, (1, 3, 2, 0)) if len(sizes) == 4 else self.wrap_int(False)

    def is_channels_last_contiguous_3d(self, sizes: list, strides: list) -> "SizeNode":
        order = (1, 4, 3, 2, 0)
        return self._all(sizes, strides, order) if len(sizes) == 5 else self.wrap_int(False)

    wrap_bool = wrap_float = cast(Any, wrap_int)
    maybe_as_bool = maybe_as_float = maybe_as_int
    int_ = bool_ = guard_int = guard_bool = guard_float = guard_size_oblivious = _guard(None)
    guard_or_false, guard_or_true = _guard(False), _guard(True)

    add, sub, mul, mod = map(_binary, (operator.add, operator.sub, operator.mul, operator.mod))
    eq, ne, lt = map(_binary, (operator.eq, operator.ne, operator.lt))
    gt, ge, lshift, rshift = map(
        _binary, (operator.gt, operator.ge, operator.lshift, operator.rshift)
    )
    truediv = float_truediv = int_truediv = _binary(operator.truediv)
    floordiv = int_floordiv = _binary(operator.floordiv)
    pow = float_pow = pow_by_natural = _binary(operator.pow)
    and_ = sym_and = bitwise_and = _binary(operator.and_)
    or_ = sym_or = bitwise_or = _binary(operator.or_)
    xor = sym_xor = bitwise_xor = _binary(operator.xor)
    sym_min, sym_max = _binary(torch.sym_min), _binary(torch.sym_max)
    neg, pos, abs = map(_unary, (operator.neg, operator.pos, operator.abs))
    floor, ceil, trunc = map(_unary, (math.floor, math.ceil, math.trunc))
    sym_not, sym_float, sym_int = map(_unary, (torch.sym_not, torch.sym_float, math.trunc))
    sym_sqrt = _unary(torch.sym_sqrt)
    str = __repr__


class _Unproved(SizeNode):
    """True, though it does not claim to be known so."""

    def statically_known_true(self, *_where: object) -> bool:
        return False

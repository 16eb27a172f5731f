"""Which node first gives each symbol that depends on data, as PyTorch's passes need to know."""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import (
    CallMethodKey,
    ConvertIntKey,
    free_unbacked_symbols,
)

from refold._torch import private


def _scalars(value: Any, path: tuple) -> Iterator[tuple[Any, tuple]]:
    if isinstance(value, tuple | list):
        for at, item in enumerate(value):
            yield from _scalars(item, (*path, private.pytree.SequenceKey(at)))
    elif isinstance(value, torch.Tensor):
        for method in ("size", "stride", "storage_offset"):
            yield from _scalars(getattr(value, method)(), (*path, CallMethodKey(method)))
    elif isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        yield value, path


def bind_new_symbols(value: Any, bound: set[sympy.Symbol]) -> dict[sympy.Symbol, tuple]:
    """The way to each symbol in `value` that is not in `bound`, to which it is added."""
    new = {}
    for scalar, path in _scalars(value, ()):
        expression = scalar.node.expr
        if isinstance(expression, sympy.Eq) and expression.rhs == 1:
            expression, path = expression.lhs, (*path, ConvertIntKey())
        if expression.is_Symbol and expression not in bound and free_unbacked_symbols(expression):
            new[expression] = path
            bound.add(expression)
    return new

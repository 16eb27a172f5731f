"""FX values and constants in the terms of the engine."""

import struct
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from refold import _core

_INT64 = range(-(2**63), 2**63)
_SPELLED_BY_REPR = (torch.dtype, torch.layout, torch.memory_format, type(Ellipsis))
NO_EXAMPLE = object()


class Incomparable(Exception):
    """A constant or a value that cannot be told apart from others with certainty."""


def example(node: fx.Node) -> Any:
    """What Dynamo or an export has recorded of the node's value."""
    return node.meta.get("example_value", node.meta.get("val", NO_EXAMPLE))


def is_plain_tensor(value: object) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
        and isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_conj() or value.is_neg())
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
        and _core.knows_dtype(str(value.dtype).removeprefix("torch."))
    )


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def extents(value: object) -> tuple[Any, ...]:
    """The integers that describe a tensor, or an integer itself."""
    if isinstance(value, torch.Tensor):
        return (
            (*value.shape, *value.stride(), value.storage_offset())
            if is_plain_tensor(value)
            else ()
        )
    return (value,) if isinstance(value, torch.SymInt) else ()


def expressions(value: object) -> Iterator[Any]:
    return (extent.node.expr for extent in extents(value) if isinstance(extent, torch.SymInt))


def constant(value: object) -> object:
    """A constant that is not a container, so that equal results mean equal type and bits."""
    if value is None or type(value) in (bool, float):
        return value
    if type(value) is str:
        return value if value.isprintable() else _core.Spelled(ascii(value))
    if type(value) is int:
        return value if value in _INT64 else _core.Spelled(f"int {value}")
    if type(value) is complex:
        return _core.Spelled(f"complex {value} {struct.pack('dd', value.real, value.imag).hex()}")
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, _SPELLED_BY_REPR):
        return _core.Spelled(repr(value))
    raise Incomparable(f"has an argument of type {type(value).__name__}, which cannot be compared")


class ValueDescriber:
    """Describes examples, and declares their symbols to the graph as it meets them."""

    def __init__(self, graph: _core.Graph) -> None:
        self._graph = graph
        self._declared: set[str] = set()
        self._spellings: dict[Any, object] = {}

    def describe(self, value: object, requires_grad: bool = False) -> object:
        if isinstance(value, torch.Tensor) and is_plain_tensor(value):
            return _core.TensorFacts(
                str(value.dtype).removeprefix("torch."),
                str(value.device),
                [self._integer(extent) for extent in extents(value)],
                requires_grad or value.requires_grad,
                storage_key(value),
            )
        if isinstance(value, torch.SymInt) or (type(value) is int and value in _INT64):
            return self._integer(value)
        # No such value crosses a boundary, so its type is all that needs to match.
        return None if value is None else _core.Spelled(type(value).__name__)

    def _integer(self, value: Any) -> object:
        if type(value) is int:
            return value
        expression = value.node.expr
        if expression not in self._spellings:
            for symbol in sorted(expression.free_symbols, key=str):
                self._declare(symbol, value.node.shape_env)
            is_plain = expression.is_Integer
            self._spellings[expression] = (
                int(expression) if is_plain else _core.Symbolic(sympy.srepr(expression))
            )
        return self._spellings[expression]

    def _declare(self, symbol: Any, shapes: Any) -> None:
        if symbol.name in self._declared or not symbol.is_integer:
            return
        self._declared.add(symbol.name)
        hints = (
            shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
        )
        hint, bounds = hints.get(symbol), shapes.var_to_range.get(symbol)
        ends = [_INT64[0], _INT64[-1]]
        for side, bound in enumerate((bounds.lower, bounds.upper) if bounds is not None else ()):
            if isinstance(bound, sympy.Integer) and int(bound) in _INT64:
                ends[side] = int(bound)
        self._graph.declare_symbol(
            symbol.name, int(hint) if isinstance(hint, sympy.Integer) else None, *ends
        )

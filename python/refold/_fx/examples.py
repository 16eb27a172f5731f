"""The examples that Dynamo and export leave on nodes, in the terms of the engine."""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from refold import _core
from refold._torch import private
from refold._torch.ambient import dtype_name

INT64 = range(-(2**63), 2**63)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NO_EXAMPLE = object()
EXAMPLE_KEYS = ("example_value", "val")


def example(node: fx.Node) -> Any:
    meta = node.meta
    return meta["example_value"] if "example_value" in meta else meta.get("val", NO_EXAMPLE)


def is_plain_tensor(value: Any) -> bool:
    """Whether its sizes, strides and storage say all about it."""
    return (
        type(value) in (private.FakeTensor, torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or private.is_transformed(value))
    )


def extents(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset())


def inner_tensors(subclass: Any) -> tuple[dict[str, Any], Any]:
    """What a tensor subclass holds by name, and its context."""
    names, context = subclass.__tensor_flatten__()
    return {name: getattr(subclass, name) for name in names}, context


def sizes_within(value: Any) -> Iterator[Any]:
    """The integers that describe a tensor, or a symbolic scalar itself."""
    if isinstance(value, SYMBOLIC):
        yield value
    elif private.is_wrapper_subclass(value):
        yield from (*value.shape, *value.stride())
        for inner in inner_tensors(value)[0].values():
            yield from sizes_within(inner)
    elif is_plain_tensor(value):
        yield from extents(value)


def fingerprint(value: Any, convert: Callable[[Any], object]) -> tuple[Any, ...]:
    """All that a compiler can see of a tensor or an integer, with its sizes converted."""
    if not isinstance(value, torch.Tensor):
        return (convert(value),)
    common = (value.dtype, value.device, value.requires_grad, value.is_conj(), value.is_neg())
    if not private.is_wrapper_subclass(value):
        return (*common, *map(convert, extents(value)))
    held, context = inner_tensors(value)
    inner = [
        (name, fingerprint(it, convert) if isinstance(it, torch.Tensor) else _digest(it))
        for name, it in held.items()
    ]
    kind = (type(value), id(type(value)), _digest(context))
    return (*kind, *common, *map(convert, (*value.shape, *value.stride())), *inner)


def _digest(context: Any) -> str:
    try:
        return hashlib.sha256(pickle.dumps(context)).hexdigest()
    except Exception:
        # It may raise anything. What cannot be compared is different.
        return f"unlike any other {next(_serials)}"


_serials = iter(range(2**63))


def hint(size: Any) -> Any:
    """The value in the example. A size that depends on data gets a small one of its range."""
    if not isinstance(size, SYMBOLIC):
        return size
    if size.node.has_hint():
        return size.node.hint
    shapes, expression = size.node.shape_env, size.node.expr
    assert shapes is not None
    values = {}
    for symbol in expression.free_symbols:
        bounds = shapes.var_to_range[symbol]
        values[symbol] = shapes.backed_var_to_val.get(
            symbol, min(max(2, bounds.lower), bounds.upper)
        )
    return size.node.pytype(expression.subs(values))


class ExampleDescriber:
    """Describes examples, and declares their symbols to the program as it meets them."""

    def __init__(self, program: _core.Program) -> None:
        self._program = program
        self._declared: set[str] = set()
        self._scalars: dict[Any, object] = {}
        self._layouts: dict[tuple[Any, ...], int | None] = {}

    def describe(
        self, value: Any, storage: int | None = None, trained: bool = False, inference: bool = False
    ) -> object:
        """`storage` replaces the example's own, and `trained` its `requires_grad`."""
        if is_plain_tensor(value):
            key: tuple[Any, ...] = (
                value.dtype,
                value.device,
                trained or value.requires_grad,
                value.is_conj(),
                value.is_neg(),
                inference,
                *[size if type(size) is int else self._scalar(size) for size in extents(value)],
            )
            if key not in self._layouts:
                self._layouts[key] = self._layout(*key)
            if self._layouts[key] is not None:
                return (self._layouts[key], storage or private.storage_key(value))
        elif isinstance(value, SYMBOLIC):
            return self._scalar(value)
        elif (
            value is None or type(value) in (bool, float) or (type(value) is int and value in INT64)
        ):
            return value
        elif private.is_wrapper_subclass(value):
            return _core.Opaque(f"a tensor subclass {fingerprint(value, str)}")
        # No such value crosses a boundary, so its type is all that needs to match.
        return _core.Opaque(f"a {type(value).__name__}")

    def _layout(self, dtype: torch.dtype, device: torch.device, *rest: Any) -> int | None:
        name = dtype_name(dtype)
        if not _core.knows_dtype(name):
            return None
        return self._program.layout(name, str(device), list(rest[4:]), *rest[:4])

    def _scalar(self, value: Any) -> object:
        made_as = (type(value), private.first_expression(value))
        if made_as not in self._scalars:
            expression = value.node.expr
            for symbol in sorted(expression.free_symbols, key=str):
                self._declare(symbol, value.node.shape_env)
            self._scalars[made_as] = (
                int(expression)
                if expression.is_Integer
                else _core.Symbolic(sympy.srepr(expression))
            )
        return self._scalars[made_as]

    def _declare(self, symbol: Any, shapes: Any) -> None:
        if symbol.name in self._declared or not symbol.is_integer:
            return
        self._declared.add(symbol.name)
        value, bounds = shapes.backed_var_to_val.get(symbol), shapes.var_to_range.get(symbol)
        ends = [INT64[0], INT64[-1]]
        for side, bound in enumerate((bounds.lower, bounds.upper) if bounds is not None else ()):
            if isinstance(bound, sympy.Integer) and int(bound) in INT64:
                ends[side] = int(bound)
        self._program.declare_symbol(
            symbol.name, int(value) if isinstance(value, sympy.Integer) else None, *ends
        )

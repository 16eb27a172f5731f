"""A node's arguments and annotations, so that equal descriptions mean equal type and bits."""

import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from refold import _core
from refold._fx import copies
from refold._fx.examples import EXAMPLE_KEYS, INT64
from refold._torch import private

_NAMED_BY_REPR = (torch.dtype, torch.layout, torch.memory_format, type(Ellipsis), bytes)

# What tracers note for people, or work out again from the graph. Any other key is an annotation.
LABELS = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn")
DERIVED = (
    *EXAMPLE_KEYS,
    "unbacked_bindings",
    "tensor_meta",
    "grapharg",
    "tensor_dict",
    "eager_input_vals",
)
_NOT_ANNOTATIONS = frozenset(
    (*LABELS, *DERIVED, "from_node", "seq_nr", "original_aten", "creation_timestamp")
)


class ArgumentFlattener:
    """Flattens arguments. `of_node` describes a node that is met among them."""

    def __init__(self, of_node: Callable[[fx.Node], object]) -> None:
        self._of_node = of_node
        # How often an object was met that is known only by its identity.
        self.identities_used = 0

    def flatten(self, argument: Any, has_schema: bool) -> object:
        if type(argument) is fx.Node:
            return self._of_node(argument)
        items = list(self._items(argument))
        if len(items) == 1 and not isinstance(argument, tuple | list | dict):
            return items[0]
        # A schema makes no difference between a tuple and a list, but indexing does.
        is_flat = isinstance(argument, tuple | list) and len(items) == len(argument) + 1
        return items[1:] if has_schema and is_flat else items

    def annotation(self, meta: dict[str, Any]) -> str:
        if meta.keys() <= _NOT_ANNOTATIONS:
            return ""
        return ", ".join(
            f"{key}={' '.join(map(text_of, self._items(value)))}"
            for key, value in sorted(copies.without_record(meta).items())
            if key not in _NOT_ANNOTATIONS and not (key == "custom" and not value)
        )

    def _items(self, argument: Any) -> Iterator[object]:
        if isinstance(argument, fx.Node):
            yield self._of_node(argument)
            return
        parts: Any
        if isinstance(argument, tuple | list):
            kind, parts = (
                "list" if isinstance(argument, list) else type(argument).__name__,
                argument,
            )
        elif isinstance(argument, dict):
            kind, parts = "dict", [part for pair in argument.items() for part in pair]
        elif isinstance(argument, slice):
            kind, parts = "slice", (argument.start, argument.stop, argument.step)
        elif type(argument) is functools.partial:
            kind, parts = "partial", (argument.func, argument.args, argument.keywords)
        else:
            yield self._constant(argument)
            return
        yield _core.Opaque(f"{kind} of {len(parts)}")
        for part in parts:
            yield from self._items(part)

    def _constant(self, value: Any) -> object:
        if value is None or type(value) in (bool, float, complex):
            return value
        if type(value) is str:
            return value if value.isprintable() else _core.Opaque(ascii(value))
        if type(value) is int:
            return value if value in INT64 else _core.Opaque(f"int {value}")
        if isinstance(value, torch.device):
            return str(value)
        if isinstance(value, (*_NAMED_BY_REPR, private.OpOverload)):
            return _core.Opaque(repr(value))
        if is_enum(value):
            return _core.Opaque(f"{type(value).__module__}.{value}")
        self.identities_used += 1
        return _core.Opaque(f"the {type(value).__name__} at {id(value):#x}")


def is_enum(value: Any) -> bool:
    """Python's, or one that pybind11 has made."""
    return hasattr(type(value), "__members__")


def text_of(item: Any) -> str:
    """Of a flattened constant."""
    if type(item) is list:
        return f"[{', '.join(map(text_of, item))}]"
    if type(item) in (float, complex) and item != item:
        return f"{item} {struct.pack('dd', item.real, item.imag).hex()}"
    return f"<{item.text}>" if type(item) is _core.Opaque else repr(item)


def operands(arguments: list[object]) -> Iterator[object]:
    """The flattened arguments as the engine counts them: a list of constants is one."""
    for argument in arguments:
        yield argument
        if isinstance(argument, list) and any(
            type(item) in (_core.Use, _core.InnerGraph) for item in argument
        ):
            yield from argument

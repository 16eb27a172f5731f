"""`isinstance` and `type` for the user's code, so that a traced value passes for a real one."""

from typing import Any

import torch

from refold._trace.tensors import TracedTensor

_NUMBERS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _is_instance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or (
        type(value) in _NUMBERS and isinstance(_NUMBERS[type(value)], kinds)
    )


class _AsType(type):
    """`type` is also a class, which code tests for, compares with and derives from."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:
            return super().__call__(*args, **kwargs)
        kind = type(*args, **kwargs)
        return _SEEN_AS.get(id(kind), kind)

    def __instancecheck__(cls, value: Any) -> bool:
        return type.__instancecheck__(type if cls is _Type else cls, value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return type.__subclasscheck__(type if cls is _Type else cls, kind)

    def __eq__(cls, other: object) -> bool:
        return other is cls or (cls is _Type and other is type)

    def __hash__(cls) -> int:
        return hash(type)


_Type = _AsType("type", (type,), {"__module__": "builtins"})
_SEEN_AS: dict[int, type] = {
    id(type): _Type,
    id(TracedTensor): torch.Tensor,
    **{id(symbolic): type(number) for symbolic, number in _NUMBERS.items()},
}

BUILTINS = {"isinstance": _is_instance, "type": _Type}

"""The functions in which a tensor of rank 0 does what a Python float does, so that it can vary."""

from collections.abc import Callable
from typing import Any

import torch

from refold._trace.varying import SymbolicFloat

_POINTWISE = frozenset(
    (
        *("add", "sub", "mul", "div", "multiply", "divide", "true_divide", "truediv", "pow"),
        *("radd", "rsub", "rmul", "rdiv", "rtruediv", "iadd", "isub", "imul", "idiv", "itruediv"),
        *("gt", "ge", "lt", "le", "clamp", "clip", "clamp_min", "clamp_max"),
    )
)
_FILLERS = (torch.tensor, torch.as_tensor, torch.scalar_tensor, torch.full)


def _fill(function: Any, args: tuple, kwargs: dict, as_tensor: Callable[[Any], Any]) -> Any:
    size, *rest = args if function is torch.full else ((), *args)
    has_plain_size = isinstance(size, tuple | list) and all(type(it) is int for it in size)
    if (
        not has_plain_size
        or [*map(type, rest)] != [SymbolicFloat]
        or kwargs.keys() - {"dtype", "device"}
    ):
        return NotImplemented
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    if not dtype.is_floating_point:
        return NotImplemented
    made = torch.empty(size, dtype=dtype, device=kwargs.get("device"))
    return made.copy_(as_tensor(rest[0]))


def call(function: Any, args: tuple, kwargs: dict, as_tensor: Callable[[Any], Any]) -> Any:
    """`NotImplemented` if the call needs the floats' values."""
    if function in _FILLERS:
        return _fill(function, args, kwargs, as_tensor)
    name = getattr(function, "__name__", "")
    operands = (*args, *kwargs.values())
    tensors = [it for it in operands if isinstance(it, torch.Tensor)]
    if name.strip("_") not in _POINTWISE or len(tensors) != 1 or kwargs.keys() - {"min", "max"}:
        return NotImplemented
    (tensor,) = tensors
    # These two exponents have kernels of their own, which differ at -0 and at -inf.
    if "pow" in name and any(abs(it) == 0.5 for it in operands if type(it) is SymbolicFloat):
        return NotImplemented
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    is_bound = "cl" in name
    # An integer tensor would take the number's 64 bits, and so would another tensor of rank 0.
    if tensor.is_complex() or (is_in_place and not (tensor.is_floating_point() and tensor.dim())):
        return NotImplemented
    operand = tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())
    operand = operand if tensor.dim() else operand.unsqueeze(0)

    def lifted(value: Any) -> Any:
        if value is tensor:
            return operand
        if type(value) is SymbolicFloat:
            return as_tensor(value).to(tensor.device) if is_bound else as_tensor(value)
        # Both bounds must be tensors, or neither.
        is_other_bound = is_bound and value is not None
        return operand.new_full((), value) if is_other_bound else value

    result = function(*map(lifted, args), **{key: lifted(it) for key, it in kwargs.items()})
    return result if tensor.dim() else result.squeeze(0)

"""Keeps a guess at a kernel's layout out of the program. The engine says which tensors have one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from refold._trace import tensors
from refold._trace.operators import aten

if TYPE_CHECKING:
    from refold._trace.session import Session

Handler = Callable[[Any, tuple, dict], Any]

_READ_THE_LAYOUT = (Tensor.stride, Tensor.storage_offset, Tensor.is_contiguous, Tensor.dim_order)


def function_handlers(session: "Session") -> dict[Any, Handler]:
    def is_known(tensor: Tensor) -> bool:
        is_traced = isinstance(tensor, tensors.TracedTensor)
        return not is_traced or session.recorder.has_known_layout(tensor)

    def contiguous(function: Any, args: tuple, kwargs: dict) -> Any:
        # The method dispatches nothing for a tensor that looks contiguous already.
        return (function if is_known(args[0]) else aten.contiguous.default)(*args, **kwargs)

    def read(function: Any, args: tuple, kwargs: dict) -> Any:
        if not is_known(args[0]):
            session.cannot_follow(
                f"{function.__name__}() of a tensor whose strides depend on the kernel that runs"
            )
        return function(*args, **kwargs)

    return {Tensor.contiguous: contiguous, **dict.fromkeys(_READ_THE_LAYOUT, read)}


def operator_handler(session: "Session", op: Any) -> Handler | None:
    """For the operators whose rule assumes a kernel that a user or a build can be without."""
    is_usual: Callable[[], bool]
    if op is aten.scaled_dot_product_attention.default:
        is_usual = torch.backends.cuda.flash_sdp_enabled
    elif str(op).startswith(("aten.fft_", "aten._fft_", "aten.stft.")):
        is_usual = torch.backends.mkl.is_available
    else:
        return None
    recorder = session.recorder
    return lambda *call: (recorder.record if is_usual() else recorder.record_with_other_kernel)(
        *call
    )

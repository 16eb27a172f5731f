"""Writes that make a new tensor need a gradient, as in `out = zeros(...); out[i] = layer(x)`.

Its other views would be compiled without that gradient. So the tensor first becomes a copy that
needs one, which is right if nothing uses its old memory afterwards.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from refold import _core
from refold._torch import private
from refold._trace.custom_gradients import negative_zero, trains

if TYPE_CHECKING:
    from refold._trace.strict import StrictSession

THROUGH_A_VIEW = "a write that makes a tensor need a gradient, through one of its views"
_WRITERS = (
    *("__setitem__", "copy_", "add_", "sub_", "mul_", "div_", "addcmul_", "addmm_", "lerp_"),
    *("index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_", "scatter_reduce_"),
    "masked_scatter_",
)


class Fills:
    def __init__(self, session: "StrictSession") -> None:
        self._session = session
        # By the storage of each copy, the one that it has left.
        self._left: dict[int, int] = {}
        for function in (getattr(Tensor, name) for name in _WRITERS):
            session.handlers[function] = functools.partial(
                self._write, session.handlers.get(function)
            )

    def _write(self, handler: Any, function: Any, args: tuple, kwargs: dict) -> Any:
        session, tensor = self._session, args[0]
        if self._can_move(tensor) and trains([*args[1:], *kwargs.values()]):
            copy = tensor + session.found.made_by(negative_zero)
            self._left[session.recorder.facts(copy)[1]] = session.recorder.facts(tensor)[1]
            session.become(tensor, copy)
        return handler(function, args, kwargs) if handler else function(*args, **kwargs)

    def _can_move(self, tensor: Tensor) -> bool:
        """The sum with a float32 zero must have its dtype and its strides."""
        session = self._session
        return (
            session.found.is_made(tensor)
            and not (tensor.requires_grad or session.control_flow.depth or session.batching.levels)
            and (tensor.is_floating_point() if tensor.dim() else tensor.dtype is torch.float32)
            and tensor.is_contiguous()
        )

    def leave_nothing_behind(self, program: _core.TracedProgram) -> bool:
        inputs, nodes, outputs = program.graph(program.root)
        left: set[int] = set()
        for _, args, more, results, *_ in nodes:
            if left & _storages([args, more]):
                return False
            left |= {self._left[it] for it in _storages(results) if it in self._left}
        return not left & _storages([inputs, outputs])


def _storages(values: Any) -> set[int]:
    leaves = private.tree_leaves(values)
    return {it.storage for it in leaves if type(it) is _core.TracedValue and it.meta >= 0}

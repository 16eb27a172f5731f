"""New fake tensors that look like given examples, and share nothing with them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refold._fx.examples import SYMBOLIC, inner_tensors
from refold._torch import private


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, _leaf: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor


def make_computed(tensor: torch.Tensor) -> torch.Tensor:
    """Makes it one that needs a gradient and is no leaf."""
    with torch.enable_grad():
        return _Computed.apply(tensor, torch.empty((), requires_grad=True))


class StandIns:
    """`size_of` gives what stands for a symbolic scalar."""

    def __init__(self, size_of: Callable[[Any], Any]) -> None:
        self.shapes = ShapeEnv()
        self.mode = private.FakeTensorMode(shape_env=self.shapes)
        self._size_of = size_of

    def of(self, value: Any, is_leaf: bool = True, offset: Any = None) -> Any:
        """Only a tensor that is no leaf can both require a gradient and be written. `offset` takes
        the place of a plain tensor's own."""
        if isinstance(value, SYMBOLIC):
            return self._size_of(value)
        if isinstance(value, tuple | list):
            return private.tree_map(self.of, value)
        if not isinstance(value, torch.Tensor):
            return value
        with (
            private.outside_transforms(),
            self.mode,
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            is_subclass = private.is_wrapper_subclass(value)
            made = self._subclass(value) if is_subclass else self._plain(value, offset)
            if not value.requires_grad:
                return made
            return made.requires_grad_() if is_leaf else make_computed(made)

    def _sizes(self, sizes: Any) -> list[Any]:
        return [self.of(size) for size in sizes]

    def _plain(self, value: torch.Tensor, offset: Any) -> torch.Tensor:
        sizes, strides = self._sizes(value.shape), self._sizes(value.stride())
        offset = self.of(value.storage_offset()) if offset is None else offset
        options: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
        if type(offset) is int and offset == 0:
            made = torch.empty_strided(sizes, strides, **options)
        else:
            span = sum(size * stride for size, stride in zip(sizes, strides, strict=True))
            made = torch.empty(offset + span + 1, **options).as_strided(sizes, strides, offset)
        if value.is_conj():
            made = made.conj()
        if value.is_neg():
            made = torch.ops.aten._neg_view(made)
        return made.detach() if private.is_view(made) else made

    def _subclass(self, value: Any) -> torch.Tensor:
        held, context = inner_tensors(value)
        inner = {name: self.of(it) for name, it in held.items()}
        sizes, strides = torch.Size(self._sizes(value.shape)), tuple(self._sizes(value.stride()))
        return type(value).__tensor_unflatten__(inner, context, sizes, strides)

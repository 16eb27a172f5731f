"""The tensors that a module sees while it is traced, and how real ones are described."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from refold import _core
from refold._torch import private

# The class, for its descriptors. PyTorch's types have each property's value in their place.
DESCRIPTORS: Any = torch.Tensor


class Meta(NamedTuple):
    """A tensor's metadata. An integer that is symbolic is its text, or a `SymInt`."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple
    strides: tuple
    offset: Any
    requires_grad: bool
    is_conjugate: bool = False
    is_negative: bool = False


def meta_of(tensor: torch.Tensor) -> Meta:
    return Meta(
        tensor.dtype,
        tensor.device,
        tuple(tensor.shape),
        tensor.stride(),
        tensor.storage_offset(),
        tensor.requires_grad,
        tensor.is_conj(),
        tensor.is_neg(),
    )


def why_not_plain(tensor: torch.Tensor) -> str:
    """Empty for a dense tensor whose operators mean what they usually do."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
        if kind.__torch_dispatch__ is not private.no_torch_dispatch or function not in (
            private.no_torch_function,
            DESCRIPTORS.__torch_function__.__func__,
        ):
            return f"a tensor of the subclass {kind.__name__}"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a tensor that is sparse, nested or quantized"
    return ""


def odd_weight_behind_hooks(module: torch.nn.Module) -> str:
    """Describes one of a subclass with its own kernels, as tensor parallelism leaves it."""
    for name, weight in private.weights_behind_hooks(module).items():
        kind: Any = type(weight)
        if (
            issubclass(kind, torch.Tensor)
            and kind.__torch_dispatch__ is not private.no_torch_dispatch
        ):
            return f"{name}, which is a tensor of the subclass {kind.__name__}"
    return ""


def escaped() -> Exception:
    return _core.UsageError(
        "this tensor has no data: it was made while refold traced a model, and was kept after the "
        "trace or handed to another thread. Return it from forward, or assign it to a buffer"
    )


class TracedTensor(torch.Tensor):
    """It has metadata alone. The recorder knows which value of the graph it stands for."""

    __torch_function__ = private.no_torch_function

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Tensor

    @classmethod
    def __torch_dispatch__(cls, *_call: object, **_keywords: object) -> Any:
        raise escaped()

    def __repr__(self, **_options: object) -> str:
        return f"TracedTensor(size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __format__(self, spec: str) -> str:
        if torch.overrides.has_torch_function_unary(self):
            return torch.overrides.handle_torch_function(
                torch.Tensor.__format__, (self,), self, spec
            )
        return repr(self)

    def tolist(self) -> Any:
        return to_list(self)

    def __deepcopy__(self, _memo: dict) -> torch.Tensor:
        return self.detach().clone()

    def _needs_data(self, *_args: object, **_kwargs: object) -> Any:
        if torch.overrides.has_torch_function_unary(self):
            return torch.overrides.handle_torch_function(torch.Tensor.numpy, (self,), self)
        raise escaped()

    numpy = __array__ = __dlpack__ = __reduce_ex__ = data_ptr = untyped_storage = _needs_data


def to_list(tensor: torch.Tensor) -> Any:
    return tensor.item() if tensor.dim() == 0 else [to_list(row) for row in tensor]


def tensor_factory(described: tuple) -> Callable[[], TracedTensor]:
    meta = Meta(*described)
    make = functools.partial(
        private.make_wrapper_subclass,
        TracedTensor,
        meta.sizes,
        meta.strides,
        meta.offset,
        None,
        meta.dtype,
        torch.strided,
        meta.device,
        False,
        meta.requires_grad,
        storage_size=0,
    )
    is_lazy_view = meta.is_conjugate or meta.is_negative

    def make_tensor() -> TracedTensor:
        tensor = make()
        # Native code would read through a null pointer.
        private.refuse_data_pointer(tensor)
        if is_lazy_view:
            private.set_conjugate(tensor, meta.is_conjugate)
            private.set_negative(tensor, meta.is_negative)
        return tensor

    return make_tensor

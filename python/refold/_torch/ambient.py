"""The state of the thread that decides what PyTorch's functions do."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from refold import _core
from refold._torch import private


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Ambient(NamedTuple):
    """The fields up to `attention_order` can be set again at any node, with the same effect."""

    grad_enabled: bool
    # For each kind of device, whether it is on, and its dtype.
    autocast: tuple[tuple[str, bool, torch.dtype], ...]
    autocast_depth: int
    autocast_cache: bool
    inference_mode: bool
    attention_kernels: tuple[Any, ...]
    attention_order: tuple[int, ...]
    default_dtype: torch.dtype
    deterministic: tuple[bool, bool]
    transforms: int
    dual_level: int
    forward_grad_enabled: bool
    allows_requires_grad: bool
    hooks_disabled: str | None

    @staticmethod
    def now() -> "Ambient":
        torch.autocast_increment_nesting()
        return Ambient(
            torch.is_grad_enabled(),
            tuple(
                (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
                for device in private.autocast_devices()
            ),
            torch.autocast_decrement_nesting(),
            torch.is_autocast_cache_enabled(),
            torch.is_inference_mode_enabled(),
            tuple(private.attention_kernels()),
            attention_order(),
            torch.get_default_dtype(),
            (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            private.transform_depth(),
            private.dual_level(),
            private.is_forward_grad_enabled(),
            private.allows_requires_grad(),
            private.hooks_disabled_message(),
        )

    def restore(self) -> None:
        """Only inference mode is left as it is: it ends with the object that began it."""
        now = Ambient.now()
        if now == self:
            return
        private.leave_transforms(self.transforms)
        for _ in range(now.dual_level - self.dual_level):
            private.forward_ad.exit_dual_level()
        torch.set_grad_enabled(self.grad_enabled)
        for device, is_on, dtype in self.autocast:
            torch.set_autocast_enabled(device, is_on)
            torch.set_autocast_dtype(device, dtype)
        for _ in range(now.autocast_depth - self.autocast_depth):
            torch.autocast_decrement_nesting()
        torch.set_autocast_cache_enabled(self.autocast_cache)
        private.choose_attention_kernels(self.attention_kernels)
        private.set_attention_order(list(self.attention_order))
        torch.set_default_dtype(self.default_dtype)
        private.set_deterministic(self.deterministic[0], warn_only=self.deterministic[1])
        private.set_forward_grad_enabled(self.forward_grad_enabled)
        private.allow_requires_grad(self.allows_requires_grad)
        if self.hooks_disabled is None:
            private.enable_hooks()
        else:
            private.disable_hooks(self.hooks_disabled, False)

    def changes_from(self, other: "Ambient") -> list[str]:
        return [name for name, a, b in zip(self._fields, self, other, strict=True) if a != b]

    def kind_of_scope(self, outer: "Ambient") -> _core.ScopeKind:
        changes = self.changes_from(outer)
        if "inference_mode" in changes:
            # It turns forward-mode gradients off with it.
            changes = [name for name in changes if name != "forward_grad_enabled"]
        last = self._fields.index(changes[-1])
        if last > self._fields.index("attention_order"):
            return _core.ScopeKind.transform
        return _core.ScopeKind.settings if last else _core.ScopeKind.grad_mode

    def tell(self, program: _core.Program) -> None:
        lower = {device: dtype_name(dtype) for device, is_on, dtype in self.autocast if is_on}
        program.set_settings(
            self.grad_enabled,
            self.inference_mode,
            lower.get("cpu"),
            lower.get("cuda"),
            dtype_name(self.default_dtype),
        )

    def beyond_settings(self, entry: "Ambient") -> str:
        """What differs from `entry`, among the fields that the engine's settings lack."""
        told = ("grad_enabled", "inference_mode", "default_dtype", "autocast", "autocast_depth")
        parts = [
            f"{name}={getattr(self, name)}" for name in self.changes_from(entry) if name not in told
        ]
        parts += [
            f"autocast {own}"
            for own, other in zip(self.autocast, entry.autocast, strict=True)
            if own != other and own[0] not in ("cpu", "cuda")
        ]
        return ", ".join(parts)


@contextlib.contextmanager
def restored() -> Iterator[Ambient]:
    before, has_gpu = Ambient.now(), torch.cuda.is_initialized()
    try:
        yield before
    finally:
        if torch.cuda.is_initialized() and not has_gpu:
            # The GPU's own order has only now taken the place of the default.
            before = before._replace(attention_order=attention_order())
        before.restore()


@functools.cache
def fully_seen() -> frozenset[Any]:
    """The functions that have done nothing if they leave `Ambient` as it was."""
    return frozenset(
        [
            private.set_grad_enabled,
            private.choose_attention_kernels,
            private.enter_inference_mode,
            private.exit_inference_mode,
            private.set_forward_grad_enabled,
            private.set_deterministic,
            private.allow_requires_grad,
            private.disable_hooks,
            private.enable_hooks,
            private.log_api_usage,
            private.load_decompositions,
        ]
    )


def attention_order() -> tuple[int, ...]:
    if torch.cuda.is_initialized():
        _choose_a_first_attention_kernel()
    return tuple(private.attention_order())


@functools.cache
def _choose_a_first_attention_kernel() -> None:
    """On some GPUs the first choice reorders the kernels, once for the process.

    If that happened within a compile, it would look like the model's doing, and be undone for good.
    """
    with private.NoTorchFunction(), private.no_dispatch_modes(), contextlib.suppress(RuntimeError):
        query = torch.empty(1, 1, 8, 8, dtype=torch.float16, device="cuda")
        private.choose_attention_kernel(query, query, query)


def current_device() -> int:
    """What `cuda` without an index means."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def kernel_flags() -> dict[str, Any]:
    """The switches that choose among kernels, or change what they compute.

    With grad mode, autocast and the default dtype, they are all that Dynamo guards. Each compiled
    call reads them, so the getters are the native ones.
    """
    precision = private.precision_of_float32
    return {
        "attention kernels": (
            private.uses_flash_attention(),
            private.uses_efficient_attention(),
            private.uses_math_attention(),
            private.uses_cudnn_attention(),
            private.uses_other_attention(),
        ),
        "attention order": attention_order(),
        "deterministic algorithms": (
            private.is_deterministic(),
            private.only_warns_of_determinism(),
            private.fills_new_memory(),
        ),
        "float32 precision": (
            precision("cuda", "matmul"),
            precision("cuda", "conv"),
            precision("mkldnn", "matmul"),
            precision("mkldnn", "conv"),
        ),
        "reduced precision": (
            private.reduces_in_float16(),
            private.reduces_in_bfloat16(),
            private.accumulates_in_float16(),
            private.reduces_attention_in_half(),
        ),
        "cuDNN": (
            private.uses_cudnn(),
            private.is_cudnn_deterministic(),
            private.benchmarks_cudnn(),
        ),
        "oneDNN": (private.uses_onednn(), private.is_onednn_deterministic()),
        "threads": torch.get_num_threads(),
        "current device": current_device(),
    }


def thread_flags() -> dict[str, Any]:
    """The rest of what Dynamo guards. A trace changes these itself, so only its entry counts."""
    return {
        "autocast on an accelerator": private.any_autocast_enabled(),
        "autocast's cache": torch.is_autocast_cache_enabled(),
        "__torch_function__": (private.is_torch_function_on(), private.is_torch_function_all_off()),
    }


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Grad mode stays as it is."""
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
        yield

"""One call of a compiled function, as its entries see it."""

from typing import Any

import torch

from refold._torch import ambient, private
from refold._trace import scopes

SETTINGS = (
    *("grad_enabled", "default_dtype", "autocast_cpu", "autocast_cuda"),
    *("inference_mode", "default_device"),
)
IN_CHECKPOINT = "a checkpoint around the call"
RUNS_AGAIN = "a call that a backward pass may repeat"
_CPU = torch.device("cpu")


class Call:
    """`entry` is the last entry that has found its inputs in it, and `values` its prologue's."""

    __slots__ = ("arguments", "entry", "flags", "keywords", "only", "settings", "values")
    entry: Any
    values: list[Any]

    def __init__(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self.arguments, self.keywords = (target, *args, *kwargs.values()), tuple(kwargs)
        # The one entry that is to be tried, if not all are.
        self.only: Any = None
        device = torch.get_default_device() if private.is_function_mode_on() else _CPU
        own = scopes.current_settings(torch.is_grad_enabled())
        self.settings = (*own, torch.is_inference_mode_enabled(), device)
        self.flags = ambient.kernel_flags() | ambient.thread_flags()
        hooks = private.hook_graphs()
        # A graph's text does not tell it from another, and flags are compared as text too.
        self.flags["hooks for saved tensors"] = hooks and (hooks, [*map(id, hooks)])
        self.flags[IN_CHECKPOINT] = private.is_in_checkpoint()
        self.flags[RUNS_AGAIN] = self.flags[IN_CHECKPOINT] or private.is_in_custom_pass()

    def split(self, arguments: Any) -> tuple[Any, tuple, dict[str, Any]]:
        """The target, the positional arguments and the keywords, of a row like `arguments`."""
        first = len(arguments) - len(self.keywords)
        named = dict(zip(self.keywords, arguments[first:], strict=True))
        return arguments[0], tuple(arguments[1:first]), named


def may_run_again() -> bool:
    """Under a checkpoint of any kind or library. Both runs must draw and save the same."""
    return private.is_in_checkpoint() or private.is_in_custom_pass()


def why_intercepted() -> str:
    """What wants to see each operator of this thread, and would miss those of compiled code."""
    if private.transform_depth() or private.dual_level() >= 0:
        return "a call under a function transform"
    if private.is_jit_tracing():
        return "a call under torch.jit.trace"
    modes = private.function_modes() if private.is_function_mode_on() else ()
    if private.dispatch_mode_count() or any(type(m) is not private.DeviceContext for m in modes):
        return "a call under a mode that watches operators"
    return ""

"""Grad mode, autocast and their kin. Each node is annotated with the number of its scope."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from refold import _core
from refold._torch import private


class Checkpoint(NamedTuple):
    # The `context_fn` of a selective one.
    policy: Callable[[], Any] | None
    # Only its first node has this, which tells it from one just before.
    is_start: bool


class Scope(NamedTuple):
    grad_enabled: bool
    # The arguments of each `torch.autocast` that is open, outermost first.
    autocasts: tuple[tuple, ...] = ()
    checkpoint: Checkpoint | None = None
    # The kernels that attention may use, if the call has chosen others than its caller.
    attention: tuple | None = None


def _lower_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def current_settings(grad_enabled: bool) -> tuple:
    """As the recorder takes them."""
    return grad_enabled, torch.get_default_dtype(), _lower_dtype("cpu"), _lower_dtype("cuda")


def is_autocasting() -> bool:
    return private.any_autocast_enabled() or torch.is_autocast_enabled("cpu")


class Scopes:
    def __init__(self, recorder: _core.Recorder) -> None:
        self._recorder = recorder
        self.current = Scope(torch.is_grad_enabled())
        # The first is the scope that the module was called in.
        self.numbers = {self.current: 0}
        self.move_to(self.current)

    def move_to(self, scope: Scope) -> None:
        self.current = scope
        number = self.numbers.setdefault(scope, len(self.numbers))
        # While an operator is recorded, PyTorch's own switch is off.
        self.autocasts_cuda = torch.is_autocast_enabled("cuda")
        self._recorder.set_scope(number, current_settings(scope.grad_enabled), is_autocasting())

    def label_next_node(self, scope: Scope) -> None:
        """It differs from the current one only in what no rule sees."""
        self._recorder.set_scope_of_next_node(self.numbers.setdefault(scope, len(self.numbers)))

    def set_grad_enabled(self, function: Callable[..., Any], args: tuple, kwargs: dict) -> None:
        # A custom autograd function turns it off without a call, and export ignores that.
        is_tracked = torch.is_grad_enabled() == self.current.grad_enabled
        function(*args, **kwargs)
        if is_tracked:
            self.move_to(self.current._replace(grad_enabled=torch.is_grad_enabled()))

    def enter_autocast(self, _function: object, args: tuple, _kwargs: dict) -> None:
        self.move_to(self.current._replace(autocasts=(*self.current.autocasts, tuple(args))))

    def exit_autocast(self, *_call: object) -> None:
        self.move_to(self.current._replace(autocasts=self.current.autocasts[:-1]))

    @contextlib.contextmanager
    def autocasting(self) -> Iterator[None]:
        """Opens the module's autocasts again."""
        with contextlib.ExitStack() as stack:
            for arguments in self.current.autocasts:
                stack.enter_context(torch.autocast(*arguments))
            yield

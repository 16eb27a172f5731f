"""What a trace must intercept outside PyTorch's modes, which are local to a thread."""

import builtins
import contextlib
import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from refold._state import code_levels
from refold._state.diversions import diverted, hooked
from refold._torch import private

if TYPE_CHECKING:
    from refold._trace.session import Session


class _TracingState(threading.local):
    session: "Session | None" = None


thread = _TracingState()


def _answer(session: "Session", original: Callable[[], bool]) -> bool:
    """To `is_compiling` or `is_exporting`. PyTorch's own code must act as in an export."""
    is_for_user = code_levels.is_users_file(sys._getframe(2).f_code.co_filename)
    return original.__name__ == "is_compiling" or session.is_export or not is_for_user


def _of_two(session: "Session", is_max: bool, kept: Any, other: Any) -> Any:
    """Python keeps the first unless the second beats it, which a tie or a NaN does not."""
    pair = kept, other
    if all(issubclass(type(it), torch.SymInt) or type(it) is int for it in pair):
        return (torch.sym_max if is_max else torch.sym_min)(kept, other)
    beats = other > kept if is_max else other < kept
    tensors = [it for it in pair if isinstance(it, torch.Tensor)]
    if len(tensors) == 2 and (kept.dtype, kept.shape) == (other.dtype, other.shape):
        # The one that loses would get a gradient of zero, where it gets none.
        is_exact = kept.numel() == 1 and not (kept.requires_grad or other.requires_grad)
    else:
        is_exact = False
    if is_exact or (tensors and session.is_export):
        return torch.where(beats, other, kept)
    if session.is_export and any(isinstance(it, torch.SymFloat) for it in pair):
        return (torch.sym_max if is_max else torch.sym_min)(kept, other)
    return other if beats else kept


def _extremum(session: "Session", is_max: bool, /, *args: Any, **kwargs: Any) -> Any:
    """`min` or `max` that asks no question of a symbolic size or a tensor."""
    is_listed = len(args) == 1 and type(args[0]) in (list, tuple, torch.Size)
    items = args[0] if is_listed else args
    traced = (torch.Tensor, torch.SymInt, torch.SymFloat)
    if kwargs or len(items) < 2 or not any(issubclass(type(it), traced) for it in items):
        return NotImplemented
    if any(session.is_varying(it) for it in items) and not any(map(session.is_size, items)):
        return session.numbers.apply(max if is_max else min, *items)
    return functools.reduce(functools.partial(_of_two, session, is_max), items)


def _power(session: "Session", x: Any, y: Any) -> Any:
    """As in `torch.export`. For a compile, the result must be a float, as the original's is."""
    is_traced = any(isinstance(it, torch.Tensor | torch.SymInt | torch.SymFloat) for it in (x, y))
    return x**y if session.is_export and is_traced else session.numbers.apply(math.pow, x, y)


@contextlib.contextmanager
def intercepting(session: "Session") -> Iterator[None]:
    """Sends this thread's calls to `session`."""
    seeders = (torch.random.manual_seed, torch.random.seed, torch.random.set_rng_state)
    questions = (torch.compiler.is_compiling, torch.compiler.is_exporting)
    handlers: dict[Any, Callable[..., Any]] = {
        private.call_module: session.call_module,
        **dict([private.control_flow_diversion(session.call_control_flow)]),
        # An older PyTorch tells no mode of it.
        private.forward_ad.make_dual: lambda *_, **__: session.cannot_follow(
            "a function transform other than vmap, which calls make_dual"
        ),
        **dict.fromkeys((*seeders, torch.set_default_dtype), session.change_global),
        **dict.fromkeys(questions, functools.partial(_answer, session)),
    }
    hooks = [
        (builtins, "min", functools.partial(_extremum, session, False)),
        (builtins, "max", functools.partial(_extremum, session, True)),
        (math, "pow", functools.partial(_power, session)),
        *(
            (math, name, functools.partial(session.numbers.apply, getattr(math, name)))
            for name in ("sqrt", "exp", "log", "cos", "sin")
        ),
    ]
    with contextlib.ExitStack() as stack:
        for function, handler in handlers.items():
            stack.enter_context(
                diverted(inspect.unwrap(function), handler, lambda: thread.session is session)
            )
        for hook in hooks:
            stack.enter_context(hooked(*hook))
        thread.session = session
        try:
            yield
        finally:
            thread.session = None

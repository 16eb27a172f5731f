"""The two ways in which a trace changes a function for the whole process, while it lasts.

Neither changes what any name refers to, and any other thread goes straight on to the original.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from refold import _core

_lock = threading.RLock()
_tracer: list[int] = []


def is_tracing() -> bool:
    return threading.get_ident() in _tracer


@contextlib.contextmanager
def only_trace() -> Iterator[None]:
    """One thread traces at a time."""
    with _lock:
        _tracer.append(threading.get_ident())
        try:
            yield
        finally:
            _tracer.pop()


@contextlib.contextmanager
def hooked(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """For a native function. The handler returns `NotImplemented` to have the original run."""
    number = _core.hook(owner, name, handler)
    try:
        yield
    finally:
        _core.unhook(number)


def _refold_diversion(*args: Any, **kwargs: Any) -> Any:
    route: Any = "the route"
    handler = route.handler
    if handler is not None and route.applies():
        return handler(route.original, *args, **kwargs)
    return route.original(*args, **kwargs)


def original_of(function: Any) -> Any:
    made = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    made.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(made, function)


@dataclasses.dataclass(eq=False)
class _Route:
    original: Callable[..., Any]
    handler: Callable[..., Any] | None
    applies: Callable[[], bool]


@contextlib.contextmanager
def diverted(
    function: Any, handler: Callable[..., Any], applies: Callable[[], bool]
) -> Iterator[None]:
    """For a Python function without a closure: calls `handler(original, ...)` where it applies."""
    code, route = function.__code__, _Route(original_of(function), handler, applies)
    template = _refold_diversion.__code__
    # Logging passes over the frames of its own file when it looks for the caller.
    function.__code__ = template.replace(
        co_consts=tuple(route if it == "the route" else it for it in template.co_consts),
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
    )
    try:
        yield
    finally:
        function.__code__ = code
        # A call that is still on its way must not keep the trace alive, or reach it.
        route.handler, route.applies = None, bool

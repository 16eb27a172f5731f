"""The two ways in which a trace changes a function for the whole process, while it lasts.

Neither changes what any name refers to, and any other thread goes straight on to the original.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from refold import _core
from refold._state import interrupts

_lock = threading.RLock()
_tracer: list[int] = []


def is_tracing() -> bool:
    return threading.get_ident() in _tracer


@contextlib.contextmanager
def only_trace() -> Iterator[None]:
    """One thread traces at a time."""
    with _lock, interrupts.put_off():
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
    for handler, applies in route.handlers:
        if applies():
            return handler(route.original, *args, **kwargs)
    return route.original(*args, **kwargs)


class _Route:
    """`handlers` has the latest first."""

    def __init__(self, function: Any) -> None:
        self.code, template = function.__code__, _refold_diversion.__code__
        original = FunctionType(self.code, function.__globals__, None, function.__defaults__)
        original.__kwdefaults__ = function.__kwdefaults__
        self.original = original
        self.handlers: tuple[tuple[Callable[..., Any], Callable[[], bool]], ...] = ()
        # Logging passes over the frames of its own file when it looks for the caller.
        self.diversion = template.replace(
            co_consts=tuple(self if it == "the route" else it for it in template.co_consts),
            co_filename=self.code.co_filename,
            co_firstlineno=self.code.co_firstlineno,
        )


_routes: dict[Any, _Route] = {}
_routes_lock = threading.RLock()


@contextlib.contextmanager
def diverted(
    function: Any, handler: Callable[..., Any], applies: Callable[[], bool]
) -> Iterator[None]:
    """For a Python function without a closure: calls `handler(original, ...)` where it applies."""
    own = handler, applies
    with _routes_lock:
        route = _routes.get(function)
        if route is None or not (route.handlers or function.__code__ is route.code):
            route = _routes[function] = _Route(function)
        route.handlers = own, *route.handlers
        function.__code__ = route.diversion
    try:
        yield
    finally:
        with _routes_lock:
            route.handlers = tuple(it for it in route.handlers if it is not own)
            if not route.handlers:
                function.__code__ = route.code

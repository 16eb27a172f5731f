"""The hooks, metrics and trace of `compile`. See docs/python.md."""

import atexit
import os
from collections.abc import Callable
from typing import Any

from refold import _core
from refold._report import logs


class Handle:
    """The callback stays until `remove`, or until the end of a `with` block on this."""

    def __init__(self, registration: _core.Registration) -> None:
        self._registration = registration
        # Nothing may call into Python once the interpreter has ended.
        atexit.register(self.remove)

    def remove(self) -> None:
        atexit.unregister(self.remove)
        self._registration.remove()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_error: object) -> None:
        self.remove()


def add_user_context_hook(hook: Callable[[], object]) -> Handle:
    """`hook` runs at the start of each compile, and its result joins the metric `user_context`."""
    return Handle(_core.add_user_context_hook(lambda: str(hook())))


def user_context(text: str) -> Handle:
    """For a `with` block: `text` joins the metric `user_context` of each compile in it."""
    return add_user_context_hook(lambda: text)


def add_metrics_sink(sink: Callable[[dict[str, Any]], object]) -> Handle:
    """`sink` gets the metrics of each compile when it ends, with `compile_id` and `is_backward`."""
    logs.connect()

    def emit(compile_id: str, is_backward: bool, fields: dict[str, Any]) -> None:
        sink({**fields, "compile_id": compile_id, "is_backward": is_backward})

    return Handle(_core.add_metrics_sink(emit))


def set_trace_directory(directory: str | os.PathLike[str] | None) -> None:
    """Writes a trace for tlparse there, as `REFOLD_TRACE` does. None ends it."""
    _core.set_trace_directory(os.fsencode(directory or ""))

"""Keeps Ctrl-C out of the steps that change the process for a trace, and that change it back."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from refold._state import code_levels

# After this long, another Ctrl-C is raised wherever it lands.
_PATIENCE_SECONDS = 2.0


def _is_models(file: str) -> bool:
    """The methods of refold's dataclasses come from a string, and it calls SymPy's too."""
    is_watched = code_levels.level_of_file(file) is code_levels.Level.WATCHED
    return is_watched and code_levels.is_users_file(file) and file != "<string>"


class _InterruptHandler:
    """Not a function, which a trace would take for a handler of the user's."""

    waits_since: float | None = None

    def __call__(self, _number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        self.waits_since = self.waits_since or now
        is_in_model = frame is not None and _is_models(frame.f_code.co_filename)
        if is_in_model or now - self.waits_since > _PATIENCE_SECONDS:
            self.waits_since = None
            raise KeyboardInterrupt


@contextlib.contextmanager
def put_off() -> Iterator[None]:
    """It is raised in the model's own code, or else at the end."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    handler = _InterruptHandler()
    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if handler.waits_since is not None:
            raise KeyboardInterrupt

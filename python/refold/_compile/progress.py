"""The steps of one compile: timed for the metrics and the report, and shown on a terminal."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from refold import _core
from refold._report import recording

_QUIET_SECONDS = 2.0
_DOING = {"trace": "tracing", "graph": "tracing", "plan": "finding repeats", "compile": "compiling"}
# Reports name phases alike on every route. The compiler's own time is taken out of the last.
_REPORTED = {"trace": "tracing", "graph": "tracing", "plan": "planning", "compile": "building"}


class Progress:
    def __init__(self, name: str) -> None:
        self._name, self.step = name, "starting"
        self._has_ended = threading.Event()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.step = _DOING[name]
        with contextlib.closing(_core.Phase(name)), recording.phase(_REPORTED[name]):
            yield

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        if not (sys.stderr and sys.stderr.isatty()):
            yield
            return
        painter = threading.Thread(target=self._paint, name="refold progress", daemon=True)
        painter.start()
        try:
            yield
        finally:
            self._has_ended.set()
            painter.join()

    def _paint(self) -> None:
        start = time.monotonic()
        if self._has_ended.wait(_QUIET_SECONDS):
            return
        while True:
            line = f"refold: {self._name}: {self.step}, {time.monotonic() - start:.0f} s"
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            if self._has_ended.wait(0.5):
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
                return

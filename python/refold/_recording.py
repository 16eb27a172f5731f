"""A report for every graph that is handled: `record`, `REFOLD_REPORT`, and what routes tell them.

A route wraps its work on one graph in `graph`. Outside such a block, the notes do nothing.
"""

import atexit
import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from refold import _core, _logging
from refold._report import Report, Reports


@dataclass
class _Graph:
    name: str
    report: _core.Report | None = None
    phases: dict[str, float] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)
    recompiles: list[str] = field(default_factory=list)


class _Thread(threading.local):
    graph: _Graph | None = None


_thread = _Thread()
# Of the process, since PyTorch may compile on another thread than the caller's.
_open: dict[int, Reports] = {}


@contextlib.contextmanager
def record() -> Iterator[Reports]:
    """Collects a `Report` for each graph that refold handles meanwhile. See docs/reports.md."""
    reports = Reports()
    _open[id(reports)] = reports
    try:
        yield reports
    finally:
        del _open[id(reports)]


@functools.cache
def _record_until_exit(folder: str) -> None:
    reports = Reports()
    _open[id(reports)] = reports
    atexit.register(_save, reports, os.path.abspath(folder))


def _save(reports: Reports, folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, f"refold-{os.getpid()}.txt"), "w") as file:
            print(reports, file=file)
    except OSError as error:
        _logging.warn(f"REFOLD_REPORT: {error}")


@contextlib.contextmanager
def _handling(current: _Graph | None) -> Iterator[None]:
    outer, _thread.graph = _thread.graph, current
    try:
        yield
    finally:
        _thread.graph = outer


@contextlib.contextmanager
def graph(name: str) -> Iterator[None]:
    """Around all the handling of one graph. It joins an outer block that has no report yet."""
    if _thread.graph is not None and _thread.graph.report is None:
        yield
        return
    if folder := os.environ.get("REFOLD_REPORT"):
        _record_until_exit(folder)
    with _handling(current := _Graph(name)):
        yield
    if current.report is not None:
        for reports in list(_open.values()):
            reports.append(Report(current.report))


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    current, start = _thread.graph, time.perf_counter()
    try:
        yield
    finally:
        if current is not None:
            current.phases[name] = current.phases.get(name, 0) + time.perf_counter() - start


def note_plan(report: _core.Report) -> None:
    if _thread.graph is not None:
        _thread.graph.report = report


def note_fallback(reason: str) -> None:
    """The graph takes a slower way than the one that was asked for."""
    if _thread.graph is not None:
        _thread.graph.fallbacks.append(reason)


def note_recompile(reason: str) -> None:
    if _thread.graph is not None:
        _thread.graph.recompiles.append(reason)

"""A report for every graph that is handled: `record`, `REFOLD_REPORT`, and what routes tell them.

A route wraps its work on one graph in `graph`. Outside such a block, the notes do nothing.
"""

import atexit
import contextlib
import functools
import operator
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from typing import Any

from refold import _core
from refold._report import logs
from refold._report.report import Report, Reports


@dataclass
class TimedPart:
    """What is compiled as one function. `runs` are the positions of its calls in the graph."""

    name: str
    nodes: int = 0
    seconds: float = 0.0
    origin: _core.PartOrigin = _core.PartOrigin.earlier_graph
    runs: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class _Handled:
    name: str
    report: _core.EngineReport | None = None
    # The FX graph as it came, if it goes to a compiler or is not planned.
    module: Any = None
    is_folded: bool = True
    phases: dict[str, float] = field(default_factory=dict)
    parts: list[TimedPart] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    recompiles: list[str] = field(default_factory=list)


class _RecordingState(threading.local):
    graph: _Handled | None = None


_thread = _RecordingState()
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
    # Each process of a job has files of its own.
    stem = os.path.join(folder, f"refold-{os.getpid()}")
    try:
        os.makedirs(folder, exist_ok=True)
        _core.write_file(os.fsencode(f"{stem}.txt"), f"{reports}\n")
        reports.save_html(f"{stem}.html")
    except OSError as error:
        logs.warn(f"the reports for REFOLD_REPORT cannot be saved: {error}")


@contextlib.contextmanager
def _handling(current: _Handled | None) -> Iterator[None]:
    outer, _thread.graph = _thread.graph, current
    try:
        yield
    finally:
        _thread.graph = outer


@contextlib.contextmanager
def graph(name: str) -> Iterator[None]:
    """Around all the handling of one graph. It joins an outer block that has no plan yet."""
    if _thread.graph is not None and _thread.graph.report is None:
        yield
        return
    if folder := os.environ.get("REFOLD_REPORT"):
        _record_until_exit(folder)
    with _handling(current := _Handled(name)):
        yield
    if current.is_folded or _open or _core.is_logging():
        _finish(current)


def _calls(module: Any) -> list[Any]:
    graphs = (inner.graph for inner in module.modules() if hasattr(inner, "recompile"))
    return [node for it in graphs for node in it.nodes if node.op.startswith("call_")]


def _finish(current: _Handled) -> None:
    from refold._report.naming import module_of

    calls = [] if current.module is None else _calls(current.module)
    # A graph that has fallen back to being compiled whole has not had its plan applied.
    is_left_whole = bool(current.fallbacks and current.parts and not current.parts[-1].runs)
    report = current.report
    if report is None or is_left_whole:
        report = _core.unplanned([module_of(node) for node in calls])
    report.add_history(
        current.name,
        len(calls) if current.parts and current.module is not None else None,
        list(current.phases.items()),
        [astuple(part) for part in current.parts],
        current.fallbacks,
        current.recompiles,
        current.is_folded,
    )
    _core.log(report.summary_line())
    if cause := report.why_little_is_shared():
        _warn_once(cause)
    if recordings := list(_open.values()):
        made = Report(report)
        for reports in recordings:
            reports.append(made)


@functools.lru_cache(maxsize=256)
def _warn_once(cause: str) -> None:
    logs.warn(f"refold shares almost nothing of a graph with repeated modules: {cause}")


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """The time of the phases within it is theirs alone."""
    phases = {} if _thread.graph is None else _thread.graph.phases
    phases.setdefault(name, 0.0)
    start = time.perf_counter() - sum(phases.values())
    try:
        yield
    finally:
        phases[name] += time.perf_counter() - sum(phases.values()) - start


def note_phase(name: str, seconds: float) -> None:
    """For one that had ended before it was known that there would be a graph."""
    if _thread.graph is not None:
        _thread.graph.phases[name] = _thread.graph.phases.get(name, 0.0) + seconds


def add_part(part: TimedPart) -> TimedPart:
    if _thread.graph is not None:
        _thread.graph.parts.append(part)
    return part


@contextlib.contextmanager
def compiling(part: TimedPart, module: Any) -> Iterator[None]:
    """Around the compiler's work on `module`. What it asks of refold is about other graphs."""
    from refold._torch import private

    if _thread.graph is not None and _thread.graph.report is None:
        note_module(module)
    calls = _calls(module)
    if _thread.graph is not None and _thread.graph.module is None:
        # A traced program has no node for taking one of several results, or for a change of scope.
        calls = [it for it in calls if it.meta and it.target is not operator.getitem]
    part.nodes, part.origin = len(calls), _core.PartOrigin.compiled
    hits, start = private.disk_cache_hits(), time.perf_counter()
    try:
        with phase("compiling"), _handling(None):
            yield
    finally:
        part.seconds = time.perf_counter() - start
    if private.disk_cache_hits() > hits:
        part.origin = _core.PartOrigin.disk_cache


def note_module(module: Any, *, is_folded: bool = True) -> None:
    """The FX graph as it came. A later note does not replace it."""
    if _thread.graph is not None and _thread.graph.module is None:
        _thread.graph.module, _thread.graph.is_folded = module, is_folded


def note_plan(report: _core.EngineReport | None) -> None:
    """None takes back a plan that could not be applied."""
    if _thread.graph is not None:
        _thread.graph.report = report


def note_fallback(reason: str) -> None:
    """The graph takes a slower way than the one that was asked for."""
    if _thread.graph is not None:
        _thread.graph.fallbacks.append(reason)


def note_obstacle(name: str, *messages: str) -> None:
    """What a compiled function leaves uncompiled is no graph, and gets a report of its own."""
    with _handling(None), graph(name):
        for message in messages:
            note_fallback(message)


def note_recompile(reason: str) -> None:
    if _thread.graph is not None:
        _thread.graph.recompiles.append(reason)

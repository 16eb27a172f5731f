"""Has CPython call a watcher. Before 3.12 that takes the thread's profile and trace functions."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from refold import _core
from refold._state.code_levels import Level

HAS_MONITORING = sys.version_info >= (3, 12)
# No convention gives these two to a kind of tool.
_FREE_TOOLS = (4, 3)
_monitoring: Any = getattr(sys, "monitoring", None)


class NoEvents(Exception):
    """CPython reports nothing here, so no trace can be trusted."""


class Events:
    """`on_return` gets the frame, and its result or None."""

    disable = _monitoring.DISABLE if HAS_MONITORING else None
    no_argument = _monitoring.MISSING if HAS_MONITORING else None

    def __init__(
        self,
        watcher: _core.Watcher,
        on_return: Callable[[FrameType, Any], None],
        on_raise: Callable[[CodeType, BaseException], None],
    ) -> None:
        self._watcher, self._on_return, self._on_raise = watcher, on_return, on_raise
        self._tool = -1
        self._codes: dict[int, CodeType] = {}
        self._levels: dict[int, Level] = {}

    def watch(self, code: CodeType, level: Level) -> None:
        self._levels[id(code)] = level
        if HAS_MONITORING and level >= Level.SETTERS:
            events = _monitoring.events
            self._add(code, events.CALL | (events.INSTRUCTION if level is Level.WATCHED else 0))

    def watch_return(self, code: CodeType) -> None:
        if HAS_MONITORING:
            self._add(code, _monitoring.events.PY_RETURN)

    def _add(self, code: CodeType, events: int) -> None:
        self._codes[id(code)] = code
        before = _monitoring.get_local_events(self._tool, code)
        _monitoring.set_local_events(self._tool, code, before | events)

    def delivered(self) -> contextlib.AbstractContextManager[None]:
        return self._by_monitoring() if HAS_MONITORING else self._by_hooks()

    @contextlib.contextmanager
    def _by_monitoring(self) -> Iterator[None]:
        free = [tool for tool in _FREE_TOOLS if _monitoring.get_tool(tool) is None]
        if not free:
            raise NoEvents("other tools have taken sys.monitoring")
        self._tool, events, watcher = free[0], _monitoring.events, self._watcher
        callbacks = {
            events.PY_START: watcher.on_start,
            events.INSTRUCTION: watcher.on_instruction,
            events.CALL: watcher.on_call,
            events.C_RETURN: watcher.on_native_return,
            events.C_RAISE: watcher.on_native_return,
            events.PY_RETURN: lambda _code, _at, result: self._on_return(sys._getframe(1), result),
            events.PY_UNWIND: lambda *_: self._on_return(sys._getframe(1), None),
            events.RAISE: lambda code, _at, error: self._on_raise(code, error),
        }
        _monitoring.use_tool_id(self._tool, "refold")
        try:
            for event, callback in callbacks.items():
                _monitoring.register_callback(self._tool, event, callback)
            _monitoring.set_events(self._tool, events.PY_START | events.PY_UNWIND | events.RAISE)
            yield
        finally:
            _monitoring.set_events(self._tool, 0)
            for code in self._codes.values():
                _monitoring.set_local_events(self._tool, code, 0)
            for event in callbacks:
                _monitoring.register_callback(self._tool, event, None)
            _monitoring.free_tool_id(self._tool)

    @contextlib.contextmanager
    def _by_hooks(self) -> Iterator[None]:
        watcher = self._watcher

        def on_opcode(frame: FrameType, event: str, _argument: object) -> Any:
            if event == "opcode":
                watcher.on_instruction_in(frame, frame.f_lasti)
            return on_opcode

        def on_start(frame: FrameType, *_event: object) -> Any:
            watcher.on_start_in(frame)
            frame.f_trace_opcodes = self._levels.get(id(frame.f_code)) is Level.WATCHED
            return on_opcode if frame.f_trace_opcodes else None

        def on_call(frame: FrameType, event: str, argument: Any) -> None:
            if event == "return":
                self._on_return(frame, argument)
            elif self._levels.get(id(frame.f_code), Level.OURS) >= Level.SETTERS:
                if event == "c_call":
                    watcher.on_call_in(frame, argument)
                elif event != "call":
                    watcher.on_native_return_in(frame)

        profile, trace = sys.getprofile(), sys.gettrace()
        sys.setprofile(on_call)
        sys.settrace(on_start)
        try:
            yield
        finally:
            sys.settrace(trace)
            sys.setprofile(profile if callable(profile) else None)

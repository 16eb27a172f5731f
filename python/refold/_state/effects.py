"""`print`, logging and warnings. A trace notes them, and each call makes them happen in order."""

import _warnings
import builtins
import contextlib
import functools
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from refold._state import bytecode, code_levels, diversions, layouts
from refold._state.layouts import Match, Usage
from refold._state.queries import Queries
from refold._state.watch import Watch

# Stands in an f-string for a value that only the compiled call will know.
MARK = re.compile("\U000f0000(\\d+)\U000f0001")
_OUTPUT_NAMES = frozenset(("print", "debug", "info", "warning", "warn", "error", "critical", "log"))


class Effect(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple


class _Text(NamedTuple):
    """An object as it read at the time."""

    plain: str
    quoted: str

    def __str__(self) -> str:
        return self.plain

    def __repr__(self) -> str:
        return self.quoted


class _Template(NamedTuple):
    """Text, or a value with its format."""

    parts: list[Any]


def _rendered(value: Any) -> Any:
    if type(value) is not _Template:
        return value
    return "".join(it if type(it) is str else format(*it) for it in value.parts)


def _print(values: list[Any], options: dict[str, Any]) -> None:
    print(*map(_rendered, values), **options)


def _log(
    logger: logging.Logger, level: int, site: tuple, message: Any, args: Any, extra: Any
) -> None:
    file, line, function = site
    args = tuple(map(_rendered, args))
    message = _rendered(message)
    logger.handle(
        logger.makeRecord(logger.name, level, file, line, message, args, None, function, extra)
    )


def _warn(file: str, line: int, names: dict[str, Any], message: Any, category: type) -> None:
    registry = names.setdefault("__warningregistry__", {})
    warnings.warn_explicit(
        _rendered(message), category, file, line, names.get("__name__"), registry
    )


class Output:
    def __init__(self, watch: Watch, queries: Queries, frozen: Callable[[Any], Any]) -> None:
        """`frozen` gives a tensor or a stand-in as it is now, and None for anything else."""
        self._watch, self._walk, self._queries, self._frozen = watch, watch.walk, queries, frozen
        self.noted: list[Effect] = []
        self._marked: list[tuple[Any, str]] = []
        # The marks that no effect has taken yet, and the id of the frame that has made each.
        self.loose_marks: dict[int, int] = {}
        self._stdout, self._filters = sys.stdout, warnings.filters

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        active = self._watch.is_active
        with (
            diversions.hooked(builtins, "print", self._note_print),
            diversions.hooked(_warnings, "warn", self._note_warning),
            diversions.diverted(logging.Logger._log, self._note_record, active),
            diversions.diverted(logging.Logger.isEnabledFor, self._ask_level, active),
            diversions.diverted(logging.getLogger, self._set_up_logging, active),
            diversions.diverted(logging.basicConfig, self._set_up_logging, active),
        ):
            yield

    def mark_for(self, frame: FrameType, value: Any, spec: str) -> str | None:
        """What an f-string may hold for the value, if the string can only be for output."""
        if _OUTPUT_NAMES.isdisjoint(frame.f_code.co_names):
            return None
        current = next(bytecode.instructions(frame.f_code.co_code, frame.f_lasti))
        if not current.operation.startswith("FORMAT") or not bytecode.ends_in_a_call(frame):
            return None
        self.loose_marks[len(self._marked)] = id(frame)
        self._marked.append((self._frozen(value), spec))
        return f"\U000f0000{len(self._marked) - 1}\U000f0001"

    def _text(self, text: str, frame: FrameType | None) -> Any:
        parts: list[Any] = MARK.split(text)
        for at in range(1, len(parts), 2):
            number = int(parts[at])
            if self.loose_marks.get(number) != id(frame):
                return text
            del self.loose_marks[number]
            parts[at] = self._marked[number]
        return _Template(parts) if len(parts) > 1 else text

    def _as_now(self, value: Any, frame: FrameType | None) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value, frame)
        if (frozen := self._frozen(value)) is not None:
            return frozen
        if kind in (tuple, list, torch.Size):
            return kind([self._as_now(item, None) for item in value])
        if kind is dict:
            return {key: self._as_now(item, None) for key, item in value.items()}
        with self._watch.paused():
            is_plain = layouts.of_class(kind).match is Match.VALUE
        return value if is_plain else _Text(str(value), repr(value))

    def _note_print(self, *values: Any, **options: Any) -> None:
        if sys.stdout is not self._stdout:
            self._walk.refuse("a print while sys.stdout is redirected within the call")
        frame = sys._getframe(1)
        self.noted.append(Effect(_print, ([self._as_now(it, frame) for it in values], options)))

    def _note_warning(
        self, message: Any, category: Any = None, stacklevel: int = 1, *_source: Any, **_more: Any
    ) -> Any:
        # The call has filters of its own here, which a replay would be without.
        if warnings.filters is not self._filters:
            return NotImplemented
        frame = caller = sys._getframe(1)
        for _ in range(stacklevel - 1):
            frame = frame.f_back or frame
        if isinstance(message, Warning):
            message, category = str(message), type(message)
        warn = functools.partial(_warn, frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
        self.noted.append(Effect(warn, (self._as_now(message, caller), category or UserWarning)))
        return None

    def _note_record(
        self,
        _original: object,
        logger: logging.Logger,
        level: int,
        message: Any,
        args: tuple,
        exc_info: Any = None,
        extra: Any = None,
        stack_info: bool = False,
        stacklevel: int = 1,
    ) -> None:
        if exc_info or stack_info:
            self._walk.refuse("a log record with a traceback")
        frame = caller = code_levels.users_frame(sys._getframe()) or sys._getframe()
        for _ in range(stacklevel - 1):
            frame = frame.f_back or frame
        site = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        message, *values = (self._as_now(it, caller) for it in (message, *args))
        log = functools.partial(_log, logger, level, site)
        self.noted.append(Effect(log, (message, values, self._as_now(extra, None))))

    def _ask_level(self, original: Any, logger: logging.Logger, level: int) -> bool:
        self._walk.footprint.pin(logger)
        frame, ask = sys._getframe(), functools.partial(original, logger, level)
        label = f"whether the logger {logger.name} shows {logging.getLevelName(level)}"
        if not (is_enabled := self._queries.ask(frame, label, (logger, level), ask)):
            unseen = id(code_levels.users_frame(frame))
            self.loose_marks = {n: by for n, by in self.loose_marks.items() if by != unseen}
        return is_enabled

    def _set_up_logging(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._watch.outside():
            logger = original(*args, **kwargs)
        if logger is not None:
            with self._watch.paused():
                self._walk.footprint.add_root(f"the logger {logger.name}", logger, Usage.ANY)
        return logger

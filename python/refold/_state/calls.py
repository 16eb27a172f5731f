"""What a trace does about each native callable that watched code calls."""

import builtins
import collections
import contextlib
import functools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from refold._state import bytecode, diversions, natives
from refold._state.code_levels import Level
from refold._state.layouts import LOCKS, Usage
from refold._state.natives import Kind
from refold._state.watch import Watch

# Returns None, or the object that the call may write and what to run when it has returned.
Handler = Callable[[FrameType, Any, Any], tuple[Any, Callable[[], None] | None] | None]

_NAME = re.compile(r"\w+")
_CALL_THEIR_ARGUMENT = (map, filter, iter, functools.reduce, collections.defaultdict)
_NAME_ATTRIBUTES = (operator.attrgetter, operator.methodcaller)
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, type)


class Calls:
    def __init__(self, watch: Watch, on_impure: Callable[[Kind, str, Any], None]) -> None:
        """`on_impure` hears of each call that no guard can stand for, with its first argument."""
        self._watch, self._walk, self._footprint = watch, watch.walk, watch.walk.footprint
        self._on_impure = on_impure
        # The locks of the footprint that the call has held.
        self.locks: list[Any] = []
        # By a callable's id. They take the place of what the table says.
        self.handlers: dict[int, Handler] = {
            id(globals): self._open_globals,
            id(vars): self._open,
            id(dir): self._open,
            id(id): self._pin,
            id(hash): self._pin,
            **{id(function): self._check_argument for function in _CALL_THEIR_ARGUMENT},
        }
        watch.classify = self._classify

    @contextlib.contextmanager
    def following_names(self) -> Iterator[None]:
        """The name is the second argument, which no event shows."""
        uses = {
            "getattr": Usage.ANY,
            "hasattr": Usage.ANY,
            "delattr": Usage.ANY,
            "setattr": Usage.WRITE,
        }
        with contextlib.ExitStack() as stack:
            for name, use in uses.items():
                handler = functools.partial(self._use_name, use)
                stack.enter_context(diversions.hooked(builtins, name, handler))
            yield

    def _use_name(self, use: Usage, owner: Any = None, name: Any = None, *_rest: object) -> Any:
        if type(name) is str and (name == "__dict__" or self._footprint.use_of(name) < use):
            with self._watch.paused():
                self._walk.locate(sys._getframe(1))
                if name == "__dict__":
                    self._footprint.open_attributes(owner)
                else:
                    self._footprint.use_name(name, use)
        if use is Usage.WRITE and type(name) is str:
            self._watch.require_open(owner, name)
        return NotImplemented

    def _classify(self, function: Any, level: int) -> Handler | bool | None:
        is_watched = level == Level.WATCHED
        if is_watched and id(function) in self.handlers:
            return self.handlers[id(function)]
        # One answer serves all instances of a class, though these differ in what they call.
        if type(function) is functools.partial:
            return self._call_partial if is_watched else None
        if type(function) is types.MethodWrapperType or "cython" in type(function).__name__:
            return self._call_by_kind if is_watched else None
        if type(function) in _NAME_ATTRIBUTES:
            return self._use_names_in_text
        kind = natives.classify(function)
        if not is_watched:
            return self._call_by_kind if kind in (Kind.TORCH_SETTER, Kind.TORCH_GETTER) else None
        name = natives.describe(function)[1]
        if name in ("format", "format_map") and natives.owner_of(function) is str:
            return self._use_names_in_text
        if kind is Kind.WRITES and name != "__setattr__":
            return True
        return None if kind in (Kind.PURE, Kind.TORCH_GETTER) else self._call_by_kind

    def _call_by_kind(self, frame: FrameType, function: Any, first: Any) -> Any:
        kind = natives.classify(function)
        module, name = natives.describe(function)
        subject = function.__self__ if natives.is_bound(function) else first
        self._walk.locate(frame)
        if kind is Kind.WRITES:
            if name == "__setattr__":
                self._use_assigned_names(frame, first)
            return subject, None
        if kind is Kind.OPENS:
            if name == "__getattribute__" and subject is not first:
                self._footprint.use_name(first, Usage.ANY)
            else:
                self._footprint.open_attributes(subject)
        elif kind is Kind.LOCK:
            self._note_lock(subject, name)
        elif kind is Kind.TORCH_GETTER:
            if "backends" in frame.f_code.co_filename and first is self._watch.no_argument:
                self._footprint.add_query(f"torch's {name[5:]}", function, function())
        elif kind is not Kind.PURE:
            self._on_impure(kind, f"{module.lstrip('_')}.{name}", first)
        return None

    def _use_assigned_names(self, frame: FrameType, first: Any) -> None:
        names = (first, *frame.f_locals.values(), *bytecode.strings_in(frame.f_code.co_consts))
        for name in names if frame.f_code.co_name != "__setattr__" else ():
            if type(name) is str:
                self._footprint.use_name(name, Usage.WRITE)

    def _note_lock(self, lock: Any, method: str) -> None:
        if method == "locked":
            self._on_impure(Kind.UNKNOWN, "Lock.locked", lock)
        if isinstance(lock, LOCKS) and self._walk.knows(lock) and lock not in self.locks:
            self.locks.append(lock)

    def _call_partial(self, frame: FrameType, function: Any, first: Any) -> Any:
        return self._call_through(frame, function.func, (*function.args, first)[0])

    def _check_argument(self, frame: FrameType, _function: object, first: Any) -> Any:
        """Native code is to call it, and no event will come. Its arguments may be anything."""
        if first in (vars, dir) if type(first) is types.BuiltinFunctionType else False:
            self._footprint.open_every_instance()
        elif isinstance(first, (*_NATIVE, *_NAME_ATTRIBUTES, functools.partial)):
            written = self._call_through(frame, first, first)
            if written is not None and self._walk.knows(written[0]) and first is not written[0]:
                name = getattr(first, "__name__", type(first).__name__)
                self._on_impure(Kind.UNKNOWN, f"{name}, by way of native code", first)
        return None

    def _call_through(self, frame: FrameType, function: Any, first: Any) -> Any:
        if type(function) in (types.FunctionType, types.MethodType) or function is map:
            return None
        action = self._classify(function, Level.WATCHED)
        if action is True:
            return function.__self__ if natives.is_bound(function) else first, None
        return action(frame, function, first) if action else None

    def _use_names_in_text(self, frame: FrameType, function: Any, first: Any) -> None:
        """For `attrgetter("a.b")`, whose text shows its names, and for `"{0.a}".format`."""
        is_getter = type(function) in _NAME_ATTRIBUTES
        text = repr(function) if is_getter else getattr(function, "__self__", first)
        if type(text) is str and "." in text:
            self._walk.locate(frame)
            for name in _NAME.findall(text):
                self._footprint.use_name(name, Usage.ANY)

    def _open(self, frame: FrameType, _function: object, first: Any) -> None:
        self._walk.locate(frame)
        self._footprint.open_attributes(first)

    def _open_globals(self, frame: FrameType, *_call: object) -> None:
        self._walk.locate(frame)
        self._footprint.use_global(frame.f_globals, "__name__", Usage.ANY)
        self._footprint.open_attributes(frame.f_globals)

    def _pin(self, _frame: object, _function: object, first: Any) -> None:
        self._footprint.pin(first)

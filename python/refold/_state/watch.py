"""Watches the Python of one trace, and tells the walk each name just before it is used.

Each instruction of watched code is looked at when it first runs. A store stays watched, so that
the call's own writes can be told from those of others. `state/watcher.h` takes the events.
"""

import builtins
import contextlib
import functools
import gc
import importlib
import importlib.util
import itertools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from refold import _core
from refold._state import bytecode, code_levels, layouts
from refold._state.bytecode import Instruction
from refold._state.code_levels import Level
from refold._state.events import HAS_MONITORING, Events, NoEvents
from refold._state.layouts import Usage
from refold._state.walk import Walk
from refold._state.writes import Write
from refold._torch import private

Finder = Callable[[FrameType], list[Any] | None]
Following = Iterator[Instruction]

# They read `__dict__` only for the name that they are given, and for the module's tables.
_ACCESSORS = frozenset(
    getattr(nn.Module, name).__code__ for name in ("__getattr__", "__setattr__", "__delattr__")
)
# How deep in the stack the object lies that an instruction writes.
_TARGETS = {"STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3}


def _probe() -> None:
    """Its start shows that events come."""


class _Pause:
    """Not by `contextlib`, whose code is watched."""

    def __init__(self, watcher: _core.Watcher) -> None:
        self._watcher = watcher

    def __enter__(self) -> None:
        self._watcher.pause()

    def __exit__(self, *_error: object) -> None:
        self._watcher.resume()


class Watch:
    no_argument = Events.no_argument

    def __init__(self, walk: Walk, outside: Callable[[], contextlib.AbstractContextManager]):
        """`outside` leaves the trace's modes, for code that runs for real."""
        self.walk, self._footprint, self._leave_modes = walk, walk.footprint, outside
        self.watcher = _core.Watcher(self, walk.footprint, Events.disable)
        self.source_at = walk.source_at
        # Takes a native callable and the level of its caller. See `Watcher::Verdict`.
        self.classify: Callable[[Any, int], Any] = lambda *_: None
        # What to call with the frame when a code object starts, by its id, or by its module's name.
        self.on_start: dict[int | str, Callable[[FrameType], None]] = {
            id(private.find_and_load.__code__): self._begin_import,
            id(importlib.import_module.__code__): self._begin_import,
            # It takes the next of the process's numbers, which is never to be given back.
            id(RemovableHandle.__init__.__code__): self._make_handle,
            id(nn.Module.__setattr__.__code__): self._cover,
            id(nn.Module.register_buffer.__code__): self._cover,
        }
        for handler in map(signal.getsignal, signal.valid_signals()):
            if code := getattr(handler, "__code__", None):
                self.on_start[id(code)] = self._begin_signal
        self.on_raise: Callable[[BaseException], None] = lambda _: None
        self.has_stand_ins: Callable[[], bool] = bool
        # Takes what each side of an `is` may be, or None where that is not known.
        self.on_identity: Callable[..., None] = lambda *_: None
        self._events = Events(self.watcher, self._on_return, self._on_raise)
        self._thread = threading.get_ident()
        self._awaited: list[tuple[FrameType, Callable[[Any], None]]] = []
        self._nested: set[int] = set()
        self._code_bytes: dict[int, bytes] = {}
        self._imports: list[str] = []

    def close(self) -> None:
        self.watcher.close()
        vars(self).clear()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._events.delivered():
            self.watcher.start()
            try:
                starts = self.watcher.starts()
                _probe()
                if self.watcher.starts() == starts:
                    raise NoEvents("Python reports no calls here, as at a debugger's prompt")
                yield
            finally:
                self.watcher.stop()

    def is_active(self) -> bool:
        return threading.get_ident() == self._thread and not self.watcher.is_paused()

    def paused(self) -> _Pause:
        return _Pause(self.watcher)

    @contextlib.contextmanager
    def outside(self, may_write: bool = True) -> Iterator[None]:
        """For code that runs for real, and whose writes stay."""
        with self.paused(), self._leave_modes():
            if may_write:
                self._footprint.settle_all_unseen()
            try:
                yield
            finally:
                if may_write:
                    self._footprint.settle_all(False)

    def own_writes(self) -> list[Write]:
        with self.paused():
            return self.walk.own_writes()

    def until_return(self, frame: FrameType, then: Callable[[Any], None]) -> None:
        self._events.watch_return(frame.f_code)
        self._awaited.append((frame, then))

    def run_outside(self, frame: FrameType, then: Callable[[Any], None] = lambda _: None) -> None:
        """The frame that is starting runs for real."""
        stack = contextlib.ExitStack()
        stack.enter_context(self.outside())

        def end(result: Any) -> None:
            stack.close()
            with self.paused():
                then(result)

        self.until_return(frame, end)

    def run_library_outside(self, frame: FrameType) -> None:
        """As `run_outside`, which looks at the whole footprint. That is spared where PyTorch calls
        it, as it does to log each step of arithmetic on sizes."""
        caller = frame.f_back
        if caller is None or code_levels.level_of_code(caller.f_code) is Level.WATCHED:
            self.run_outside(frame)
        else:
            self.watcher.pause()
            self.until_return(frame, lambda _: self.watcher.resume())

    def _on_return(self, frame: FrameType, result: Any) -> None:
        if (awaited := vars(self).get("_awaited")) and awaited[-1][0] is frame:
            awaited.pop()[1](result)

    def _on_raise(self, code: CodeType, error: BaseException) -> None:
        if id(code) in vars(self).get("_code_bytes", ()) and self.is_active():
            self.on_raise(error)

    def _begin_import(self, frame: FrameType) -> None:
        def reach(module: Any) -> None:
            self._reach_imports()
            if isinstance(module, ModuleType):
                self._footprint.add_root(module.__name__, module, Usage.ANY)

        self.run_outside(frame, reach)

    def _make_handle(self, frame: FrameType) -> None:
        self.watcher.pause()

        def end(_result: object) -> None:
            if (node := self._footprint.find(RemovableHandle)) >= 0:
                self._footprint.settle(node, False)
            self.watcher.resume()

        self.until_return(frame, end)

    def _begin_signal(self, frame: FrameType) -> None:
        """The model may also call a handler's function itself, but not with the running frame."""
        given = [*frame.f_locals.values()]
        given += [it for group in given if type(group) is tuple for it in group]
        if any(it is frame.f_back for it in given):
            self.run_outside(frame)

    def _begin_assignment(
        self, first: Callable[[FrameType], None] | None, frame: FrameType
    ) -> None:
        """Before Python 3.12, no event comes for its call of `object.__setattr__`."""
        if first is not None:
            first(frame)
        node = self._footprint.find(frame.f_locals.get(frame.f_code.co_varnames[0]))
        if node >= 0:
            with self.paused():
                self.walk.locate(frame)
                self._footprint.settle_unseen(node)
            self.until_return(frame, lambda _: self._footprint.settle(node, True))

    def _cover(self, frame: FrameType) -> None:
        module, name = frame.f_locals["self"], frame.f_locals["name"]
        if self.walk.knows(module):
            with self.paused():
                self.walk.shields.cover(module, name)

    def _reach_imports(self) -> None:
        for name in [name for name in self._imports if name in sys.modules]:
            self._imports.remove(name)
            self._footprint.add_root(name, sys.modules[name], Usage.ANY)

    # What the watcher calls.

    def meet(self, code: CodeType) -> tuple[Level, Callable[[FrameType], None] | None]:
        level = code_levels.level_of_code(code)
        self._events.watch(code, level)
        on_start = self.on_start.get(id(code))
        if level is Level.WATCHED:
            self._code_bytes[id(code)] = code.co_code
            self._nested.update(id(it) for it in code.co_consts if type(it) is CodeType)
            on_start = on_start or self.on_start.get(code_levels.standard_module_of(code))
            if not HAS_MONITORING and code.co_name in ("__setattr__", "__delattr__"):
                on_start = functools.partial(self._begin_assignment, on_start)
        return level, on_start

    def enter(self, frame: FrameType, is_first: bool) -> None:
        """Watched code starts for the first time, or with other globals than before."""
        code, footprint = frame.f_code, self._footprint
        self.walk.locate(frame)
        if not is_first:
            for name in code.co_names:
                footprint.use_global(frame.f_globals, name, Usage.ANY)
            return
        footprint.use_name(id(code), Usage.ANY)
        is_known = id(code) in self._nested or id(code) in self.walk.functions
        is_known = is_known or bool(code_levels.standard_module_of(code))
        if not is_known and code.co_freevars not in ((), ("__class__",)):
            # Code that is not watched has called it, as PyTorch calls what is registered with it.
            for function in gc.get_referrers(code):
                if type(function) is FunctionType:
                    footprint.add_root(code.co_name, function, Usage.ANY)

    def first_run(self, frame: FrameType, offset: int) -> Finder | None:
        """Returns what finds the objects that the instruction writes, if it writes any."""
        following = bytecode.instructions(self._code_bytes[id(frame.f_code)], offset)
        it = next(following)
        if read := _READERS.get(it.operation):
            self.walk.locate(frame)
            return read(self, frame, it, following)
        depth = 2 if bytecode.writes_in_place(it) else _TARGETS.get(it.operation)
        return self._finder(frame, it, depth) if depth else None

    def _finder(self, frame: FrameType, it: Instruction, depth: int) -> Finder:
        way = bytecode.way_to_operand(frame.f_code, it.offset, depth)

        def find(frame: FrameType) -> list[Any] | None:
            self.walk.locate(frame)
            found = bytecode.candidates(frame, way)
            if found is not None or not self.walk.is_alone():
                return found
            # Without another writer, whatever differs at the end is the call's doing.
            self._footprint.note_store_anywhere()
            return []

        return find

    def _load_attribute(self, frame: FrameType, it: Instruction, following: Following) -> Any:
        code = frame.f_code
        name = it.name_in(code)
        if name != "__dict__" or code in _ACCESSORS:
            self._footprint.use_name(name, bytecode.use_of_result(code, following))
            way = bytecode.way_just_before(code, self._code_bytes[id(code)], it.offset)
            for owner in bytecode.candidates(frame, way) or ():
                self._footprint.note_reader(name, owner)
            return None
        way = bytecode.way_to_operand(code, it.offset, 1)
        self._use_strings(code, Usage.ANY)

        def open_operand(frame: FrameType) -> list[Any]:
            self.walk.locate(frame)
            found = bytecode.candidates(frame, way) if it.operation == "LOAD_ATTR" else None
            if found is None:
                self._footprint.open_every_instance()
            for owner in found or ():
                self._footprint.open_attributes(owner)
            return []

        return open_operand

    def _store_attribute(self, frame: FrameType, it: Instruction, _following: Following) -> Finder:
        name = it.name_in(frame.f_code)
        self._footprint.use_name(name, Usage.WRITE if it.operation == "STORE_ATTR" else Usage.ANY)
        find = self._finder(frame, it, 1)

        def find_open(frame: FrameType) -> list[Any] | None:
            found = find(frame)
            for owner in found or ():
                self.require_open(owner, name)
            return found

        return find_open

    def require_open(self, owner: Any, name: str) -> None:
        """A write that no record would show cannot be replayed."""
        is_hidden = name in ("__class__", "__dict__", "__code__", "__defaults__")
        if (is_hidden or self._footprint.is_closed(owner)) and self.walk.knows(owner):
            self.walk.on_opaque(f"{self.walk.path_of(owner)}.{name}", "which is assigned")

    def _load_global(self, frame: FrameType, it: Instruction, following: Following) -> None:
        """Of a Python module that only qualifies a name, nothing else is followed."""
        code, names = frame.f_code, frame.f_globals
        name = it.name_in(code)
        if name not in names:
            self._footprint.use_global(names, name, Usage.ANY)
            names = vars(builtins)
        while True:
            value, after = names.get(name), next(following)
            inner = after.name_in(code) if after.operation in bytecode.ATTRIBUTE_LOADS else None
            if type(value) is not ModuleType or inner not in vars(value):
                break
            self._footprint.use_global(names, name, Usage.QUALIFIER)
            names, name = vars(value), str(inner)
        use = bytecode.use_of_result(code, itertools.chain([after], following))
        self._footprint.use_global(names, name, use)
        if value is sys.modules:
            self._use_strings(code, Usage.ANY)
            self._footprint.use_name(frame.f_globals.get("__name__", ""), Usage.ANY)

    def _store_global(self, frame: FrameType, it: Instruction, _following: Following) -> Finder:
        use = Usage.WRITE if it.operation.startswith("STORE") else Usage.ANY
        self._footprint.use_global(frame.f_globals, it.name_in(frame.f_code), use)

        def find(frame: FrameType) -> list[Any]:
            self.walk.locate(frame)
            return [frame.f_globals]

        return find

    def _load_cell(self, frame: FrameType, it: Instruction, following: Following) -> None:
        variable = it.variable_in(frame.f_code)
        if variable in frame.f_code.co_freevars:
            use = bytecode.use_of_result(frame.f_code, following)
            self._footprint.use_name(layouts.cell_name(variable), use)

    def _store_cell(self, frame: FrameType, it: Instruction, _: Following) -> Finder | None:
        variable = it.variable_in(frame.f_code)
        if variable not in frame.f_code.co_freevars:
            return None
        use = Usage.WRITE if it.operation == "STORE_DEREF" else Usage.ANY
        self._footprint.use_name(layouts.cell_name(variable), use)

        def find(frame: FrameType) -> list[Any]:
            self.walk.locate(frame)
            return self._footprint.found_under(layouts.cell_name(variable))

        return find

    def _import(self, frame: FrameType, it: Instruction, _following: Following) -> None:
        code = frame.f_code
        name, package = it.name_in(code), frame.f_globals.get("__package__") or ""
        # The level of a relative import is an operand, so each one that it could be counts.
        for level in range(package.count(".") + 2 if package else 1):
            full = importlib.util.resolve_name("." * level + name, package) if level or name else ""
            self._imports += [full, full.partition(".")[0]] if level == 0 else [full]
        self._reach_imports()

    def _compare_addresses(self, frame: FrameType, it: Instruction, _: Following) -> Finder | None:
        if bytecode.follows_a_singleton(frame.f_code, it.offset):
            return None

        def look(frame: FrameType) -> list[Any]:
            if self.has_stand_ins():
                ways = (bytecode.way_to_operand(frame.f_code, it.offset, at) for at in (1, 2))
                self.on_identity(*(bytecode.candidates(frame, way) for way in ways))
            return []

        return look

    def _match_class(self, frame: FrameType, *_instruction: object) -> None:
        self._use_strings(frame.f_code, Usage.ANY)
        self._footprint.use_name("__match_args__", Usage.ANY)
        for name in bytecode.strings_in(tuple(self._footprint.found_under("__match_args__"))):
            self._footprint.use_name(name, Usage.ANY)

    def _use_strings(self, code: CodeType, use: Usage) -> None:
        for name in bytecode.strings_in(code.co_consts):
            self._footprint.use_name(name, use)


_READERS: dict[str, Callable[..., Finder | None]] = {
    **dict.fromkeys(
        (*bytecode.ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "IMPORT_FROM"), Watch._load_attribute
    ),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), Watch._store_attribute),
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME"), Watch._load_global),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), Watch._store_global),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), Watch._load_cell),
    **dict.fromkeys(("STORE_DEREF", "DELETE_DEREF"), Watch._store_cell),
    "IS_OP": Watch._compare_addresses,
    "IMPORT_NAME": Watch._import,
    "MATCH_CLASS": Watch._match_class,
}

"""The Python side of one trace's `Footprint`: it describes classes, and puts back what changed."""

import collections
import functools
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, NoReturn

from torch import nn

from refold import _core
from refold._state import code_levels, layouts, writes
from refold._state.layouts import MISSING, Contents, Field, Layout, Match, Usage
from refold._state.shields import Shield, Shields

# A decoder of 80 layers has some 40,000.
MOST_PLACES = 2_000_000

_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_PROTOCOLS = (
    "call new init getattr getattribute setattr delattr get set delete getitem setitem delitem "
    "missing len iter next reversed contains bool hash eq ne lt le gt ge neg pos abs invert int "
    "float index round str repr format enter exit instancecheck subclasscheck class_getitem"
)
# The interpreter looks these up itself, `nn.Module` its tables, and `enum` a member's value.
_ALWAYS_USED = (
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *(f"__{name}__" for name in _PROTOCOLS.split()),
    *("_parameters", "_buffers", "_modules", "_value_"),
)


def _work_of_other_threads() -> dict[int, int]:
    others = sys._current_frames().keys() - {threading.get_ident()}
    try:
        return {it: time.clock_gettime_ns(time.pthread_getcpuclockid(it)) for it in others}
    except OSError:
        # It has ended since it was listed.
        return {0: time.monotonic_ns()}


class Walk:
    missing = MISSING
    shield_class = Shield
    # Following all of it would reach everything, so it goes by name, as attributes do.
    registry = sys.modules

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self.refuse = refuse
        # Takes a number's path, value and node, and gives a stand-in or None.
        self.stand_in: Callable[[str, Any, int], Any] = lambda *_: None
        self.on_opaque: Callable[[str, str], None] = lambda place, what: refuse(f"{place}, {what}")
        self.is_stand_in: Callable[[Any], bool] = lambda _: False
        self.footprint = _core.Footprint(self, MOST_PLACES)
        self.shields = Shields()
        self._others = _work_of_other_threads()
        self.sources = [""]
        # The code of each function that has been reached, by its id.
        self.functions: dict[int, CodeType] = {}
        self._source_numbers: dict[str, int] = {"": 0}
        self._restorers: list[Callable[[], None]] = []
        for name in _ALWAYS_USED:
            self.footprint.use_name(name, Usage.ANY)

    def close(self) -> None:
        self.footprint.close()
        vars(self).clear()

    def knows(self, value: Any) -> bool:
        return self.footprint.find(value) >= 0

    def views_old_memory(self, array: Any) -> bool:
        return array.base is not None and self.knows(array.base)

    def path_of(self, value: Any) -> str | None:
        node = self.footprint.find(value)
        return self.footprint.path(node) if node >= 0 else None

    def path_in(self, change: writes.Change, key: Any) -> str:
        if key is None:
            return self.footprint.path(change.node)
        return self.footprint.path_in(change.node, key, isinstance(change.layout, Field))

    def locate(self, frame: FrameType | None) -> None:
        self.footprint.set_source(self.source_at(frame))

    def source_at(self, frame: FrameType | None) -> int:
        line = code_levels.line_of(frame)
        if line not in self._source_numbers:
            self._source_numbers[line] = len(self.sources)
            self.sources.append(line)
        return self._source_numbers[line]

    def is_alone(self) -> bool:
        """Whether no other thread has run at all since the walk began."""
        return _work_of_other_threads() == self._others

    def own_writes(self) -> list[writes.Write]:
        self.footprint.settle_all_unseen()
        found: list[writes.Write] = []
        for node, container, owner, layout, before, *rest in self.footprint.changes():
            before = [writes.Before(*row) for row in before]
            found += writes.writes_in(writes.Change(node, container, owner, layout, before, *rest))
        return found

    def undo(self, made: list[writes.Write]) -> None:
        for write in reversed(made):
            write.undo()
        while self._restorers:
            self._restorers.pop()()
        self.shields.remove()

    # What the footprint calls.

    layout_of_class = staticmethod(layouts.of_class)

    def layout_of_object(self, value: Any) -> Layout:
        if type(value) is FunctionType:
            self.functions[id(value.__code__)] = value.__code__
        return layouts.of_object(value)

    def meet_opaque(self, path: str, what: str, reader: int) -> None:
        read = f" that {self.sources[reader]} reads" if reader else ""
        self.on_opaque(path or "the callable", f"which is {what}{read}")

    def is_own_write(self, container: Any, value: Any, depth: int = 0) -> bool:
        """For a change that no store was seen to make."""
        if depth == 0 and self.is_alone():
            return True
        if self.is_stand_in(value) or isinstance(container, collections.defaultdict):
            return True
        if depth == 4 or self.knows(value):
            return False
        layout = layouts.of_class(type(value))
        parts = [*layout.iterate(value)] if layout.iterate else []
        if layout.match is Match.STRUCTURE and layouts.ATTRIBUTES in layout.fields:
            parts += vars(value).values()
        return any(self.is_own_write(None, part, depth + 1) for part in parts)

    @staticmethod
    def tuple_like(model: tuple, items: list[Any]) -> tuple:
        return new_tuple(type(model), *items)

    def show_stand_in(
        self, container: Any, owner: Any, layout: Layout | Field, key: Any, value: Any, shown: Any
    ) -> None:
        put, target = writes.place_in(container, owner, layout)
        if isinstance(owner, nn.Module):
            self.shields.cover(owner, key)
        put(target, key, shown)
        self._restorers.append(functools.partial(_restore, container, owner, layout, value, shown))


def new_tuple(kind: type, *items: Any) -> tuple:
    base = layouts.native_base(kind)
    return base.__new__(kind, items)


def _restore(container: Any, owner: Any, layout: Layout | Field, value: Any, shown: Any) -> None:
    """Wherever in the container the stand-in still is."""
    put, target = writes.place_in(container, owner, layout)
    entries: list[tuple[Any, Any]] = []
    if isinstance(layout, Field):
        found = _core.read_field(layout.read, container)
        entries = [(None, found)]
    elif layout.iterate is not None:
        items = layout.iterate(container)
        entries = list(enumerate(items) if layout.contents is Contents.SEQUENCE else items)
    for key, item in entries:
        if item is shown:
            put(target, key, value)

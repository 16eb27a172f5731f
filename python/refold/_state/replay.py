"""Writes the tapes of one trace: what a call works out before its graph runs, and does after."""

import collections
import contextlib
import contextvars
import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from refold import _core
from refold._state import effects, layouts, natives, writes
from refold._state.layouts import MISSING, Contents, Match, attributes_of
from refold._state.walk import Walk, new_tuple

CONSTANTS, GIVEN, OUTPUTS = range(3)


class Script:
    """A `Tape` with its constants, which are the first of its banks."""

    def __init__(self) -> None:
        self.tape, self.constants = _core.Tape(), list[Any]()
        self._steps: dict[int, int] = {}

    def constant(self, value: Any) -> int:
        if id(value) not in self._steps:
            self._steps[id(value)] = self.tape.read(CONSTANTS, len(self.constants))
            self.constants.append(value)
        return self._steps[id(value)]

    def call(self, function: Callable[..., Any], *steps: int) -> int:
        return self.tape.call([self.constant(function), *steps])

    def expect(self, step: int, value: Any) -> int:
        return self.tape.expect(step, self.constant(value))


class Prologue(Script):
    """It is given the objects of the footprint that `wanted` lists."""

    def __init__(self) -> None:
        super().__init__()
        self.wanted: dict[int, int] = {}

    def node(self, node: int) -> int:
        if node not in self.wanted:
            self.wanted[node] = self.tape.read(GIVEN, len(self.wanted))
        return self.wanted[node]


def _list(*items: Any) -> list[Any]:
    return list(items)


def _put_attributes(target: Any, names: tuple[str, ...], *values: Any) -> None:
    attributes_of(target).update(zip(names, values, strict=True))


def _new_function(model: tuple, defaults: Any, keywords: Any, *cells: Any) -> Any:
    code, names, name, qualified_name = model
    made = types.FunctionType(code, names, name, defaults, cells)
    made.__kwdefaults__, made.__qualname__ = keywords, qualified_name
    return made


def _new_partial(function: Any, args: tuple, keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


class Epilogue(Script):
    """It is given the prologue's values and the graph's outputs. New objects are built anew."""

    def __init__(
        self,
        walk: Walk,
        prologue: Prologue,
        step_for: Callable[["Epilogue", Any], int | None],
        refuse: Callable[[str], NoReturn],
    ) -> None:
        """`step_for` gives the step of a traced tensor or a stand-in, and else None."""
        super().__init__()
        self._walk, self._prologue, self._step_for, self._refuse = walk, prologue, step_for, refuse
        self._made: dict[int, tuple[int, Any]] = {}
        self._unfilled: collections.deque[tuple[int, Any]] = collections.deque()
        self._layouts: Callable[[Any], layouts.Layout] = functools.cache(layouts.of_class)
        self._place = ""

    def given(self, step: int) -> int:
        return self.tape.read(GIVEN, step)

    def values(self, values: Iterable[Any], place: str) -> list[int]:
        """`place` says where they are going, in case one cannot be built."""
        self._place = place
        steps = [self._value(value) for value in values]
        # Apart from making them, so that neither a cycle nor a long chain is a problem.
        while self._unfilled:
            self._fill(*self._unfilled.popleft())
        return steps

    def _value(self, value: Any) -> int:
        if id(value) not in self._made:
            self._made[id(value)] = self._make(value), value
        return self._made[id(value)][0]

    def _make(self, value: Any) -> int:
        if (step := self._step_for(self, value)) is not None:
            if issubclass(type(value), torch.Tensor) and not self._walk.knows(value):
                self._unfilled.append((step, value))
            return step
        layout = self._layouts(type(value))
        if layout.match is Match.VALUE or value is MISSING:
            if type(value) is str and effects.MARK.search(value):
                self._refuse("the text of a value that is not the same in each call")
            return self.constant(value)
        if (node := self._walk.footprint.find(value)) >= 0:
            return self.given(self._prologue.node(node))
        if layout.match is Match.TUPLE:
            items = map(self._value, tuple.__iter__(value))
            step = self.call(new_tuple, self.constant(type(value)), *items)
        elif (step := self._make_native(value)) is None:
            step = self._make_empty(value, layout)
        self._unfilled.append((step, value))
        return step

    def _make_native(self, value: Any) -> int | None:
        """Those that are whole once they are made."""
        kind, of = type(value), self._value
        if kind is types.FunctionType:
            model = value.__code__, value.__globals__, value.__name__, value.__qualname__
            parts = value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())
            return self.call(_new_function, self.constant(model), *map(of, parts))
        if kind is types.MethodType:
            return self.call(kind, of(value.__func__), of(value.__self__))
        if natives.is_bound(value):
            return self.call(getattr, of(value.__self__), of(value.__name__))
        if kind is functools.partial:
            return self.call(_new_partial, *map(of, (value.func, value.args, value.keywords)))
        if kind is slice:
            return self.call(slice, *map(of, (value.start, value.stop, value.step)))
        if kind is frozenset:
            return self.call(frozenset, of(tuple(value)))
        if kind is weakref.ref and value() is not None:
            return self.call(kind, of(value()), of(value.__callback__))
        if kind is bytearray or (kind.__module__, kind.__name__) == ("numpy", "ndarray"):
            if kind is bytearray or not self._walk.views_old_memory(value):
                return self.call(kind.copy, self.constant(value.copy()))
            self._refuse(f"a view of an array in {self._place}")
        return None

    def _make_empty(self, value: Any, layout: layouts.Layout) -> int:
        kind = type(value)
        base = layouts.native_base(kind)
        if base is collections.deque:
            empty = self.call(base.__new__, self.constant(kind))
            self.call(base.__init__, empty, self._value(()), self._value(value.maxlen))
            return empty
        if base in layouts.AS_PLAIN and layout.match is Match.STRUCTURE:
            plain = self.constant(layouts.AS_PLAIN[base](value))
            return self.call(base.__new__, self.constant(kind), plain)
        if kind is types.CellType:
            return self.call(kind)
        is_plain = base in (object, types.SimpleNamespace) or layout.contents is not Contents.NONE
        if (
            is_plain
            and (layout.match is Match.STRUCTURE or kind is object)
            and base is not frozenset
        ):
            return self.call(base.__new__, self.constant(kind))
        is_shared = isinstance(value, type | types.BuiltinFunctionType) or not layout.is_per_object
        is_used_up = isinstance(value, BaseException | contextvars.Token)
        if layout.match is not Match.IDENTITY or not is_shared or layout.obstacle or is_used_up:
            self._refuse(f"a new {kind.__name__} in {self._place}")
        return self.constant(value)

    def _fill(self, step: int, value: Any) -> None:
        kind = type(value)
        layout = self._layouts(kind)
        if layout.match is Match.IDENTITY and kind is not types.FunctionType:
            return
        none = self.constant(None)
        if layout.iterate and layout.match is not Match.TUPLE and layout.base is not frozenset:
            if items := list(layout.iterate(value)):
                all_items = self.call(_list, *map(self._value, items))
                self.call(writes.extend(layout.base), step, none, all_items)
            if layout.base is collections.defaultdict:
                factory = vars(layout.base)["default_factory"]
                self.call(factory.__set__, step, self._value(value.default_factory))
        for field in layout.fields:
            if field.write is not None and field.read is not None:
                with contextlib.suppress(AttributeError, ValueError):
                    content = field.read(value)
                    self.call(field.write, step, none, self._value(content))
        if attributes := attributes_of(value):
            names = self.constant(tuple(attributes))
            self.call(_put_attributes, step, names, *map(self._value, attributes.values()))

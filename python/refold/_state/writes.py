"""The call's own changes to its footprint, each with the way to make it and to undo it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from refold._state.layouts import MISSING, Contents, Field, Layout, Put


class Before(NamedTuple):
    key: Any
    value: Any
    # The value, or what has stood in for it.
    shown: Any
    is_read: bool


class Change(NamedTuple):
    """A row of `Footprint.changes`."""

    node: int
    container: Any
    # The object that has the container as its `__dict__`, or as a table of a module's.
    owner: Any
    layout: Layout | Field
    before: list[Before]
    after: list[tuple[Any, Any]]
    # The keys that the call has written, or the items that it has appended.
    own: list[Any]
    is_rewritten: bool
    has_other_writer: bool
    is_whole: bool
    writer: int


@dataclass
class Write:
    """`put(target, key, new)` makes it."""

    change: Change
    put: Put
    target: Any
    key: Any
    new: Any
    undo: Callable[[], None]
    # Each place that it changes: the key, what was there, and what is there now.
    places: list[tuple[Any, Before, Any]]


_NOTHING = Before(MISSING, MISSING, MISSING, False)


def put_on_class(kind: type, name: str, value: Any) -> None:
    type.__delattr__(kind, name) if value is MISSING else type.__setattr__(kind, name, value)


@functools.cache
def put_item(base: Any) -> Put:
    """Past any override of a subclass, whose own effects are writes too."""

    def put(container: Any, key: Any, value: Any) -> None:
        if base is set:
            (set.discard if value is MISSING else set.add)(container, key)
        elif value is MISSING:
            with contextlib.suppress(KeyError):
                base.__delitem__(container, key)
        else:
            base.__setitem__(container, key, value)

    return put


@functools.cache
def extend(base: Any) -> Put:
    def put(container: Any, _key: object, items: list[Any]) -> None:
        if not issubclass(base, dict):
            (set.update if base is set else base.extend)(container, items)
            return
        for key, value in items:
            base.__setitem__(container, key, value)

    return put


@functools.cache
def _refill(base: Any) -> Put:
    def put(container: Any, key: object, items: list[Any]) -> None:
        base.clear(container)
        extend(base)(container, key, items)

    return put


def _remove(base: Any, container: Any, items: list[Any]) -> None:
    """Others may have appended before, between and after them, and may do so meanwhile."""
    for item in reversed(items):
        now = list(base.__iter__(container))
        at = next((at for at in reversed(range(len(now))) if now[at] is item), None)
        if at is not None:
            base.__delitem__(container, at)


def place_in(container: Any, owner: Any, layout: Layout | Field) -> tuple[Put, Any]:
    """What writes a place, and the object that it takes."""
    if isinstance(layout, Field):
        assert layout.write is not None
        return layout.write, container
    return (put_on_class, owner) if isinstance(owner, type) else (put_item(layout.base), container)


def _in_sequence(change: Change, base: Any) -> Iterator[Write]:
    container, now = change.container, [value for _, value in change.after]
    if not change.is_rewritten:
        undo = functools.partial(_remove, base, container, change.own)
        places = [(None, _NOTHING, it) for it in change.own]
        yield Write(change, extend(base), container, None, change.own, undo, places)
        return
    before = change.before + [_NOTHING] * (len(now) - len(change.before))
    padded = now + [MISSING] * (len(before) - len(now))
    pairs = enumerate(zip(before, padded, strict=True))
    if changed := [(at, old, new) for at, (old, new) in pairs if old.shown is not new]:
        old_items = [it.value for it in change.before]

        def restore() -> None:
            # Whose change is whose cannot be told, so nothing is destroyed.
            if not change.has_other_writer:
                _refill(base)(container, None, old_items)

        yield Write(change, _refill(base), container, None, now, restore, changed)


def _in_mapping(change: Change, layout: Layout) -> Iterator[Write]:
    put, target = place_in(change.container, change.owner, layout)
    before = {id(it.key): it for it in change.before if it.value is not MISSING}
    after = {id(key): value for key, value in change.after}
    order = {key: at for at, key in enumerate(after)}
    places = [
        (key, old, new)
        for key in sorted(change.own, key=lambda key: order.get(id(key), -1))
        if (old := before.get(id(key), _NOTHING)).shown is not (new := after.get(id(key), MISSING))
    ]
    kept = [key for key in before if key in after]
    has_order = (
        change.is_whole and layout.contents is not Contents.SET and target is not change.owner
    )
    keeps_order = not has_order or change.has_other_writer or kept == list(before)
    if keeps_order and (
        not has_order or change.has_other_writer or kept == list(after)[: len(kept)]
    ):
        for place in places:
            key, old, new = place
            undo = functools.partial(put, target, key, old.value)
            yield Write(change, put, target, key, new, undo, [place])
        return
    old_items = [(it.key, it.value) for it in before.values()]
    undo = functools.partial(_refill(layout.base), target, None, old_items)
    yield Write(change, _refill(layout.base), target, None, change.after, undo, places)


def writes_in(change: Change) -> Iterator[Write]:
    layout = change.layout
    if isinstance(layout, Field):
        put, target = place_in(change.container, None, layout)
        old, new = change.before[0], change.after[0][1]
        if change.is_rewritten and new is not old.shown:
            undo = functools.partial(put, target, None, old.value)
            yield Write(change, put, target, None, new, undo, [(layout.label, old, new)])
    elif layout.contents is Contents.SEQUENCE:
        yield from _in_sequence(change, layout.base)
    else:
        yield from _in_mapping(change, layout)

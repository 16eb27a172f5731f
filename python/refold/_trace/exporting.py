"""A session whose program is to be saved. Whatever the call writes in Python is undone."""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from refold._state.natives import Kind
from refold._state.queries import Queries
from refold._state.writes import Write
from refold._torch import private
from refold._trace import stacks, tensors, varying
from refold._trace.inputs import CONSTANT_TYPES
from refold._trace.session import Session

TRACED_TYPES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
# Their work is no part of the program, and happens as the trace goes.
_RUN_FOR_REAL = ("logging", "threading", "queue")


def _is_at_work(thread: threading.Thread) -> bool:
    """For another thread, unless it is a daemon or a pool's worker that waits for a task."""
    frame = sys._current_frames().get(thread.ident or 0)
    is_waiting = frame is None or frame.f_globals.get("__name__") == "concurrent.futures.thread"
    return not (thread.daemon or is_waiting or thread is threading.current_thread())


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    """The global ones of `random` and NumPy."""
    accessors = [(random.getstate, random.setstate)]
    if numpy_random := sys.modules.get("numpy.random"):
        accessors.append((numpy_random.get_state, numpy_random.set_state))
    states = [get() for get, _ in accessors]
    try:
        yield
    finally:
        # Another thread may be the one that drew, and would get its numbers again.
        if not any(map(_is_at_work, threading.enumerate())):
            for (_, put), state in zip(accessors, states, strict=True):
                put(state)


def is_to_a_buffer(write: Write) -> bool:
    owner = write.change.owner
    return isinstance(owner, nn.Module) and write.target is private.buffers(owner)


def _is_buffer_update(write: Write) -> bool:
    """Whether a copy into the buffer does what the assignment did."""
    if not is_to_a_buffer(write) or write.key is None:
        return False
    old, new = write.places[0][1].value, write.new
    return (
        isinstance(old, torch.Tensor)
        and isinstance(new, torch.Tensor)
        and (new.dtype, new.device) == (old.dtype, old.device)
        and [s.node.maybe_as_int() if isinstance(s, torch.SymInt) else s for s in new.shape]
        == list(old.shape)
    )


def _as_key(value: Any) -> Any:
    if type(value) is tensors.TracedTensor or isinstance(value, TRACED_TYPES[1:]):
        raise LookupError
    return value


class ExportSession(Session):
    def __init__(self, module: nn.Module, follows_identity: bool) -> None:
        super().__init__(stacks.modules_in(module), follows_identity)
        self._module = module
        # Each kind of native call that may answer otherwise next time, with its first line.
        self.impure: dict[Kind, str] = {}
        self._queries = Queries(self.watch, lambda key: varying.replaced(key, _as_key))
        self.walk.on_opaque = self._meet_opaque
        self.watch.on_start.update(dict.fromkeys(_RUN_FOR_REAL, self.watch.run_library_outside))
        self.watch.on_start["concurrent"] = lambda _: self.cannot_follow("work on another thread")

    def on_impure(self, kind: Kind, name: str, first: object) -> None:
        is_foreign = (
            kind is Kind.UNKNOWN
            and not {name.partition(".")[0], "_" + name.partition(".")[0]} & sys.stdlib_module_names
        )
        if is_foreign and isinstance(first, torch.Tensor):
            self.cannot_follow(f"a call of the native function {name} on a tensor")
        if kind in (Kind.DRAW, Kind.CLOCK):
            self.impure.setdefault(kind, self.recorder.source())

    def _meet_opaque(self, place: str, what: str) -> None:
        if "an iterator" in what:
            self.refuse_state(place, self.recorder.source(), "is an iterator, and is read")

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        self.walk.footprint.add_argument("", self._module)
        try:
            with self._queries.following_memos(), super().intercepting():
                yield
        finally:
            self.walk.undo(self.watch.own_writes())

    def name_of(self, write: Write, key: Any) -> tuple[str, str]:
        """A place's path, and the line that has written it."""
        return self.walk.path_in(write.change, key), self.walk.sources[write.change.writer]

    def call_module_once(self, args: tuple, kwargs: dict) -> tuple[list[Any], Any, list[Write]]:
        """Within `call`: the leaves of the result, their structure, and all writes so far."""
        leaves, structure = private.pytree.tree_flatten(self._module(*args, **kwargs))
        for leaf in leaves:
            if not isinstance(leaf, TRACED_TYPES) and type(leaf) not in CONSTANT_TYPES:
                self.cannot_follow(f"a result of type {type(leaf).__name__}")
        writes = self.watch.own_writes()
        updates = list(filter(_is_buffer_update, writes))
        others = [write for write in writes if not any(write is it for it in updates)]
        return self._write_buffers(updates, leaves), structure, others

    def _refuse_if_shared(self, update: Write, updates: list[Write]) -> None:
        """The copy into the buffer would reach another name of the same tensor too."""
        old = update.places[0][1].value
        holders = [(it.key, it.new) for it in updates if it.places[0][1].value is old]
        for _, module in self.named_modules:
            table = private.buffers(module)
            assigned = [it.key for it in updates if it.target is table]
            holders += [
                (name, old) for name, it in table.items() if it is old and name not in assigned
            ]
        for name, value in holders:
            if value is not update.new:
                fault = f"is assigned, though it is one tensor with {name},"
                self.refuse_state(*self.name_of(update, update.key), fault)

    def _write_buffers(self, updates: list[Write], leaves: list[Any]) -> list[Any]:
        """Ends the program with a copy into each buffer that was assigned. Returns the outputs."""

        def storage(tensor: torch.Tensor) -> int:
            return self.recorder.facts(tensor)[1]

        buffers = [update.places[0][1].value for update in updates]
        overwritten = set(map(storage, buffers))
        for update in updates:
            self._refuse_if_shared(update, updates)

        def kept(value: Any) -> Any:
            is_lost = isinstance(value, torch.Tensor) and storage(value) in overwritten
            return value.clone() if is_lost else value

        leaves, values = [kept(leaf) for leaf in leaves], [kept(update.new) for update in updates]
        for update, buffer, value in zip(updates, buffers, values, strict=True):
            buffer.copy_(value)
            update.undo()
            self.walk.footprint.settle(update.change.node, True)
        return leaves

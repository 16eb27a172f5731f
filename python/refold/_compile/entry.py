"""What one trace leaves in the compile cache. It holds nothing that is guarded by structure."""

import os
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

import torch

from refold import _core
from refold._compile.call import SETTINGS, Call
from refold._compile.fingerprint import Fingerprint
from refold._state import messages
from refold._state.layouts import MISSING
from refold._state.messages import Miss
from refold._state.replay import Epilogue, Prologue
from refold._torch import private
from refold._trace import tensors
from refold._trace.found_inputs import Found

_FIELDS = ("dtype", "device", "size", "stride", "storage_offset()", "requires_grad", "conjugate")


def picker(steps: Iterable[int]) -> Callable[[list[Any]], tuple]:
    steps = tuple(steps)
    return itemgetter(*steps) if len(steps) > 1 else lambda row: tuple([row[at] for at in steps])


def _sharing(found: Iterable[torch.Tensor]) -> list[int]:
    """For each tensor, the first that has its memory."""
    first: dict[int, int] = {}
    return [first.setdefault(private.storage_id(it), at) for at, it in enumerate(found)]


class _TensorChecks:
    """All of a weight's metadata. Of another tensor, what the cache's own guards do not read."""

    def __init__(self, found: list[Found]) -> None:
        self._described = [(it.path, it.meta, it.is_weight) for it in found]
        self._all = picker(it.step for it in found)
        self._weights = picker(it.step for it in found if it.is_weight)
        self._offsets = [it.meta.offset for it in found if it.is_weight]
        sizes, strides = (
            [
                list(getattr(it.meta, row)) if it.is_weight else [None] * it.tensor.dim()
                for it in found
            ]
            for row in ("sizes", "strides")
        )
        real = [it.tensor for it in found]
        self._guards = private.TensorGuards(
            *real, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )
        # Without a write, no program can tell which inputs share their memory.
        self._sharing = _sharing(real) if any(it.is_written for it in found) else None
        self._aliases = [(at, first) for at, first in enumerate(self._sharing or ()) if at != first]

    def _shares_as_before(self, found: tuple) -> bool:
        storages = list(map(private.storage_id, found))
        return len(set(storages)) + len(self._aliases) == len(storages) and all(
            storages[at] == storages[first] for at, first in self._aliases
        )

    def hold(self, values: list[Any]) -> bool:
        found = self._all(values)
        return (
            self._guards.check(*found)
            and list(map(torch.Tensor.storage_offset, self._weights(values))) == self._offsets
            and (self._sharing is None or self._shares_as_before(found))
        )

    def explain(self, values: list[Any]) -> Miss:
        found = self._all(values)
        for (path, old, is_weight), tensor in zip(self._described, found, strict=True):
            if reason := tensors.why_not_plain(tensor):
                return Miss(path, "layout", "dense", reason)
            new = tensors.meta_of(tensor)
            if len(old.sizes) != len(new.sizes):
                return Miss(path, "rank", str(len(old.sizes)), str(len(new.sizes)))
            for at, field in enumerate(_FIELDS):
                if old[at] != new[at] and (is_weight or not 2 <= at <= 4):
                    was, now = (str(it[at]).removeprefix("torch.") for it in (old, new))
                    return Miss(path, field, was, now)
        paths = [path for path, _, _ in self._described]
        for path, before, after in zip(paths, self._sharing or (), _sharing(found), strict=False):
            if before != after:
                return Miss(path, "storage", f"that of {paths[before]}", f"that of {paths[after]}")
        return Miss("a tensor", "kind", "as compiled", "another, as for inference mode")


class Entry:
    # The compiled program, and what picks its inputs from the prologue's values.
    compiled: Callable[..., Any]
    fingerprint: Fingerprint
    operands: Callable[[list[Any]], tuple]

    def __init__(
        self,
        call: Call,
        guards: tuple[_core.Guards, list[Any], list[str]],
        scripts: tuple[Prologue, Epilogue, int],
        found: list[Found],
        draft_steps: list[int],
    ) -> None:
        """`guards` come with their constants and source lines, `scripts` with the result's step."""
        self._keywords, self._settings, self._flags = call.keywords, call.settings, call.flags
        self.guards, self._kept, self._sources = guards
        prologue, epilogue, self._result = scripts
        self._prologue, self._prologue_constants = prologue.tape, prologue.constants
        self._epilogue, self._epilogue_constants = epilogue.tape, epilogue.constants
        self._tensors, self._draft_inputs = _TensorChecks(found), picker(draft_steps)
        self._secrets = frozenset(os.environ.values())
        # The locks that the call takes. They are held from its guards to its writes.
        self.locks: list[Any] = []
        self.draws = False
        # It reads a number and writes it back, so calls take turns.
        self.is_exclusive = False
        # It has writes or output that would come before an error, and its graph writes no input.
        self.reruns_on_error = False
        # By the prologue's step that guards a number: its path, the line, its position and value.
        self.number_uses: dict[int, tuple[str, str, int, Any]] = {}

    def values_for(self, objects: list[Any]) -> list[Any] | None:
        try:
            return self._prologue.run(self._prologue_constants, objects)
        except (ArithmeticError, ValueError, IndexError, RuntimeError):
            return None

    def find(self, call: Call) -> tuple | None:
        """The tensors and integers whose sizes the cache is to check, if all else holds."""
        if call.only is not None and call.only is not self:
            return None
        is_alike = call.keywords == self._keywords and call.settings == self._settings
        if not is_alike or call.flags != self._flags:
            return None
        objects = self.guards.check(call.arguments)
        values = None if objects is None else self.values_for(objects)
        if values is None or not self._tensors.hold(values):
            return None
        call.entry, call.values = self, values
        return self._draft_inputs(values)

    def run(self, call: Call) -> Any:
        values = call.values
        try:
            outputs = self.compiled(*self.operands(values))
        except (IndexError, RuntimeError) as error:
            if self.reruns_on_error and not isinstance(error, torch.OutOfMemoryError):
                target, args, kwargs = call.split(call.arguments)
                target(*args, **kwargs)
            raise
        return self._epilogue.run(self._epilogue_constants, values, outputs)[self._result]

    def explain(self, call: Call) -> Miss:
        if call.keywords != self._keywords:
            old, new = (", ".join(it) or "none" for it in (self._keywords, call.keywords))
            return Miss("arguments", "keywords", old, new, 1)
        before = dict(zip(SETTINGS, self._settings, strict=True)) | self._flags
        now = dict(zip(SETTINGS, call.settings, strict=True)) | call.flags
        if name := next((it for it in before if before[it] != now[it]), ""):
            old, new = (str(it[name]).removeprefix("torch.") for it in (before, now))
            return Miss("settings", name, old, new, 1)
        if row := self.guards.explain(call.arguments, MISSING):
            return messages.miss_from(row, self._sources, self._secrets)
        objects = self.guards.check(call.arguments) or []
        if (values := self.values_for(objects)) is not None:
            return self._tensors.explain(values)
        return self._explain_numbers(objects)

    def _explain_numbers(self, objects: list[Any]) -> Miss:
        step = self._prologue.first_failure(self._prologue_constants, objects)
        path, source, position, old = self.number_uses.get(step, ("a number", "", -1, MISSING))
        new = objects[position] if position >= 0 else MISSING
        aspect = f"whose value is needed at {source}" if source else "value"
        return Miss(path, aspect, messages.shown(old), messages.shown(new))

"""Traces one call for `compile`, and makes sure that its entry is all that the call does."""

import collections
import contextvars
import functools
import gc
import traceback
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from refold import _core
from refold._compile.call import IN_CHECKPOINT, Call
from refold._compile.entry import Entry
from refold._compile.fingerprint import Fingerprint
from refold._state import diversions, late_reads
from refold._state.events import NoEvents
from refold._state.layouts import MISSING
from refold._state.replay import OUTPUTS, Epilogue
from refold._state.writes import Write
from refold._torch import collector
from refold._trace import expressions, tensors
from refold._trace.checkpoints import WRITES_IN_CHECKPOINT
from refold._trace.fills import THROUGH_A_VIEW
from refold._trace.scopes import Scope
from refold._trace.session import CannotFollow
from refold._trace.strict import Restart, RunsOnceEagerly, StrictSession
from refold._trace.varying import Varying

_BORROWED = "a tensor that has the memory of a NumPy array"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass
class Captured:
    entry: Entry
    program: _core.TracedProgram
    scopes: list[Scope]
    fingerprint: Fingerprint
    # By the name of each of the program's inputs, its step in the prologue.
    steps: dict[str, int]
    static: dict[str, bool]
    # The symbols, with their values in this call.
    hints: dict[str, int]


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    tensor.data = data


class _Capture:
    def __init__(self, call: Call, draft: _core.Draft, is_dynamic: bool, fixed: set[str]) -> None:
        self._call, self._draft = call, draft
        self.session = StrictSession(draft, is_dynamic, fixed)
        self._outputs: list[Any] = []
        # What leaves the call from then on is kept in its state.
        self._has_result = False

    def run(self, labels: list[str]) -> Captured:
        session, walk = self.session, self.session.walk
        writes: list[Write] | None = None
        try:
            shown = []
            for at, value in enumerate(self._call.arguments):
                session.is_in_arguments = at > 0
                shown.append(walk.footprint.add_argument(labels[at], value))
            session.is_in_arguments = False
            result = session.call(*self._call.split(shown))
            writes = session.watch.own_writes()
            self._check_python(writes)
            self._grow_dynamic(writes)
            epilogue = Epilogue(
                walk, session.numbers.prologue, self._step_for, session.cannot_follow
            )
            result_step = self._write_epilogue(epilogue, result, writes)
        finally:
            walk.undo(session.watch.own_writes() if writes is None else writes)
        session.errors.confirm()
        return self._finish(epilogue, result_step, writes)

    def _check_python(self, writes: list[Write]) -> None:
        session = self.session
        if path := session.walk.footprint.disturbed():
            if any(it.change.is_rewritten and it.change.has_other_writer for it in writes):
                session.cannot_follow(f"{path}, which another thread writes too")
            raise Restart(f"{path} is changed by another thread or a handler", "nothing")
        if session.effects.loose_marks:
            raise Restart("an f-string is used for more than output", "text")
        if session.reseeding:
            session.cannot_follow(f"code that seeds the random generator ({session.reseeding[0]})")
        session.constants.require_unchanged()
        session.gradients.require_unchanged({it.key for it in writes if type(it.key) is str})

    def _grow_dynamic(self, writes: list[Write]) -> None:
        """What the call itself changes will differ in the next, so it is not compiled as it is."""
        session, names, extents = self.session, list[str](), set[int]()
        touched = {id(it.tensor): it for it in session.found.tensors}
        for write in writes:
            for key, old, new in write.places:
                if type(old.value) in (int, float) and old.is_read and old.shown is old.value:
                    if type(new) is not type(old.value) and not issubclass(type(new), _SYMBOLIC):
                        continue
                    if issubclass(type(new), _SYMBOLIC) or new != old.value:
                        names.append(session.walk.path_in(write.change, key))
                found = touched.get(id(old.value))
                if found and type(new) is tensors.TracedTensor and new.dim() == found.tensor.dim():
                    sizes = (n.node.hint if isinstance(n, torch.SymInt) else n for n in new.shape)
                    for at, pair in enumerate(zip(found.meta.sizes, sizes, strict=True)):
                        if pair[0] != pair[1] and id(old.value) not in session.found.stand_ins:
                            names.append(f"{found.path}.size({at})")
                            extents.update(pair)
        # The caller grows others in step, such as a mask. Left fixed, they would fix these too.
        for found in session.found.tensors if extents else ():
            meta, path = found.meta, found.path
            if not found.is_weight:
                names += [f"{path}.size({at})" for at, it in enumerate(meta.sizes) if it in extents]
                names += [
                    f"{path}.stride({d})" for d, it in enumerate(meta.strides) if it in extents
                ]
                names += [f"{path}.storage_offset()"] * (meta.offset in extents)
        if learnt := [name for name in names if self._draft.make_dynamic(name)]:
            raise Restart(f"the call changes {learnt[0]}")

    def _step_for(self, epilogue: Epilogue, value: Any) -> int | None:
        session, kind = self.session, type(value)
        if id(value) in session.gradients.confined:
            session.cannot_follow(f"code that keeps {session.gradients.confined[id(value)][1]}")
        if isinstance(value, Varying):
            return epilogue.given(value._step)
        if id(value) in session.found.originals:
            return epilogue.values([session.found.originals[id(value)]], "")[0]
        if issubclass(kind, _SYMBOLIC):
            step = self._from_symbols(
                epilogue, session.recorder.scalar_to_python(value.node.number)
            )
            return self._output(epilogue, value) if step is None else step
        if kind is tensors.TracedTensor:
            if session.constants.is_borrowed(value):
                if self._has_result:
                    raise RunsOnceEagerly(f"{_BORROWED} is kept")
                session.cannot_follow(f"code that returns {_BORROWED}")
            return self._output(epilogue, value)
        if issubclass(kind, torch.Tensor) and not session.walk.knows(value):
            return epilogue.call(torch.clone, epilogue.constant(value))
        return None

    def _output(self, epilogue: Epilogue, value: Any) -> int:
        self._outputs.append(value)
        return epilogue.tape.read(OUTPUTS, len(self._outputs) - 1)

    def _from_symbols(self, epilogue: Epilogue, size: Any) -> int | None:
        """Python works out what follows from the inputs' sizes. None if it depends on data."""
        steps = self.session.found.steps
        if type(size) is not str:
            return epilogue.constant(size)
        if not all(name in steps for name in expressions.symbols_in(size)):
            return None

        def step_of(operand: Any) -> int:
            return operand[0] if type(operand) is list else epilogue.constant(operand)

        return step_of(
            expressions.evaluate(
                size,
                lambda name: [epilogue.given(steps[name])],
                lambda function, *operands: [epilogue.call(function, *map(step_of, operands))],
            )
        )

    def _write_epilogue(self, epilogue: Epilogue, result: Any, writes: list[Write]) -> int:
        session = self.session
        for effect in session.effects.noted:
            epilogue.call(effect.function, *epilogue.values(effect.arguments, "its output"))
        (result_step,) = epilogue.values([result], "its result")
        self._has_result = True
        for write in writes:
            place = session.walk.path_in(write.change, write.places[0][0] if write.places else None)
            written = f"{place}, which {session.walk.sources[write.change.writer] or 'it'} writes"
            epilogue.call(
                write.put, *epilogue.values((write.target, write.key, write.new), written)
            )
        for tensor, data in session.given_data.values():
            epilogue.call(_set_data, *epilogue.values([tensor], ""), self._output(epilogue, data))
        late_reads.add_check(epilogue, session.walk, session.gradients.places, len(self._outputs))
        return result_step

    def _finish(self, epilogue: Epilogue, result_step: int, writes: list[Write]) -> Captured:
        session, found, walk = self.session, self.session.found, self.session.walk
        recorder, prologue = session.recorder, session.numbers.prologue
        for it in found.tensors:
            it.is_written = bool(
                recorder.facts(found.first_stand_ins.get(id(it.tensor), it.tensor))[2]
            )
        if any(recorder.facts(tensor)[2] for tensor in found.constants):
            session.cannot_follow("a write to memory that no operator made")
        by_storage = self._check_autograd()
        program = session.run(lambda: recorder.finish(self._outputs + session.draws.kept))
        self._check_writes(program, by_storage)
        for literal in session.inputs.all:
            found.steps[literal.name] = prologue.constant(literal.example)
        kept: list[Any] = []
        guards = walk.footprint.seal(list(prologue.wanted), kept), kept, walk.sources
        scripts = prologue, epilogue, result_step
        entry = Entry(self._call, guards, scripts, found.tensors, found.draft_steps)
        entry.locks, entry.number_uses = session.calls.locks, session.numbers.uses
        entry.draws = program.draws()
        is_pure = not any(it.is_written for it in found.tensors)
        if self._call.flags[IN_CHECKPOINT] and (writes or session.effects.noted or not is_pure):
            session.cannot_follow(WRITES_IN_CHECKPOINT)
        entry.reruns_on_error = is_pure and bool(writes or session.effects.noted)
        entry.is_exclusive = bool(entry.locks) or any(
            isinstance(old.shown, Varying) and new is not MISSING
            for write in writes
            for _, old, new in write.places
        )
        scopes = list(session.scopes.numbers)
        mark = Fingerprint(program, scopes, found.static, (self._call.settings, self._call.flags))
        return Captured(entry, program, scopes, mark, found.steps, found.static, found.hints)

    def _check_autograd(self) -> dict[int, list[int]]:
        """Returns the metadata of the tensors in each storage that has been written."""
        recorder, written = self.session.recorder, collections.defaultdict(list)
        needs_grad = functools.cache(lambda meta: recorder.store.meta_to_python(meta)[5])
        may_train = any(scope.grad_enabled for scope in self.session.scopes.numbers)
        for tensor in recorder.tensors() if may_train or recorder.input_write_count() else ():
            if id(tensor) in self.session.found.stand_ins:
                continue
            try:
                meta, storage, writes = recorder.facts(tensor)
            except _core.UsageError:
                # It was made in a branch, and has ended with it.
                continue
            if writes:
                written[storage].append(meta)
            if type(tensor) is tensors.TracedTensor and tensor.requires_grad:
                if tensor.grad_fn is not None:
                    self.session.cannot_follow("a gradient that native code has attached")
                if not needs_grad(meta):
                    self.session.cannot_follow("a new tensor that is made with requires_grad")
        return written

    def _check_writes(self, program: _core.TracedProgram, written: dict[int, list[int]]) -> None:
        fills = self.session.fills
        if fills is not None and not fills.leave_nothing_behind(program):
            self.session.cannot_follow(THROUGH_A_VIEW)
        if not written:
            return
        inputs, nodes, _ = program.graph(program.root)
        needs_grad = functools.cache(lambda meta: program.store.meta_to_python(meta)[5])
        shared = collections.Counter(value.storage for value in inputs if value.meta >= 0)
        if any(shared[storage] > 1 for storage in written):
            self.session.cannot_follow("a write to an input that shares its memory with another")
        values = [*inputs, *(result for node in nodes for result in node[3])]
        first = {value.storage: value.meta for value in reversed(values) if value.meta >= 0}
        gaining = {
            args[0].storage
            for _, args, _, results, *_ in nodes
            if args and results and type(args[0]) is _core.TracedValue and args[0].meta >= 0
            if results[0].storage == args[0].storage and results[0].meta >= 0
            if needs_grad(results[0].meta) and not needs_grad(args[0].meta)
        }
        for storage, metas in written.items():
            # The other views of the memory would be compiled without their gradient. And a
            # compiler takes a detached view for the tensor itself.
            differ = len(set(map(needs_grad, metas))) > 1
            if storage in gaining if needs_grad(first[storage]) else differ:
                if fills is None:
                    raise Restart(THROUGH_A_VIEW, "fills")
                self.session.cannot_follow(THROUGH_A_VIEW)


@collector.paused()
def capture(
    call: Call, labels: list[str], draft: _core.Draft, is_dynamic: bool, fixed: set[str]
) -> Captured:
    """Raises `CannotFollow`, `Restart`, or what the model has raised. It changes nothing."""
    with diversions.only_trace():
        running = _Capture(call, draft, is_dynamic, fixed)
        session = running.session
        try:
            captured = contextvars.copy_context().run(running.run, labels)
        except BaseException as error:
            is_our_doing = isinstance(error, Exception) and session.has_stand_ins()
            traceback.clear_frames(error.__traceback__)
            if is_our_doing and not isinstance(error, Restart | NoEvents | RunsOnceEagerly):
                raise Restart(f"{type(error).__name__}: {error}", "numbers") from None
            raise
        finally:
            traced = session.recorder.tensors()
            made = [weakref.ref(it) for it in traced if type(it) is tensors.TracedTensor]
            session.close()
            del running, session, traced
    for generation in (0, 2, None):
        if all(reference() is None for reference in made):
            return captured
        if generation is not None:
            gc.collect(generation)
    raise CannotFollow("refold cannot trace code that keeps a tensor of the call in Python state")

"""Traces one call for `compile`, and makes sure that the graph is all that the call does."""

import collections
import functools
import gc
import operator
import traceback
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from refold import _core
from refold._compile.arguments import Arguments, own_attributes
from refold._compile.model import ModelView
from refold._torch import collector, private
from refold._trace import declarations, tensors
from refold._trace.containers import is_same
from refold._trace.fakes import INT64_MAX
from refold._trace.outer_state import PythonGenerators
from refold._trace.results import Maker, Results
from refold._trace.run import is_buffer_update
from refold._trace.scopes import Scope
from refold._trace.session import CannotFollow
from refold._trace.strict import StrictSession


@dataclass
class Call:
    target: Callable[..., Any]
    view: ModelView
    weights: list[torch.Tensor]
    arguments: Arguments
    # As `CompileRequest` gives them. Without symbols, every size is the one of this call.
    sizes: list[Any]
    symbols: list[tuple[str, int, int]]


@dataclass
class Captured:
    """A call's operands are its weights, its arguments' values, its symbols, and `constants`."""

    program: _core.TracedProgram
    scopes: list[Scope]
    # By the name of each of the program's inputs, its position among the operands.
    operands: dict[str, int]
    constants: list[torch.Tensor]
    # Those of `constants` that the call has found, and not made from literals.
    found: list[torch.Tensor]
    writes_found: bool
    result: Maker
    # The position of a module in the view, the name of a buffer, and what it is assigned.
    buffers: list[tuple[int, str, Maker]]


class _Capture:
    def __init__(self, call: Call) -> None:
        self._call = call
        given = (*call.weights, *call.arguments.values)
        trains = any(type(it) is not int and it.requires_grad for it in given)
        self.session = StrictSession(call.target, call.view.modules, trains)
        self._operands: dict[str, int] = {}

    def _add_inputs(self) -> list[Any]:
        """Returns what stands for the arguments' values."""
        call, inputs = self._call, self.session.inputs
        count, values = len(call.weights), call.arguments.values
        for at, weight in enumerate(call.weights):
            name = call.view.weight_names[id(weight)]
            self._operands[inputs.add_real(InputKind.PARAMETER, name, weight).name] = at
        symbols = {}
        for at, (name, hint, least) in enumerate(call.symbols, count + len(values)):
            symbol = declarations.Symbol("AUTO", hint, least, INT64_MAX, name)
            inputs.declarations.add_symbol(name, symbol)
            symbols[name] = self.session.recorder.add_scalar_input(name, name)
            self._operands[name] = at
        stand_ins = {id(weight): weight for weight in call.weights}
        traced = []
        for at, (value, sizes) in enumerate(zip(values, call.sizes, strict=True)):
            if type(value) is int:
                traced.append(symbols.get(sizes, value))
                continue
            if id(value) not in stand_ins:
                meta, name = tensors.meta_of(value), f"arg{at}"
                if symbols:
                    meta = meta._replace(sizes=sizes[0], strides=sizes[1], offset=sizes[2])
                stand_ins[id(value)] = inputs.add_tensor(
                    name, None, meta, private.storage_id(value)
                )
                vars(stand_ins[id(value)]).update(own_attributes(value))
                self._operands[name] = count + at
            traced.append(stand_ins[id(value)])
        return traced

    def _run(self, results: Results, args: tuple, kwargs: dict) -> Maker:
        session, scope = self.session, self.session.scopes.current
        leaves, structure = private.pytree.tree_flatten((args, kwargs))
        given = [(it, dict(vars(it))) for it in leaves if type(it) is tensors.TracedTensor]
        with session.python.watching():
            result = self._call.target(*args, **kwargs)
        now, structure_now = private.pytree.tree_flatten((args, kwargs))
        if structure_now != structure or any(map(operator.is_not, now, leaves)):
            session.cannot_follow("a change to a container among the arguments")
        if not all(is_same(vars(tensor), attributes) for tensor, attributes in given):
            session.cannot_follow("a change to an attribute of an argument")
        if session.scopes.current != scope:
            session.cannot_follow("a change to grad mode or autocast that outlasts the call")
        return results.maker(result)

    def _assigned_buffers(self, results: Results) -> list[tuple[int, str, Maker]]:
        session, buffers = self.session, []
        positions = {id(module): at for at, (_, module) in enumerate(session.state.modules)}
        for change in session.state.assignments.values():
            if is_same(change.value, change.before):
                continue
            if not is_buffer_update(change):
                session.cannot_follow(f"a change to Python state: {change.name} is assigned")
            maker = results.maker(change.value)
            buffers.append((positions[id(change.module)], change.attribute, maker))
        return buffers

    def run(self) -> Captured:
        session, generators = self.session, PythonGenerators()
        held = (session.state.held, session.python.reached)
        results = Results(lambda it: any(it in old for old in held), session.cannot_follow)
        args, kwargs = self._call.arguments.holding(self._add_inputs())
        with session.state.guarded():
            try:
                result = session.run(lambda: self._run(results, args, kwargs))
                buffers = self._assigned_buffers(results)
            finally:
                changed = session.state.changed_in_place() + session.python.undo_changes()
                if generators.have_advanced():
                    generators.restore()
                    changed.append("a random generator of Python or NumPy")
        if changed:
            session.cannot_follow(f"a change to Python state: {changed[0]} is changed")
        if session.reseeding:
            session.cannot_follow(f"code that seeds the random generator ({session.reseeding[0]})")
        if session.has_symbols and session.python.matches_numbers:
            session.cannot_follow("a match on the class of a number that may be symbolic")
        session.constants.require_unchanged()
        by_storage = self._check_autograd()
        writes_found = any(session.recorder.facts(tensor)[2] for tensor in session.captured)
        program = session.run(lambda: session.recorder.finish(results.outputs))
        self._check_writes(program, by_storage)
        constants = [it for it in session.inputs.all if it.kind is InputKind.CONSTANT_TENSOR]
        first = len(self._call.weights) + len(self._call.sizes) + len(self._call.symbols)
        self._operands |= {it.name: at for at, it in enumerate(constants, first)}
        return Captured(
            program,
            list(session.scopes.numbers),
            self._operands,
            [it.example for it in constants],
            session.captured,
            writes_found,
            result,
            buffers,
        )

    def _check_autograd(self) -> dict[int, list[int]]:
        """Returns the metadata of the tensors in each storage that has been written."""
        recorder, written = self.session.recorder, collections.defaultdict(list)
        needs_grad = functools.cache(lambda meta: recorder.store.spell_meta(meta)[5])
        for tensor in recorder.tensors():
            meta, storage, writes = recorder.facts(tensor)
            if writes:
                written[storage].append(meta)
            if type(tensor) is tensors.TracedTensor and tensor.requires_grad:
                if tensor.grad_fn is not None:
                    self.session.refuse_custom_function()
                if not needs_grad(meta):
                    self.session.cannot_follow("a new tensor that is made with requires_grad")
        return written

    def _check_writes(self, program: _core.TracedProgram, written: dict[int, list[int]]) -> None:
        if not written:
            return
        inputs, nodes, _ = program.graph(program.root)
        needs_grad = functools.cache(lambda meta: program.store.spell_meta(meta)[5])
        shared = collections.Counter(value.storage for value in inputs if value.meta >= 0)
        if any(shared[storage] > 1 for storage in written):
            self.session.cannot_follow("a write to an input that shares its memory with another")
        values = [*inputs, *(result for node in nodes for result in node[3])]
        first = {value.storage: value.meta for value in reversed(values) if value.meta >= 0}
        for storage, metas in written.items():
            # The other views of the memory would be compiled without their gradient.
            if not needs_grad(first[storage]) and len(set(map(needs_grad, metas))) > 1:
                self.session.cannot_follow(
                    "a write that makes a tensor need a gradient, through one of its views"
                )


def _clear_memos(codes: dict[int, types.CodeType]) -> None:
    """Those of the functions that have run hold tensors without data."""
    memo: Any = type(functools.cache(id))
    for candidate in gc.get_objects():
        if type(candidate) is memo and id(getattr(candidate.__wrapped__, "__code__", 0)) in codes:
            candidate.cache_clear()


@collector.paused()
def capture(call: Call) -> Captured:
    """Raises `CannotFollow`, `UnknownModules`, or what the model has raised."""
    running = _Capture(call)
    recorder, codes = running.session.recorder, running.session.python.codes
    try:
        captured = running.run()
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        if codes:
            _clear_memos(codes)
        raise
    finally:
        made = [weakref.ref(it) for it in recorder.tensors() if type(it) is tensors.TracedTensor]
        running.session.close()
        del running
    for release in (lambda: gc.collect(0), lambda: _clear_memos(codes), gc.collect, None):
        if all(reference() is None for reference in made):
            return captured
        if release is not None:
            release()
    raise CannotFollow("refold cannot trace code that keeps a tensor of the call in Python state")

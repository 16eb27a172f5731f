"""Whether a module that changes its Python state does the same in its next call.

The module is traced twice in a row, on different inputs, and each value is numbered by how it is
computed. A cache that is filled once passes. A counter, or a tensor kept from the last call, fails.
"""

import _random
import contextlib
import math
import warnings
from typing import Any

import torch
from torch import nn

from refold import _core
from refold._state import diversions
from refold._state.layouts import Usage
from refold._state.natives import Kind
from refold._state.writes import Write
from refold._torch import private
from refold._trace import stacks
from refold._trace.exporting import ExportSession
from refold._trace.session import Session, state_error
from refold._trace.varying import Varying

_SOURCES = {Kind.DRAW: "the state of Python's or NumPy's random generator", Kind.CLOCK: "the clock"}
_EXTREMES = (0.0, math.nextafter(1, 0))


class _ValueNumbers:
    """Equal numbers mean equal values, given equal inputs and weights at the start of each call."""

    def __init__(self, program: _core.TracedProgram) -> None:
        self._program = program
        self._table: dict[Any, int] = {}
        self.values: dict[Any, int] = {}
        self.contents: dict[int, int] = {}
        # The storages and scalars that can be different in each call.
        self.varying: set[Any] = set()

    def number(self, key: Any) -> int:
        return self._table.setdefault(key, len(self._table))

    def of(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self.of, value))
        if not isinstance(value, _core.TracedValue):
            return repr(value)
        return self.values[value], self.contents.get(value.storage)

    def _body(self, graph: int) -> int:
        inputs, nodes, outputs = self._program.graph(graph)
        self.values.update({value: self.number(at) for at, value in enumerate(inputs)})
        return self.number((tuple(self.add(node, []) for node in nodes), self.of(outputs)))

    def add(self, node: tuple, written: list[int]) -> int:
        target, args, kwargs, results, _, scope, _ = node
        is_call = isinstance(target, str)
        keywords = [] if is_call else list(kwargs.items())
        rest = tuple(map(self._body, kwargs)) if is_call else self.of([list(k) for k in keywords])
        number = self.number((target, self.of(args), rest, scope))
        used = private.pytree.tree_leaves((args, [] if is_call else kwargs))
        is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        if is_random or any(map(self.is_varying, used)):
            self.varying.update(written, (r.storage or r for r in results))
        self.values.update({r: self.number((number, at)) for at, r in enumerate(results)})
        self.contents.update(dict.fromkeys(written, number))
        return number

    def is_varying(self, value: Any) -> bool:
        return isinstance(value, _core.TracedValue) and (value.storage or value) in self.varying


def _second_call_differs(
    program: _core.TracedProgram, session: Session, split: int, twins: dict[str, str], count: int
) -> bool:
    """`split` is the first node of the second call, and `count` the outputs of the first."""
    inputs, nodes, outputs = program.graph(program.root)
    writes: dict[int, list[int]] = {}
    for position, storage in program.written():
        writes.setdefault(position, []).append(storage)
    given = {added.name: added for added in session.inputs.all}
    numbering = _ValueNumbers(program)
    for value in inputs:
        added = given[value.name]
        key: Any = twins.get(value.name, value.name)
        if added.is_literal and not added.example.is_meta:
            key = str(added.example.dtype), repr(added.example.tolist())
        numbering.values[value] = numbering.number(key)
    first_inputs = {value.storage for value in inputs if value.name in twins.values()}
    kept = {v.storage for v in inputs if v.name not in twins and v.meta >= 0} - first_inputs
    numbering.varying = first_inputs | (kept & {s for found in writes.values() for s in found})

    def summary(start: int, end: int, results: list[Any], own_inputs: list[Any]) -> Any:
        for at in range(start, end):
            numbering.add(nodes[at], writes.get(at, []))
        state = {storage: numbering.contents.pop(storage, None) for storage in kept}
        return numbering.of(results), state, [numbering.contents.get(v.storage) for v in own_inputs]

    first = summary(0, split, outputs[:count], [v for v in inputs if v.name in twins.values()])
    made_first = {r.storage for node in nodes[:split] for r in node[3]} - kept - {0}
    stale = (numbering.varying & (made_first | first_inputs)) - kept
    used = private.pytree.tree_leaves(([node[1:3] for node in nodes[split:]], outputs[count:]))
    if any(isinstance(value, _core.TracedValue) and value.storage in stale for value in used):
        return True
    if any(s in made_first for at, found in writes.items() if at >= split for s in found):
        return True
    second = summary(split, len(nodes), outputs[count:], [v for v in inputs if v.name in twins])
    return first != second


def _is_constant(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


class _TwoCalls:
    """The module, called twice in one trace. `random.random` gives its least and its greatest."""

    def __init__(self, session: ExportSession, *inputs: Any) -> None:
        self._session, self._measured = session, set[int]()
        self.writes: list[list[Write]] = []
        session.calls.handlers[id(len)] = lambda _frame, _len, it: self._measured.add(id(it))
        session.inputs.add_weights(session.named_modules)
        first = session.inputs.add_arguments(*inputs)
        second, self.twins = session.inputs.again(*first)
        with diversions.hooked(_random.Random, "random", lambda _: _EXTREMES[len(self.writes)]):
            session.call(self._call_twice, (first, second), {})

    def _call_twice(self, first: tuple, second: tuple) -> None:
        session, self.results = self._session, []
        scope = session.scopes.current
        for arguments in (first, second):
            torch.set_grad_enabled(scope.grad_enabled)
            self.split = session.recorder.restart()
            *result, writes = session.call_module_once(*arguments)
            self.results.append(result)
            self.writes.append(writes)
        self.places = [
            {
                session.name_of(it, key): (it, key, old, new)
                for it in writes
                for key, old, new in it.places
            }
            for writes in self.writes
        ]

    def differ(self) -> bool:
        session, (first, second) = self._session, self.results
        traced = [[x for x in leaves if not _is_constant(x)] for leaves, _ in self.results]
        program = session.run(lambda: session.recorder.finish(traced[0] + traced[1]))
        constants = [[repr(x) for x in leaves if _is_constant(x)] for leaves, _ in self.results]
        return (
            first[1] != second[1]
            or constants[0] != constants[1]
            or _second_call_differs(program, session, self.split, self.twins, len(traced[0]))
        )

    def blame(self) -> tuple[str, str]:
        changed = self.places[1]
        read = [name for name, (_, _, old, _) in changed.items() if old.is_read] or list(changed)
        read += [(_SOURCES[kind], line) for kind, line in self._session.impure.items()]
        names = list(dict.fromkeys(name for name, _ in read))
        return " or ".join(names[:3]), read[0][1] if read else ""

    def moving_numbers(self) -> dict[str, str]:
        """Those that both calls have changed, with their lines. A later call may branch on one."""
        before = {name: new for (name, _), (*_, new) in self.places[0].items()}
        lengths = {id(it.target): len(it.change.after) for it in self.writes[0]}
        moving = {}
        for (name, line), (write, key, old, new) in self.places[1].items():
            grows = len(write.change.after) > lengths.get(id(write.target), math.inf)
            if grows and id(write.target) in self._measured:
                raise state_error(name, line, "is added in each call")
            if type(new) in (int, float) and name in before and repr(before[name]) != repr(new):
                is_read = (
                    type(key) is str and self._session.walk.footprint.use_of(key) > Usage.WRITE
                )
                if is_read and type(old.value) not in (int, float):
                    raise state_error(name, line, "is changed in each call")
                moving[name] = line
        return moving


def _require_unused(moving: dict[str, str], module: nn.Module, *inputs: Any) -> None:
    """It traces with a stand-in for each number, to see if anything needs its value."""
    with contextlib.closing(ExportSession(module, follows_identity=False)) as session:

        def refuse(number: Varying) -> None:
            session.refuse_state(number._path, moving[number._path], "is changed in each call")

        numbers = session.numbers
        numbers.on_fixed, numbers.text_of = refuse, lambda *_: "..."
        session.walk.stand_in = lambda path, *at: numbers.new(path, *at) if path in moving else None
        _TwoCalls(session, module, *inputs)


def check(module: nn.Module, args: tuple, kwargs: dict, dynamic_shapes: Any) -> None:
    """Raises if a later call of the module might not be its first one again."""
    with contextlib.closing(ExportSession(module, follows_identity=False)) as session:
        calls = _TwoCalls(session, module, args, kwargs, dynamic_shapes)
        if calls.differ():
            raise state_error(*calls.blame(), "is changed")
        moving, drawn_at = calls.moving_numbers(), session.impure.get(Kind.DRAW)
    if moving:
        _require_unused(moving, module, args, kwargs, dynamic_shapes)
    if drawn_at is not None and module.training:
        raise state_error(_SOURCES[Kind.DRAW], drawn_at, "is changed in each call")
    if drawn_at is not None:
        warnings.warn(
            f"refold saw {_SOURCES[Kind.DRAW]} change in each call of the module, at {drawn_at}. "
            "Neither the least draw nor the greatest has changed the program",
            stacklevel=stacks.depth_of_user(),
        )

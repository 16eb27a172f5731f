"""Whether a module that changes its Python state does the same in its next call.

The module is traced twice in a row, on different inputs, and each value is numbered by how it is
computed. A cache that is filled once passes. A counter, or a tensor kept from the last call, fails.
"""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from refold import _core
from refold._torch import private
from refold._trace import stacks
from refold._trace.containers import is_same
from refold._trace.module_state import MISSING, ModuleState, modules_in
from refold._trace.outer_state import OuterVariables, PythonGenerators, is_only_thread
from refold._trace.session import Session, state_error

_GENERATOR = "the state of Python's or NumPy's random generator"


class _Numbering:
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
    numbering = _Numbering(program)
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


def _blame(state: ModuleState, variables: list[str], drew: bool) -> tuple[str, str]:
    changed = [a for a in state.assignments.values() if not is_same(a.value, a.before)]
    read = [a for a in changed if a.readers] or changed
    names = [a.name for a in read] + state.changed_in_place() + variables
    names += [_GENERATOR] if drew else []
    return " or ".join(dict.fromkeys(names)), read[0].source if read else ""


def check(
    module: nn.Module,
    args: tuple,
    kwargs: dict,
    dynamic_shapes: Any,
    call: Callable[..., tuple[list[Any], Any]],
) -> None:
    """Raises if the module's second call would not be its first one again."""
    session = Session(modules_in(module), follows_identity=False)
    state, generators = session.state, PythonGenerators()
    variables = OuterVariables(state)
    try:
        session.inputs.add_weights(state.modules)
        first_inputs = session.inputs.add_arguments(module, args, kwargs, dynamic_shapes)
        second_inputs, twins = session.inputs.again(*first_inputs)
        with state.guarded():
            first, structure = call(session, module, *first_inputs)
            split = session.recorder.restart()
            after_one = {key: a.value for key, a in state.assignments.items()}
            numbers_after_one = state.held.changed_numbers() | variables.numbers()
            for assignment in state.assignments.values():
                assignment.readers.clear()
            second, second_structure = call(session, module, *second_inputs)
            numbers = state.held.changed_numbers() | variables.numbers()
            has_drawn = generators.have_advanced()
            name, source = _blame(state, variables.changed(), has_drawn)
            source = source or _first_line(module)
        traced = [[x for x in leaves if not _is_constant(x)] for leaves in (first, second)]
        program = session.run(lambda: session.recorder.finish(traced[0] + traced[1]))
    finally:
        session.close()
        generators.restore()
    constants = [[x if _is_constant(x) else MISSING for x in leaves] for leaves in (first, second)]
    is_alike = structure == second_structure and is_same(*constants)
    if not is_alike or _second_call_differs(program, session, split, twins, len(traced[0])):
        raise state_error(name, source, "is changed")
    # A number that keeps changing may come to matter in a later call, unless nothing else reads it.
    for key, assignment in state.assignments.items():
        is_moving = _is_constant(assignment.value) and not is_same(
            assignment.value, after_one.get(key)
        )
        if is_moving and assignment.readers - assignment.writers:
            raise state_error(assignment.name, assignment.source, "is changed in each call")
    # Who reads these cannot be seen, and another thread may be the one that has changed them.
    unsure = [key[0] for key, n in numbers.items() if not is_same(n, numbers_after_one.get(key, n))]
    if is_only_thread() and (unsure or (has_drawn and module.training)):
        raise state_error(min(unsure, default=_GENERATOR), source, "is changed in each call")
    if unsure or has_drawn:
        warnings.warn(
            f"refold saw {min(unsure, default=_GENERATOR)} change in each call of the module. If a "
            "branch depends on that, the program keeps the side that was traced",
            stacklevel=stacks.depth_of_user(),
        )


def _is_constant(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def _first_line(module: nn.Module) -> str:
    code = getattr(module.forward, "__code__", None)
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno} or below" if code else ""

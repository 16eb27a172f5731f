"""Runs a module into a program. Nothing here makes FX."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from refold import _core
from refold._torch import collector, private
from refold._trace import declarations, repeatability
from refold._trace.containers import is_same
from refold._trace.inputs import CONSTANT_TYPES, Input
from refold._trace.module_state import Assignment, ModuleState, modules_in
from refold._trace.outer_state import OuterVariables, PythonGenerators
from refold._trace.scopes import Scope
from refold._trace.session import Session

TRACED_TYPES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class FromGraph:
    """Stands among a trace's outputs for the program's next one."""


@dataclass
class Trace:
    program: _core.TracedProgram
    inputs: list[Input]
    # The leaves of the module's result: `FromGraph` or a constant.
    outputs: list[Any]
    in_spec: Any
    out_spec: Any
    # By the number that each node is annotated with.
    scopes: list[Scope]
    declarations: declarations.Declarations
    module_paths: list[str]
    seconds: float


def is_buffer_update(assignment: Assignment) -> bool:
    """Whether a copy into the buffer does what the assignment did."""
    old: Any = assignment.before
    new = assignment.value
    return (
        any(old is it for it in private.buffers(assignment.module).values())
        and assignment.attribute in private.buffers(assignment.module)
        and isinstance(old, torch.Tensor)
        and isinstance(new, torch.Tensor)
        and (new.dtype, new.device) == (old.dtype, old.device)
        and [s if type(s) is int else s.node.maybe_as_int() for s in new.shape] == list(old.shape)
    )


def _refuse_if_shared(session: Session, update: Assignment) -> None:
    """The copy into the buffer would reach another name of the same tensor too."""
    for _, module in session.state.modules:
        for name, buffer in private.buffers(module).items():
            other = session.state.assignments.get((id(module), name))
            if buffer is update.before and (other is None or other.value is not update.value):
                fault = f"is assigned, though it is one tensor with {name},"
                session.refuse_state(update.name, update.source, fault)


def _write_buffers(session: Session, leaves: list[Any]) -> list[Any]:
    """Ends the program with a copy into each buffer that was assigned. Returns the outputs."""

    def storage(tensor: torch.Tensor) -> int:
        return session.recorder.facts(tensor)[1]

    assigned = [a for a in session.state.assignments.values() if is_buffer_update(a)]
    updates = [a for a in assigned if a.value is not a.before]
    overwritten = {storage(update.before) for update in updates}
    for update in updates:
        _refuse_if_shared(session, update)

    def kept(value: Any) -> Any:
        is_lost = isinstance(value, torch.Tensor) and storage(value) in overwritten
        return value.clone() if is_lost else value

    leaves, values = [kept(leaf) for leaf in leaves], [kept(update.value) for update in updates]
    for update, value in zip(updates, values, strict=True):
        update.before.copy_(value)
    for assignment in assigned:
        assignment.value = assignment.before
    return leaves


def call(session: Session, module: nn.Module, args: tuple, kwargs: dict) -> tuple[list[Any], Any]:
    """One call of the module: the leaves of its result, and their structure."""

    def body() -> tuple[list[Any], Any]:
        leaves, structure = private.pytree.tree_flatten(module(*args, **kwargs))
        for leaf in leaves:
            if not isinstance(leaf, TRACED_TYPES) and type(leaf) not in CONSTANT_TYPES:
                session.cannot_follow(f"a result of type {type(leaf).__name__}")
        return _write_buffers(session, leaves), structure

    return session.run(body)


def has_changed(state: ModuleState) -> bool:
    is_assigned = any(not is_same(a.value, a.before) for a in state.assignments.values())
    return is_assigned or bool(state.changed_in_place())


@collector.paused()
def trace(
    module: nn.Module, args: tuple, kwargs: dict, dynamic_shapes: Any, *, is_for_folding: bool
) -> Trace:
    """Raises `CannotFollow` for a construct that it leaves to PyTorch's tracer."""
    start = time.perf_counter()
    session = Session(modules_in(module), follows_identity=not is_for_folding)
    generators = PythonGenerators()
    variables = OuterVariables(session.state)
    try:
        if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
            session.cannot_follow("a module that is a graph already")
        if not isinstance(dynamic_shapes, dict | tuple | list | None):
            session.cannot_follow(f"dynamic_shapes of type {type(dynamic_shapes).__name__}")
        session.inputs.add_weights(session.state.modules)
        traced = session.inputs.add_arguments(module, args, kwargs, dynamic_shapes)
        with session.state.guarded():
            leaves, out_spec = call(session, module, *traced)
            is_stateful = (
                has_changed(session.state) or generators.have_advanced() or variables.changed()
            )
        session.constants.require_unchanged()
        outputs = [leaf for leaf in leaves if isinstance(leaf, TRACED_TYPES)]
        program = session.run(lambda: session.recorder.finish(outputs))
    finally:
        session.close()
        generators.restore()
    if session.reseeding and program.draws():
        session.refuse_state("the random generator", *session.reseeding)
    session.inputs.declarations.check(program.violations)
    if is_stateful:
        repeatability.check(module, args, kwargs, dynamic_shapes, call)
    return Trace(
        program,
        session.inputs.all,
        [FromGraph if isinstance(leaf, TRACED_TYPES) else leaf for leaf in leaves],
        private.pytree.tree_structure((args, kwargs)),
        out_spec,
        list(session.scopes.numbers),
        session.inputs.declarations,
        [path for path, _ in session.state.modules],
        time.perf_counter() - start,
    )

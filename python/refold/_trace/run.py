"""Runs a module into a program. Nothing here makes FX."""

import contextlib
import contextvars
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from refold import _core
from refold._state import diversions
from refold._state.events import NoEvents
from refold._torch import collector, private
from refold._trace import declarations, repeatability
from refold._trace.exporting import TRACED_TYPES, ExportSession, keeping_generators
from refold._trace.inputs import Input
from refold._trace.scopes import Scope
from refold._trace.session import CannotFollow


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


@collector.paused()
def trace(
    module: nn.Module, args: tuple, kwargs: dict, dynamic_shapes: Any, *, is_for_folding: bool
) -> Trace:
    """Raises `CannotFollow` for a construct that it leaves to PyTorch's tracer."""
    if diversions.is_tracing():
        raise CannotFollow("refold cannot trace within a trace")
    call = module, args, kwargs, dynamic_shapes, is_for_folding
    try:
        with diversions.only_trace(), keeping_generators():
            return contextvars.copy_context().run(_trace, *call)
    except NoEvents as reason:
        raise CannotFollow(f"refold cannot watch the model, since {reason}") from None


def _trace(
    module: nn.Module, args: tuple, kwargs: dict, dynamic_shapes: Any, is_for_folding: bool
) -> Trace:
    start = time.perf_counter()
    with contextlib.closing(ExportSession(module, not is_for_folding)) as session:
        if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
            session.cannot_follow("a module that is a graph already")
        if not isinstance(dynamic_shapes, dict | tuple | list | None):
            session.cannot_follow(f"dynamic_shapes of type {type(dynamic_shapes).__name__}")
        session.inputs.add_weights(session.named_modules)
        traced = session.inputs.add_arguments(module, args, kwargs, dynamic_shapes)
        leaves, out_spec, writes = session.call(session.call_module_once, traced, {})
        is_stateful = bool(writes or session.impure)
        session.constants.require_unchanged()
        outputs = [leaf for leaf in leaves if isinstance(leaf, TRACED_TYPES)]
        program = session.run(lambda: session.recorder.finish(outputs))
        if session.reseeding and program.draws():
            session.refuse_state("the random generator", *session.reseeding)
        inputs, scopes = session.inputs, list(session.scopes.numbers)
        paths = [path for path, _ in session.named_modules]
    inputs.declarations.check(program.violations)
    if is_stateful:
        repeatability.check(module, args, kwargs, dynamic_shapes)
    return Trace(
        program,
        inputs.all,
        [FromGraph if isinstance(leaf, TRACED_TYPES) else leaf for leaf in leaves],
        private.pytree.tree_structure((args, kwargs)),
        out_spec,
        scopes,
        inputs.declarations,
        paths,
        time.perf_counter() - start,
    )

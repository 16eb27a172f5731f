"""PyTorch's own tracer, held to the same promise: that tracing changes nothing of the user's."""

import os
import sys
from typing import Any

import torch
from torch.export import ExportedProgram

from refold._torch import private
from refold._trace import stacks
from refold._trace.containers import is_same
from refold._trace.module_state import MISSING, ModuleState, modules_in
from refold._trace.outer_state import PythonGenerators
from refold._trace.session import state_error


def _source() -> str:
    frame: Any = sys._getframe()
    while frame is not None and not stacks.is_users(frame.f_code):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def _own_object(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch marks the examples that it is given, and fuses two that are one object."""
    if type(tensor) is not torch.Tensor:
        return tensor
    own = tensor.detach().requires_grad_(tensor.requires_grad)
    vars(own).update(vars(tensor))
    return own


def _require_stateless(state: ModuleState, program: ExportedProgram) -> None:
    used = {id(tensor) for tensor in program.constants.values()}
    for assignment in state.assignments.values():
        before = assignment.before
        is_buffer = assignment.attribute in private.buffers(assignment.module)
        if before is MISSING or is_same(assignment.value, before):
            continue
        # PyTorch follows an assignment to a buffer only on the outermost module.
        is_lost = "." in assignment.name if is_buffer else id(before) in used
        if is_lost or type(before) in (int, float):
            raise state_error(assignment.name, assignment.source, "is changed")


def export_with_pytorch(
    module: torch.nn.Module, args: tuple, kwargs: dict, dynamic_shapes: Any
) -> ExportedProgram:
    state, generators = ModuleState(modules_in(module), _source, hides=False), PythonGenerators()
    plain = [
        t
        for t, _ in state.held.tensors.values()
        if type(t) is torch.Tensor and not t.is_inference()
    ]
    saved = [(tensor, private.version(tensor), tensor.detach().clone()) for tensor in plain]
    examples = private.pytree.tree_map_only(torch.Tensor, _own_object, (args, kwargs))
    try:
        with state.guarded():
            program = torch.export.export(module, *examples, dynamic_shapes=dynamic_shapes)
    finally:
        generators.restore()
        for tensor, version, contents in saved:
            if private.version(tensor) != version:
                tensor.detach().copy_(contents)
    _require_stateless(state, program)
    private.replace_parts(program, example_inputs=(args, kwargs))
    return program

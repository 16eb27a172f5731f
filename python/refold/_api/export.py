"""`export`, and `analyze` for a module."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import AdditionalInputs, ExportedProgram

from refold._api import programs, small_sizes
from refold._api.programs import logged
from refold._api.pytorch_tracer import export_with_pytorch
from refold._emit.exported import to_exported_program
from refold._report import recording
from refold._report.report import Report
from refold._torch import private
from refold._torch.versions import warn_if_untested
from refold._trace import declarations, run, stacks
from refold._trace.session import CannotFollow

_MIN_NODES = 4


def _checked(model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple, dict]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of example inputs, but is a {type(args).__name__}")
    warn_if_untested()
    return tuple(args), dict(kwargs or {})


def _trace_or_warn(
    model: torch.nn.Module, args: tuple, kwargs: dict, spec: Any, folds: bool, fallback: bool
) -> run.Trace | None:
    try:
        with recording.phase("tracing"):
            return run.trace(model, args, kwargs, spec, is_for_folding=folds)
    except (CannotFollow, private.Missing) as reason:
        if not fallback:
            raise
        message = (
            f"{reason}, so torch.export.export is used, which is slower. For the quick export, "
            "take that out of the model; fallback=False makes it an error"
        )
    recording.note_fallback(message)
    warnings.warn(message, stacklevel=stacks.depth_of_user())
    return None


def _export_again(
    model: torch.nn.Module, fold: bool, args: tuple, kwargs: dict, spec: Any
) -> small_sizes.Traced:
    trace = run.trace(model, args, kwargs, spec, is_for_folding=fold)
    # A folded program is much quicker to build.
    program, _ = trace.program.fold("", _MIN_NODES, False, trace.seconds)
    return to_exported_program(trace, program, model, args, kwargs)


def export(
    model: torch.nn.Module,
    args: tuple,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    fold: bool,
    fallback: bool,
) -> ExportedProgram:
    args, kwargs = _checked(model, args, kwargs)
    spec = declarations.resolve(model, args, kwargs, dynamic_shapes)
    name = type(model).__name__
    with recording.graph(f"export of {name}"):
        if trace := _trace_or_warn(model, args, kwargs, spec, fold, fallback):
            program = trace.program
            if fold:
                with recording.phase("planning"):
                    program, report = program.fold(name, _MIN_NODES, False, trace.seconds)
                recording.note_plan(report)
            with recording.phase("building"):
                exported, steps = to_exported_program(trace, program, model, args, kwargs)
                again = functools.partial(_export_again, model, fold)
                small_sizes.refuse_where_wrong((exported, steps), model, again)
        else:
            with recording.phase("tracing by PyTorch"):
                exported = export_with_pytorch(model, args, kwargs, spec)
            exported = programs.fold(exported, _MIN_NODES, (), False) if fold else exported
        if not fold:
            recording.note_module(exported.graph_module, is_folded=False)
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes.verify(exported)
    return exported


def analyze(
    model: torch.nn.Module,
    args: tuple,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    min_nodes: int,
    pure: list[str],
    lift_numbers: bool,
) -> Report:
    args, kwargs = _checked(model, args, kwargs)
    spec = declarations.resolve(model, args, kwargs, dynamic_shapes)
    if trace := _trace_or_warn(model, args, kwargs, spec, True, True):
        return logged(
            trace.program.fold(type(model).__name__, min_nodes, lift_numbers, trace.seconds)[1]
        )
    exported = export_with_pytorch(model, args, kwargs, spec)
    return programs.analyze(exported, min_nodes, pure, lift_numbers)

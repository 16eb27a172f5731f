"""`analyze` and `fold` for an `ExportedProgram` or an FX graph module."""

import copy
import hashlib
import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from refold import _core
from refold._emit.invocations import folded_module
from refold._fx.describe import DescribedProgram
from refold._fx.examples import fingerprint, is_plain_tensor
from refold._report import recording
from refold._report.report import Report
from refold._torch import private
from refold._torch.versions import warn_if_untested


def _describe(program: Any, pure: Collection[str]) -> DescribedProgram:
    warn_if_untested()
    module, trained, named = program, set(), set()
    if isinstance(program, ExportedProgram):
        module, weights = program.graph_module, program.state_dict
        parameters = program.graph_signature.inputs_to_parameters
        trained = {name for name, key in parameters.items() if weights[key].requires_grad}
        signatures = [entry.signature for entry in program.module_call_graph if entry.signature]
        named = {value.name for call in signatures for value in (*call.inputs, *call.outputs)}
    if not isinstance(module, fx.GraphModule):
        raise TypeError(
            f"expected an ExportedProgram or an FX graph module, but got {type(program).__name__}; "
            "make one with torch.export.export"
        )
    # A file is read under these settings, whatever the caller's are.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        return DescribedProgram(module, pure, trained, named)


def _digest(described: DescribedProgram) -> str:
    """Of the whole program. PyTorch takes bodies with one identifier for one, wherever they come
    from, so the identifiers of different programs must differ."""
    root = described.root
    examples = (root.values[number].example for number in root.inputs)
    inputs = [fingerprint(value, str) for value in examples if is_plain_tensor(value)]
    text = repr((inputs, sorted(described.trained), described.program.key()))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def analyze(program: Any, min_nodes: int, pure: Collection[str], lift_numbers: bool) -> Report:
    described = _describe(program, pure)
    name = type(program).__name__
    return logged(described.fold(name, _core.Target.exported(), min_nodes, lift_numbers))


def logged(report: _core.EngineReport) -> Report:
    _core.log(report.summary_line())
    return Report(report)


def fold(program: Any, min_nodes: int, pure: Collection[str], lift_numbers: bool) -> Any:
    name = type(program).__name__
    with recording.graph(f"fold of {name}"):
        with recording.phase("planning"):
            described = _describe(program, pure)
            described.fold(name, _core.Target.exported(), min_nodes, lift_numbers)
        with recording.phase("building"):
            return _folded(program, described, f"{min_nodes}{'n' * lift_numbers}")


def _forbid_joint_graphs(module: fx.GraphModule, prefix: str) -> None:
    """Inductor's gradients through `invoke_subgraph` are wrong under its default settings.

    AOTAutograd refuses to differentiate a call whose results are said to need no gradient, as they
    are in every exported program. Eager autograd and `torch.compile` do not look at that.
    """
    for name, body in module.named_modules():
        if isinstance(body, fx.GraphModule) and name.rpartition(".")[2].startswith(prefix):
            for result in body.graph.output_node().all_input_nodes:
                example = result.meta.get("val", result.meta.get("example_value"))
                if isinstance(example, torch.Tensor):
                    result.meta["val"] = example.detach() if example.requires_grad else example


def _folded(program: Any, described: DescribedProgram, settings: str) -> Any:
    prefix = f"refold_{_digest(described)}_{settings}"
    identifiers = (f"{prefix}_{number}" for number in itertools.count())
    module = folded_module(described, identifiers.__next__, for_compiler=False)
    _forbid_joint_graphs(module, prefix)
    if not isinstance(program, ExportedProgram):
        return module
    # A copy keeps all else that a program carries, such as its input guards.
    folded = copy.copy(program)
    private.replace_parts(
        folded,
        graph_module=module,
        graph_signature=copy.deepcopy(program.graph_signature),
        module_call_graph=copy.deepcopy(program.module_call_graph),
        range_constraints=dict(program.range_constraints),
    )
    return folded

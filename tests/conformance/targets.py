"""Takes a program through each of refold's targets, and judges what comes out.

Agreeing with eager is right whatever the same pipeline does without refold, and eager costs next
to nothing. So that pipeline is run only to judge an error or a difference from eager.
"""

import contextlib
import dataclasses
import functools
import io
import logging
import os
import tempfile
import traceback
import types
import typing
from pathlib import Path
from unittest import mock

import torch
import torch._export.utils
import torch._functorch.config
import torch._inductor.config
from observations import Observation, differences, observe
from torch.utils._pytree import tree_leaves, tree_map

import refold
from refold import _core
from refold._api.pytorch_tracer import has_lost_values

TARGETS = ("file", "memory", "graph", "functions", "traced", "traced_folded", "compiled")
COMPILED = ("graph", "functions", "compiled")
INNERS = ("aot_eager", "inductor")
MIN_NODES = 4


@dataclasses.dataclass(frozen=True)
class Verdict:
    outcome: str  # "right", "wrong", or "skipped" if PyTorch alone rejects it or gets it wrong.
    is_folded: bool = False
    symptom: str = ""  # What shrinking must keep: "differs", or the type of the error.
    detail: str = ""


_type_hints = functools.cache(typing.get_type_hints)
_materialize_once = functools.cache(torch._export.utils._materialize_cpp_cia_ops)


@contextlib.contextmanager
def _without_idle_work():
    """Spares PyTorch work that changes no result, but weighs on a tiny program."""
    schema_types = types.SimpleNamespace(**vars(typing))
    schema_types.get_type_hints = lambda record, **_: _type_hints(record)
    with (
        mock.patch("torch._export.serde.serialize.typing", schema_types),
        mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0),
        mock.patch("torch._export.utils._materialize_cpp_cia_ops", _materialize_once),
        torch._dynamo.config.patch(run_gc_after_compile=False),
    ):
        yield


class Trial:
    """One program. The eager run, the export and the plain runs are shared between targets."""

    def __init__(self, program, inner="aot_eager"):
        self._program, self._inner = program, inner
        self._plain_runs = {}
        self._is_folded, self._failures = False, []

    @_without_idle_work()
    def judge(self, target):
        if self._eager.error:
            return Verdict("skipped", detail=f"eager: {self._eager.error!r}")
        self._is_folded, self._failures = False, []
        got = self._observe(target, folds=True)
        # The backend hides a failure of its own by compiling the graph whole.
        if self._failures and not got.error:
            return Verdict("wrong", self._is_folded, "fell back", self._failures[0])
        tolerance = functools.partial(self._tolerance, target)
        if not got.error and not any(differences(got, {"eager": self._eager}, tolerance)):
            return Verdict("right", self._is_folded)

        plain = self._plain(target)
        if target.startswith("traced"):
            plain = self._without_small_steps(plain, got)
        if not plain.steps:
            return Verdict("skipped", detail=f"plain: {plain.error!r}")
        # An export rightly refuses a later step whose sizes break its guards.
        if len(got.steps) < len(plain.steps):
            # So does Dynamo's graph, if the data breaks an assert that a compiler happens to drop.
            if target in COMPILED and self._fails_as_traced(got.error):
                return Verdict("skipped", detail=f"Dynamo's own graph: {got.error!r}")
            trace = "".join(traceback.format_exception(got.error, limit=-4))
            return Verdict("wrong", self._is_folded, type(got.error).__name__, trace)
        found = list(differences(got, {"eager": self._eager, "plain": plain}, tolerance))
        for difference in found:
            if not difference.is_fault_of_pytorch(tolerance):
                return Verdict("wrong", self._is_folded, "differs", str(difference))
        if found:
            return Verdict("skipped", detail=f"plain is wrong too: {found[0]}")
        return Verdict("right", self._is_folded)

    def _without_small_steps(self, plain, got):
        """PyTorch's exports can be wrong at sizes 0 and 1. Ours must be right there, or refuse."""
        steps = self._program.steps
        is_refused = "Guard failed" in str(got.error) and steps[len(got.steps)].is_small
        kept = [
            {name: it for name, it in seen.items() if not step.is_small or "gradient of" in name}
            for seen, step in zip(plain.steps, steps, strict=False)
        ]
        return Observation(kept[: len(got.steps)] if is_refused else kept, plain.error)

    def _fails_as_traced(self, error):
        traced = Trial(self._program, "eager")._plain("graph").error
        return all("Runtime assertion failed" in str(it) for it in (error, traced))

    def _tolerance(self, target, name):
        # Inductor rounds to bfloat16 only between kernels, and gradients are summed in any order.
        is_fused = self._inner == "inductor" and target in COMPILED
        may_round_elsewhere = is_fused or name.startswith("gradient")
        if may_round_elsewhere and "bfloat16" in self._program.source:
            return 5e-2
        return 3e-4 if may_round_elsewhere else 2e-5

    @functools.cached_property
    def _eager(self):
        return observe(self._program, lambda: (model := self._program.model(), model))

    def _plain(self, target):
        pipeline = "graph" if target in COMPILED else "file" if target == "file" else "memory"
        if pipeline not in self._plain_runs:
            self._plain_runs[pipeline] = self._observe(pipeline, folds=False)
        return self._plain_runs[pipeline]

    def _observe(self, target, folds):
        if target in ("file", "memory"):
            return observe(self._program, lambda: self._exported_module(target, folds))
        if target in ("traced", "traced_folded"):
            return observe(self._program, lambda: self._traced_module(target == "traced_folded"))
        torch._dynamo.reset()
        with _compiler_settings(), _reuses() as reused:
            observation = observe(self._program, lambda: self._compiled_module(target, folds))
        self._is_folded |= any("reused body" in line for line in reused)
        self._failures += [line for line in reused if "failed with" in line]
        return observation

    def _export_with(self, export, **options):
        program, inputs = self._program, self._program.inputs(0)
        rows = tree_map(lambda _: {0: torch.export.Dim.AUTO}, inputs) if program.dynamic else None
        return export(program.model(), inputs, dynamic_shapes=rows, **options)

    @functools.cached_property
    def _export(self):
        exported = self._export_with(torch.export.export)
        if has_lost_values(exported):
            raise RuntimeError("PyTorch's export has constants without data")
        return exported.run_decompositions() if self._program.decomposes == "before" else exported

    def _traced_module(self, folds):
        exported = self._export_with(refold.export, fold=folds)
        self._is_folded |= _calls_a_body(exported)
        if self._program.decomposes:
            exported = refold.decompose(exported)
        module = exported.module()
        return module, module

    def _exported_module(self, target, folds):
        exported, lifts = self._export, self._program.lifts_numbers
        if target == "file":
            exported = _through_file(exported, folds, lifts)
        elif folds:
            exported = refold.fold(exported, min_nodes=MIN_NODES, lift_numbers=lifts)
        self._is_folded |= folds and _calls_a_body(exported)
        if self._program.decomposes == "after":
            exported = exported.run_decompositions()
        module = exported.module()
        return module, module

    def _compiled_module(self, target, folds):
        backend, model, dynamic = self._inner, self._program.model(), self._program.dynamic
        options = {"dynamic": True if dynamic == "all" else None}
        if target == "compiled":
            compiled = refold.compile(model, inner=backend, **options)
        else:
            if folds:
                backend = refold.backend(backend, min_nodes=MIN_NODES, split=target == "functions")
            compiled = torch.compile(model, backend=backend, **options)

        def run(*inputs):
            for tensor in tree_leaves(inputs) if dynamic == "rows" else ():
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return compiled(*inputs)

        return run, model


def _calls_a_body(exported):
    graphs = (m.graph for m in exported.graph_module.modules() if hasattr(m, "graph"))
    call = torch.ops.higher_order.invoke_subgraph
    return any(node.target is call for graph in graphs for node in graph.nodes)


def _through_file(exported, folds, lifts_numbers):
    with tempfile.TemporaryDirectory() as folder:
        path, folded = Path(folder, "model.pt2"), Path(folder, "folded.pt2")
        torch.export.save(exported, path)
        if folds:
            flags = [f"--min-nodes={MIN_NODES}", *["--lift-numbers"] * lifts_numbers]
            _run_command("fold", path, "-o", folded, *flags)
        return torch.export.load(io.BytesIO((folded if folds else path).read_bytes()))


def _run_command(*arguments):
    """Runs `refold` in this process. What it prints is shown only if it fails."""
    with tempfile.TemporaryFile("w+") as printed:
        originals = {stream: os.dup(stream) for stream in (1, 2)}
        try:
            for stream in originals:
                os.dup2(printed.fileno(), stream)
            status = _core.run_command([b"refold", *map(os.fsencode, arguments)])
        finally:
            for stream, original in originals.items():
                os.dup2(original, stream)
                os.close(original)
        if status != 0:
            printed.seek(0)
            raise RuntimeError(f"refold exited with {status}: {printed.read()}")


@contextlib.contextmanager
def _compiler_settings():
    """Inductor draws as eager does, and only its kernels, keyed by their source, come from disk."""
    with (
        torch._dynamo.config.patch(
            capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
        ),
        torch._inductor.config.patch(fallback_random=True, fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch("refold._compile.lowering._MIN_NODES", MIN_NODES),
    ):
        yield


@contextlib.contextmanager
def _reuses():
    """Collects the lines in which refold says that it has reused a body, or has failed."""
    lines = []

    class Collector(logging.Handler):
        def emit(self, record):
            if "reused body" in record.getMessage() or "failed with" in record.getMessage():
                lines.append(record.getMessage())

    logger, collector = logging.getLogger("refold.hierarchical_compile"), Collector()
    logger.addHandler(collector)
    refold.set_logs("hierarchical_compile")
    try:
        yield lines
    finally:
        refold.set_logs("")
        logger.removeHandler(collector)

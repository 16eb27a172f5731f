"""A script that follows the manual of release 0.2, and passes there. Never adapt it to a change.

With `--store`, that release wrote the files in release_0_2/. Never make them with a later one.
"""

import copy
import io
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import refold

STORED = Path(__file__).parent / "release_0_2"


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 16).view(4, 4) * scale)

    def forward(self, x):
        for wave in (torch.sin, torch.cos, torch.tanh, torch.atan, torch.erf):
            x = x + wave(x @ self.weight) * 0.5
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block(scale) for scale in (0.2, 0.4, 0.6, 0.8))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def twice(self, x):
        return self(self(x))


def rows(count):
    return torch.linspace(-1, 1, 4 * count).view(count, 4)


def agrees(run, count=3):
    torch.testing.assert_close(run(rows(count)), model(rows(count)))


def calls(program):
    return str(program.graph).count("higher_order.invoke_subgraph")


def raises(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except kind:
        return True
    return False


model, inputs, shapes = Model(), (rows(3),), ({0: Dim("rows")},)

if "--store" in sys.argv:
    STORED.mkdir()
    options = {"inner": "aot_eager", "dynamic": True, "recompile_limit": 1, "fullgraph": True}
    torch.save(refold.compile(model, **options), STORED / "compiled.pt")
    exported = refold.export(model, inputs, dynamic_shapes=shapes, fold=True)
    torch.export.save(exported, STORED / "folded.pt2")

# What that release stored.
loaded = torch.load(STORED / "compiled.pt", weights_only=False)
with refold.record() as reports:
    agrees(loaded, 3)
    agrees(loaded, 5)
assert isinstance(loaded, Model) and len(reports) == 1
assert raises(refold.LimitError, loaded, rows(6).view(2, 3, 4))
folded = torch.export.load(STORED / "folded.pt2")
agrees(folded.module(), 5)
assert refold.analyze(STORED / "folded.pt2").bodies[0].calls == 4
stacks = [node.meta.get("nn_module_stack", {}) for node in refold.inline(folded).graph.nodes]
assert {path for stack in stacks for path, _ in stack.values()} >= {"layers.0", "layers.3"}

# Compiling a model.
compiled = refold.compile(model, inner="aot_eager")
agrees(compiled)
assert isinstance(compiled, Model) and list(compiled.state_dict()) == list(model.state_dict())
torch.testing.assert_close(compiled.twice(*inputs), model.twice(*inputs))
assert not compiled.eval().training and not model.training and compiled.train().training
want = torch.autograd.grad(model(*inputs).sum(), list(model.parameters()))
optimizer = torch.optim.SGD(compiled.parameters(), lr=0.01)
compiled(*inputs).sum().backward()
torch.testing.assert_close([it.grad for it in model.parameters()], list(want))
optimizer.step()
agrees(compiled)
agrees(copy.deepcopy(compiled))
agrees(pickle.loads(pickle.dumps(compiled)))
agrees(refold.compile(lambda x: model(x), inner="eager", mode=None, options=None, job_id=None))
agrees(refold.compile(model, inner=lambda graph, _: graph, repeats_only=True, dynamic=False))
agrees(refold.compile(torch.export.export(model, inputs), inner="eager"))

limited = refold.compile(model, inner="eager", dynamic=False, recompile_limit=1)
for count in (2, 3, 4):
    agrees(limited, count)


def branches(x):
    return model(x) if x.sum() > -1 else -x


assert raises(refold.TraceError, refold.compile(branches, inner="eager", fullgraph=True), *inputs)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    agrees(refold.compile(branches, inner="eager"))

# Metrics and traces.
metrics = []
with tempfile.TemporaryDirectory() as folder:
    refold.set_trace_directory(folder)
    hook = refold.add_user_context_hook(lambda: "from a hook")
    with refold.add_metrics_sink(metrics.append), refold.user_context("warm-up"), torch.no_grad():
        refold.compile(model, inner="eager")(*inputs)
    hook.remove()
    refold.set_trace_directory(None)
    assert list(Path(folder).iterdir())
assert len(metrics) == 1 and {"compile_id", "is_backward"} <= set(metrics[0])
assert "warm-up" in str(metrics) and "from a hook" in str(metrics)
refold.set_logs("recompiles", guards=False)
refold.set_logs("")

# The backend, and its reports.
for split in (None, True, False):
    torch._dynamo.reset()
    backend = refold.backend(inner="aot_eager", min_nodes=8, pure=(), split=split)
    with refold.record() as reports:
        agrees(torch.compile(model, backend=backend))
    report = reports[0]
    assert report.nodes_left < report.nodes and report.bodies and report.name and report.phases
    assert not (report.mismatches or report.refusals or report.fallbacks or report.recompiles)
    assert len(report.designs) <= 1 and report.to_dict()["nodes"] == report.nodes
    for part in report.parts:
        assert part.name and min(part.nodes, part.calls, part.seconds) >= 0
        assert part.origin in ("compiled", "disk cache", "earlier graph")
with tempfile.TemporaryDirectory() as folder:
    reports.save_html(f"{folder}/run.html")
    assert "<html" in Path(folder, "run.html").read_text() and str(reports)

# Exporting.
program = refold.export(model, inputs, dynamic_shapes=shapes, fallback=False)
folded = refold.export(model, (), {"x": rows(3)}, fold=True)
lowered = refold.decompose(refold.fold(program, min_nodes=4, pure=(), lift_numbers=True))
assert calls(folded) and not (calls(program) or calls(lowered) or calls(refold.inline(folded)))
torch.testing.assert_close(folded.module()(x=rows(3)), model(rows(3)))
file = io.BytesIO()
torch.export.save(lowered, file)
file.seek(0)
for count in (1, 7):
    agrees(program.module(), count)
    agrees(lowered.module(), count)
agrees(torch.export.load(file).module(), 7)
assert refold.analyze(model, inputs, dynamic_shapes=shapes).bodies[0].calls >= 3
assert raises(refold.UsageError, refold.export, model, inputs, dynamic_shapes=({1: Dim("n")},))

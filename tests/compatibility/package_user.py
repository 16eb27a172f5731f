"""A script written against release 0.1, which passes there. Never adapt it to a change."""

import tempfile
from pathlib import Path

import torch

import refold

HERE = Path(__file__).parent


class Block(torch.nn.Module):
    def forward(self, x):
        return (x * 2 + 1).sin() * 0.5 - x


model = torch.nn.Sequential(Block(), Block(), Block())
x = torch.linspace(-1, 1, 4)
program = torch.export.export(model, (x,))

report = refold.analyze(program, min_nodes=4, pure=["mylib.f"])
assert isinstance(report, refold.Report) and (report.nodes, report.nodes_left) == (15, 8)
(body,) = report.bodies
assert isinstance(body, refold.Body) and (body.nodes, body.calls) == (5, 3)
assert not report.mismatches and not report.refusals and "15 nodes" in str(report)
assert report.to_dict()["nodes_left"] == 8
with tempfile.TemporaryDirectory() as folder:
    report.save_html(f"{folder}/report.html")
    assert "<html" in Path(folder, "report.html").read_text()

stored = refold.analyze(HERE / "program.txt", model="")
mismatch, refusal = stored.mismatches[0], stored.refusals[0]
assert isinstance(mismatch, refold.Mismatch) and isinstance(mismatch.left, refold.Side)
assert (mismatch.kind, mismatch.left.value, mismatch.right.value) == ("constant", "0.5", "0.25")
assert isinstance(refusal, refold.Refusal) and refusal.op == "mylib.log"

refold.set_logs("", guards=False)
assert torch.equal(refold.fold(program, min_nodes=4, pure=()).module()(x), model(x))
assert torch.equal(refold.fold(program.module())(x), model(x))
backend = refold.backend(inner="eager", min_nodes=4, pure=())
assert torch.equal(torch.compile(model, backend=backend)(x), model(x))
assert torch.equal(torch.export.load(HERE / "folded.pt2").module()(x), model(x))

for kind in (refold.FormatError, refold.IoError, refold.LimitError, refold.UsageError):
    assert issubclass(kind, refold.Error)
try:
    refold.analyze(HERE / "missing.pt2")
except refold.IoError:
    pass
else:
    raise AssertionError("a missing file was accepted")

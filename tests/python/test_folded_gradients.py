"""A folded program that its user trains has eager's gradients, or is refused."""

import contextlib

import pytest
import torch
from torch import nn
from torch._inductor.compile_fx import compile_fx
from tracing import Around, reloaded

import refold
from refold import _core

X = torch.cat([torch.linspace(-1, 1, 32).view(4, 8), torch.zeros(1, 8)])


def without_grad(lengths):
    with torch.no_grad():
        return lengths * 2


USES = {
    "detach": lambda lengths: lengths.detach(),
    "argmax": lambda lengths: lengths.argmax(),
    "no_grad": without_grad,
    "a write, then detach": lambda lengths: lengths.mul_(2).detach().t(),
}


def reporting(use, scope=contextlib.nullcontext):
    """Each layer reports the length of each row, which has no derivative at a row of zeros."""

    def body(module, x):
        lengths = []
        with scope():
            for layer in module.layers:
                x = layer(x).sin().mul(2).tanh().neg().sin()
                lengths.append(x.pow(2).sum(1).sqrt())
        return x, use(torch.stack(lengths))

    torch.manual_seed(0)
    return Around(body, layers=nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(4)))


def gradient(run):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(run(x)[0].sum(), x)[0]


def by_command(model, folder):
    torch.export.save(torch.export.export(model, (X,)), folder / "flat.pt2")
    _core.fold_file(bytes(folder / "flat.pt2"), bytes(folder / "folded.pt2"), "", [], 4, False)
    return torch.export.load(folder / "folded.pt2")


WAYS = {
    "export": lambda model, _: refold.export(model, (X,), fold=True),
    "fold": lambda model, _: refold.fold(torch.export.export(model, (X,))),
    "command": by_command,
}


def assert_trains(folded, model):
    assert any("invoke_subgraph" in getattr(it, "code", "") for it in folded.graph_module.modules())
    torch._dynamo.reset()
    for run in (folded.module(), torch.compile(folded.module(), backend="aot_eager")):
        torch.testing.assert_close(gradient(run), gradient(model))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("way", WAYS)
def test_a_result_without_a_gradient_gives_no_nan(way, use, tmp_path):
    model = reporting(USES[use]).requires_grad_(use == "argmax")
    assert_trains(WAYS[way](model, tmp_path), model)


@pytest.mark.parametrize("way", WAYS)
def test_nor_does_one_of_a_scope_or_of_an_export_without_gradients(way, tmp_path):
    model = reporting(USES["detach"], lambda: torch.autocast("cpu", enabled=False))
    with torch.no_grad():
        folded = WAYS[way](model, tmp_path)
    assert_trains(folded, model)


def test_a_result_with_a_gradient_stays_in_the_body():
    report = refold.analyze(reporting(torch.neg), (X,))
    assert [body.calls for body in report.bodies] == [4] and not report.refusals


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize("way", WAYS)
def test_inductor_is_not_given_a_call_to_differentiate(way, tmp_path):
    folded = WAYS[way](reporting(torch.neg), tmp_path)
    for program in (folded, reloaded(folded)):
        with pytest.raises(Exception, match="tangents"):
            torch._inductor.compile(program.module(), [X])


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_nor_is_it_by_a_backend_that_folds():
    def backend(graph, inputs):
        return compile_fx(refold.fold(graph), inputs)

    torch._dynamo.reset()
    with pytest.raises(Exception, match="tangents"):
        gradient(torch.compile(reporting(torch.neg), backend=backend))

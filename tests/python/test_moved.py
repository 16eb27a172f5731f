"""On a PyTorch that has moved a private name, each feature falls back with one warning."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import refold
from refold._torch import moved, private

X = torch.linspace(-1, 1, 4)


def layers():
    block = (nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.ReLU()) for _ in "abc")
    return nn.Sequential(*block).requires_grad_(False)


@pytest.fixture
def move(monkeypatch):
    monkeypatch.setattr(moved, "_warned", set())

    def one(name):
        monkeypatch.setitem(private.NAMES, name, "torch._C:_gone")
        monkeypatch.delitem(vars(private), name, raising=False)

    moved.missing.cache_clear()
    yield one
    moved.missing.cache_clear()


def test_nothing_is_missing():
    assert moved.missing("export", "compile", "inductor", "kernels") == ""


def test_a_name_of_inductors_is_not_missed_without_it(move):
    move("compile_fx")
    private.NAMES["compile_fx"] = "torch._inductor.compile_fx:gone"
    assert moved.missing("compile") == ""
    assert moved.missing(*moved.uses_of_compile("inductor")) == "torch._inductor.compile_fx.gone"


def test_a_newer_name_is_missed_only_by_the_call_that_needs_it(move):
    class Difference(nn.Module):
        def forward(self, x, y):
            return x - y

    move("normalize_dynamic_shapes")
    shapes = {"x": {0: torch.export.Dim.AUTO}, "y": {0: torch.export.Dim.AUTO}}
    refold.export(Difference(), (), {"x": X, "y": -X}, dynamic_shapes=shapes, fallback=False)
    with pytest.raises(refold.TraceError, match="has no torch._C._gone"):
        refold.export(Difference(), (), {"y": X, "x": -X}, dynamic_shapes=shapes, fallback=False)


def twice(call, missed=r"torch._C._gone"):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        results = call(), call()
    assert sum(f"has no {missed}, so" in str(it.message) for it in seen) == 1
    return results[1]


def test_export_uses_pytorchs_tracer(move):
    model = layers()
    move("push_dispatch_mode")
    program = twice(lambda: refold.export(model, (X,)))
    assert torch.equal(program.module()(X), model(X))
    assert [body.calls for body in refold.analyze(model, (X,)).bodies] == [3]
    with pytest.raises(refold.TraceError, match="has no torch._C._gone"):
        refold.export(model, (X,), fallback=False)


def test_a_model_that_catches_the_error_is_not_traced_down_its_other_path(move):
    class Catches(nn.Module):
        def forward(self, x):
            try:
                if type(x).__module__.startswith("refold"):
                    private.is_batched(x)
                return x + 1
            except Exception:
                return x - 1

    move("is_batched")
    assert torch.equal(twice(lambda: refold.export(Catches(), (X,))).module()(X), X + 1)


def test_a_private_attribute_counts_too(move, monkeypatch):
    monkeypatch.delattr(torch.autograd.forward_ad, "_current_level")
    missed = "torch.autograd.forward_ad._current_level"
    assert twice(lambda: moved.or_else(private.dual_level, lambda: 7, "seven"), missed) == 7


def test_the_models_own_missing_attribute_is_its_error(move):
    class Faulty(nn.Module):
        def forward(self, x):
            return x + self._absent + torch._absent

    with pytest.raises(AttributeError, match="_absent"):
        refold.export(Faulty(), (X,), fallback=False)


def test_calls_on_a_program(move):
    model = layers()
    program = torch.export.export(model, (X,))
    move("OpOverload")
    assert twice(lambda: refold.fold(program)) is program
    assert [body.calls for body in twice(lambda: refold.analyze(program)).bodies] == [3]
    torch.testing.assert_close(refold.decompose(program).module()(X), model(X))


def test_the_backend_compiles_the_graph_whole(move):
    model, sizes = layers(), []

    def inner(module, inputs):
        sizes.append(sum(node.op.startswith("call_") for node in module.graph.nodes))
        return module

    def run():
        torch._dynamo.reset()
        return torch.compile(model, backend=refold.backend(inner, min_nodes=4, split=True))(X)

    move("keeping_dispatch_keys")
    assert torch.equal(twice(run), model(X)) and sizes == [12, 12]


def test_compile_uses_torch_compile(move):
    model = layers()
    move("push_dispatch_mode")
    assert torch.equal(twice(lambda: refold.compile(model, inner="eager")(X)), model(X))
    with pytest.raises(refold.TraceError, match="has no torch._C._gone"):
        refold.compile(model, inner="eager", fullgraph=True)(X)


def test_a_name_that_importing_the_tracer_needs():
    script = """if True:
        import refold, torch
        from refold._torch import private
        private.NAMES["ExportFunctionMode"] = "torch._gone:Mode"
        model, x = torch.nn.ReLU(), -torch.ones(1)
        print(*refold.export(model, (x,)).module()(x), *refold.compile(model, inner="eager")(x))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "tensor(0.) tensor(0.)\n", done.stderr
    assert done.stderr.count("has no torch._gone.Mode") == 2

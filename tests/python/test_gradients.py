"""Gradients across the boundaries between functions."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import refold

X = torch.linspace(-1, 1, 12).view(3, 4)


def through_backend(function, inner="aot_eager", split=True):
    return torch.compile(function, backend=refold.backend(inner, min_nodes=2, split=split))


def through_compile(function, inner="aot_eager"):
    return refold.compile(function, inner=inner)


def through_one_graph(function, inner="aot_eager"):
    return through_backend(function, inner, split=False)


ROUTES = [through_backend, through_compile, through_one_graph]


def filler(x):
    """Sixteen nodes, which make a block worth a call."""
    for k in range(4):
        x = x + (x + k).sin() * 0.1
    return x


def gradients(run, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    torch.manual_seed(0)
    result = run(*inputs)
    result.square().sum().backward()
    return result, [x.grad for x in inputs]


def energy(t):
    return (t.sin() * t).sum()


def tangent(x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(X, x).sin()).tangent


def accumulate(t):
    total = torch.ones_like(t)
    total.add_(t)
    return total


TRANSFORMS = {
    "vmap": lambda x, w: torch.vmap(lambda t: (t.sin() * 2).sum(0) + t)(x),
    "vmap_over_a_weight": lambda x, w: torch.vmap(lambda t: t * w)(x.detach()),
    "vmap_that_writes": lambda x, w: torch.vmap(accumulate)(x),
    "grad": lambda x, w: func.grad(energy)(x),
    "grad_and_value": lambda x, w: sum(func.grad_and_value(energy)(x * w)),
    "vmap_of_grad": lambda x, w: torch.vmap(func.grad(energy))(x),
    "vjp": lambda x, w: func.vjp(torch.sin, x)[1](x * w)[0],
    "jvp": lambda x, w: func.jvp(torch.sin, (X,), (x * w,))[1],
    "jacrev": lambda x, w: func.jacrev(energy)(x),
    "jacfwd": lambda x, w: func.jacfwd(energy)(x),
    "hessian": lambda x, w: func.hessian(energy)(x[0]).sum(0),
    "dual_level": tangent,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_gradient_flows_through_a_transform(name, route):
    def model(x, *weights):
        x, carry = x * 1.5, x + 1
        for weight in weights:
            x = x * 0.5 + TRANSFORMS[name](carry, weight) * 0.1
            x = filler(x + x.sin() * weight)
            carry = x.abs().add(1).log()
        return x

    weights = torch.randn(3, 4)
    assert_close(gradients(route(model), X, *weights), gradients(model, X, *weights))


SPARSE = {
    "embedding": lambda table, rows: F.embedding(rows, table, sparse=True),
    "bag": lambda table, rows: F.embedding_bag(rows[:, None], table, sparse=True, mode="sum"),
    "gather": lambda table, rows: table.gather(0, rows[:, None].expand(3, 4), sparse_grad=True),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_gradient(name, is_computed, route):
    def model(x, table):
        table = table.exp() * 2 if is_computed else table
        for _ in range(4):
            x = filler(x + SPARSE[name](table, rows))
        return x

    rows, table = torch.tensor([1, 2, 1]), torch.randn(5, 4)
    (got, (*_, sparse)), (want, (*_, expected)) = (
        gradients(run, X, table) for run in (route(model), model)
    )
    assert sparse.layout == expected.layout
    assert_close((got, sparse.to_dense()), (want, expected.to_dense()))


def observing():
    module = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()
    module.enable_observer()
    module.enable_fake_quant()
    return module


WRITES_WHAT_IT_SAVES = {
    "batch_norm": lambda: nn.BatchNorm1d(4),
    "instance_norm": lambda: nn.Sequential(
        nn.Unflatten(0, (1, 3)), nn.InstanceNorm1d(3, track_running_stats=True), nn.Flatten(0, 1)
    ),
    "rrelu": nn.RReLU,
    "rrelu_in_place": lambda: nn.RReLU(inplace=True),
    "observer": observing,
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "renormalised_rows": lambda: Rows(),
    "exp_in_place": lambda: Calling(torch.Tensor.exp_),
}


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Rows(nn.Embedding):
    def __init__(self):
        super().__init__(5, 4, max_norm=1.0)

    def forward(self, x):
        return x * super().forward(torch.tensor([0, 3, 1]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", WRITES_WHAT_IT_SAVES)
def test_each_layer_calls_one_module_that_writes_what_it_saves(name, route):
    def step(wrap):
        def model(x):
            for _ in range(4):
                x = filler(module(x * 0.5).tanh())
            return x

        torch.manual_seed(0)
        module = WRITES_WHAT_IT_SAVES[name]()
        return gradients(wrap(model), X), module.state_dict(), [p.grad for p in module.parameters()]

    assert_close(step(route), step(lambda model: model), atol=1e-4, rtol=1e-4)


def hooks_that_scale(factor):
    """They do not undo each other, so a gradient shows which were compiled in."""
    graphs = (torch.fx.symbolic_trace(it) for it in (lambda x: x * factor, lambda x: x + 0))
    return torch.autograd.graph.saved_tensors_hooks(*graphs)


def test_hooks_that_are_graphs_are_compiled_in_and_told_apart(tmp_path, monkeypatch):
    def model(x):
        for _ in range(4):
            x = x.sin() + x
        return x

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch.compiler.config.patch(force_disable_caches=False):
        for factor in (2.0, 3.0):
            torch._dynamo.reset()
            with hooks_that_scale(factor):
                got, want = (gradients(it, X) for it in (through_backend(model, "inductor"), model))
            assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("use", ["expand_as", "view_as", "reshape_as", "type_as", "to"])
def test_a_result_that_only_lends_its_sizes_makes_no_nan(use, route):
    def model(x):
        size = x.abs().sqrt()
        for _ in range(4):
            x, size = filler(getattr(x, use)(size)), (x * 0).abs().sqrt()
        return x

    assert_close(gradients(route(model), X), gradients(model, X))

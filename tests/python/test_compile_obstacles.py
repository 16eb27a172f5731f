"""What runs beneath an obstacle or a checkpoint agrees with what runs compiled."""

import functools

import pytest
import torch
from compiling import Counting
from torch import nn
from torch.utils.checkpoint import checkpoint

import refold

pytestmark = pytest.mark.filterwarnings("ignore:refold (runs|leaves)")


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(self.linear(x))


class Branching(Dropping):
    def forward(self, x):
        return super().forward(x) if x.sum() < 1e9 else x


@pytest.fixture
def _cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(("kind", "limit"), [(Branching, 8), (Dropping, 1)])
def test_both_runs_of_a_reentrant_checkpoint_draw_alike(kind, limit):
    model = kind()
    compiled = refold.compile(model, recompile_limit=limit)
    for _ in range(2):
        model.zero_grad()
        result = checkpoint(compiled, torch.randn(4, 8, requires_grad=True), use_reentrant=True)
        result.sum().backward()
        assert torch.equal(model.linear.bias.grad, (result != 0).sum(0) * 2.0)


@pytest.mark.usefixtures("_cold_cache")
@torch.no_grad()
def test_a_seed_gives_the_same_draws_before_the_kernels_are_built():
    compiled, x, results = refold.compile(Branching()), torch.ones(13, 8), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(compiled(x) == 0)
    assert torch.equal(*results)


class Leaf(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.weight, self.then = nn.Parameter(torch.eye(8)), forward

    def forward(self, x):
        return self.then(x @ self.weight) if x.sum() < 1e9 else x


@pytest.mark.parametrize("has_obstacle", [True, False])
def test_two_sizes_in_checkpoints_before_one_backward_pass(has_obstacle):
    def softmax(x):
        return x.sin().view(x.shape[0], 2, 4).softmax(-1).flatten(1).cos()

    module = Leaf(softmax) if has_obstacle else softmax
    batches, gradients = [torch.randn(rows, 8, requires_grad=True) for rows in (4, 6)], []
    for run in (module, refold.compile(module, inner="aot_eager")):
        total = sum(checkpoint(run, x, use_reentrant=False).square().sum() for x in batches)
        gradients.append(torch.autograd.grad(total, batches))
    torch.testing.assert_close(*gradients)


def test_a_memo_after_the_obstacle_keeps_its_entries():
    table = functools.cache(lambda size: torch.randn(size))
    compiled = refold.compile(Leaf(lambda x: x * table(8)), inner="aot_eager")
    assert torch.equal(compiled(torch.ones(8)), table(8))


def test_a_try_after_the_obstacle_still_catches():
    class Factor(nn.Module):
        def forward(self, x):
            x = x.nan_to_num() if x.isnan().any() else x
            try:
                return torch.linalg.cholesky(x)
            except RuntimeError:
                return x * 0

    assert not refold.compile(Factor(), inner="aot_eager")(-torch.eye(2)).any()


@pytest.mark.parametrize("recursive", [True, False])
def test_the_modules_that_a_disabled_function_calls(recursive):
    class Disabled(Dropping):
        forward = torch.compiler.disable(Dropping.forward, recursive)

    inner = Counting()
    refold.compile(nn.Sequential(nn.Tanh(), Disabled()), inner=inner)(torch.ones(2, 8))
    code = "".join(graph.code for graph in inner.graphs)
    assert "tanh" in code and ("linear" in code) != recursive


def test_children_are_compiled_under_a_default_device():
    model, inner = Branching(), Counting()

    def run(x):
        with torch.device("cpu"):
            return model(x)

    refold.compile(run, inner=inner)(torch.ones(2, 8))
    assert any("linear" in graph.code for graph in inner.graphs)
    assert not torch.overrides.has_torch_function((torch.ones(1),))

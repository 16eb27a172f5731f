import itertools

import models
import pytest
import torch
import torch.nn.functional as F
from models import Stack

import refold


@pytest.mark.parametrize("name", ["gpt2_layer_scaled", "bert", "t5", "vit", "resnet"])
def test_training_matches_eager(matches_eager, name):
    model, inputs = getattr(models, name)()
    calls = matches_eager(
        model.train(), *inputs, min_nodes=2 if name == "resnet" else 8, tolerance=1e-4
    )
    assert calls >= 3


@torch.compiler.allow_in_graph
def opaque(x, position):
    return x + position


def in_no_grad(block, h, x, i):
    with torch.set_grad_enabled(i != 2):
        scale = block["down"](h).exp().mul(0.1).add(1).sqrt()
    return h * scale


def under_autocast(block, h, x, i):
    with torch.autocast("cpu", enabled=i != 2):
        return block["down"](h).mul(0.1).add(1).abs().float()


def through_a_view(block, h, x, i):
    block["norm"].running_mean[:4].add_(h.detach()[0, :4])
    return h + block["norm"].running_mean


TRAPS = {
    "min_or_max": lambda b, h, x, i: h.clamp(max=0.1) if i == 2 else h.clamp(min=0.1),
    "alpha": lambda b, h, x, i: torch.add(h, x, alpha=2) if i == 2 else torch.add(h, x),
    "summed_dims": lambda b, h, x, i: h + h.sum((0, 1) if i == 2 else (0,)),
    "int_float_bool": lambda b, h, x, i: (h > 0) + (1, 1.0, True, 1)[i],
    "signed_zero": lambda b, h, x, i: torch.copysign(h, -0.0 if i == 2 else 0.0) + h,
    "nan": lambda b, h, x, i: torch.fmax(h, torch.full_like(h, float("nan"))),
    "float": lambda b, h, x, i: h * (0.25 if i == 2 else 0.5),
    "string": lambda b, h, x, i: F.gelu(h, approximate="tanh" if i == 2 else "none"),
    "dtype": lambda b, h, x, i: h.to(torch.bfloat16 if i == 2 else torch.float64),
    "tensor_constant": lambda b, h, x, i: h * torch.tensor([float(i)] * 8),
    "operator": lambda b, h, x, i: h.exp() if i == 2 else h.abs(),
    "same_operand_twice": lambda b, h, x, i: h * (h if i == 2 else x),
    "tuple_or_list_index": lambda b, h, x, i: h + (h[[0, 1]] if i == 2 else h[0, 1]).sum(),
    "random": lambda b, h, x, i: F.dropout(h, 0.5) + torch.rand_like(h),
    "running_statistics": lambda b, h, x, i: b["norm"](h),
    "in_place": lambda b, h, x, i: F.relu(h * 2, inplace=True),
    "write_through_a_view": through_a_view,
    "returns_a_view": lambda b, h, x, i: h + x.t().t(),
    "split": lambda b, h, x, i: torch.cat(h.chunk(2, -1)[::-1], -1),
    "unknown_callable": lambda b, h, x, i: opaque(h, i),
    "grad_mode": in_no_grad,
    "conjugate": lambda b, h, x, i: torch.fft.ifft(torch.fft.fft(h).conj() * 2).real * 1,
    "autocast": under_autocast,
}


@pytest.mark.parametrize("name", TRAPS)
def test_near_misses_match_eager(matches_eager, name):
    assert matches_eager(Stack(TRAPS[name]), torch.randn(5, 8, requires_grad=True)) >= 3


class Logged(Stack):
    """Each block also gives a norm that is reported and never trained."""

    def forward(self, x):
        norms = []
        for block in self.blocks:
            x = (x @ block["up"].weight).sin().mul(2).tanh().neg().sin()
            norms.append(x.pow(2).sum(1).sqrt())
        return x, torch.stack(norms).detach()


def test_a_result_without_a_gradient_makes_no_nan(matches_eager, channel, split):
    padded = torch.cat([torch.randn(4, 8), torch.zeros(1, 8)]).requires_grad_()
    assert matches_eager(Logged(None), padded) >= 3
    assert ("gradient may be missing" in channel.text) != split


class Averaged(Stack):
    def forward(self, x):
        mean = self.blocks[0]["norm"].running_mean
        for block in self.blocks:
            x = block["up"](x - mean).sin().mul(2).tanh()
        with torch.no_grad():
            mean.lerp_(x[0], 0.1)
        return x


def test_an_operand_may_be_overwritten_after_its_calls(matches_eager):
    assert matches_eager(Averaged(None), torch.randn(5, 8, requires_grad=True)) == 4


def test_a_write_to_the_input_stays_outside_invoke_subgraph(matches_eager, channel, split):
    model = Stack(lambda b, h, x, i: h + x.mul_(0.5))
    assert matches_eager(model, torch.randn(5, 8), trains=False) >= 3
    assert ("writes to a tensor from outside the region" in channel.text) != split


def test_a_callable_of_the_users_is_watched_and_shared(matches_eager, channel):
    x = torch.randn(5, 8, requires_grad=True)
    assert matches_eager(Stack(lambda b, h, x, i: opaque(h, 1)), x) == 4
    assert "shrunk" not in channel.text


TURNS = itertools.cycle([torch.sin, torch.cos, torch.tanh, torch.erf])


@torch.compiler.allow_in_graph
def takes_turns(x):
    return next(TURNS)(x)


def test_a_callable_with_a_state_leaves_the_graph_whole(matches_eager, channel):
    assert matches_eager(Stack(lambda b, h, x, i: takes_turns(h)), torch.randn(5, 8)) == 0
    assert "takes_turns does different things to equal arguments" in channel.text


@torch.compiler.allow_in_graph
def hooked(x):
    x.register_hook(lambda gradient: gradient * 2)
    return x * 1


def test_what_cannot_be_watched_stays_in_the_caller(matches_eager, channel):
    matches_eager(Stack(lambda b, h, x, i: hooked(h)), torch.randn(5, 8), inner="eager")
    assert "reused body" not in channel.text
    assert "hooked" in channel.text


def test_an_eager_backward_does_not_draw_again(matches_eager):
    assert (
        matches_eager(Stack(TRAPS["random"]), torch.randn(5, 8, requires_grad=True), inner="eager")
        == 4
    )


@pytest.mark.parametrize("trains", [False, True])
def test_dynamic_shapes(matches_eager, trains):
    model, inputs = models.llama()
    assert matches_eager(model, *inputs, dynamic=True, trains=trains, tolerance=1e-4) >= 4


def test_under_ambient_autocast(matches_eager):
    with torch.autocast("cpu"):
        assert matches_eager(Stack(lambda b, h, x, i: h), torch.randn(5, 8), tolerance=2e-2) >= 3


def test_across_a_graph_break(matches_eager):
    class Two(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Stack(TRAPS["nan"]), Stack(TRAPS["split"])

        def forward(self, x):
            x = self.first(x)
            torch._dynamo.graph_break()
            return self.second(x)

    assert matches_eager(Two(), torch.randn(5, 8, requires_grad=True)) == 8


def test_a_graph_with_nothing_to_fold_is_untouched():
    seen = []

    def inner(module, inputs, **options):
        seen.append((module.code, options))
        return module.forward

    for backend in (inner, refold.backend(inner, split=False)):
        torch._dynamo.reset()
        torch.compile(lambda x: x.sin().cos(), backend=backend, options={"a": 1})(torch.ones(2))
    assert seen[0] == seen[1]


def test_training_with_inductor_leaves_its_settings_alone(matches_eager):
    model, x = Stack(lambda b, h, x, i: h), torch.randn(5, 8, requires_grad=True)
    assert matches_eager(model, x, inner="inductor", tolerance=1e-4) == 4
    assert torch._inductor.config.allow_buffer_reuse
    assert torch._functorch.config.donated_buffer


@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
def test_backward_can_run_twice(inner, split):
    model = Stack(lambda b, h, x, i: h)
    loss = torch.compile(model, backend=refold.backend(inner, min_nodes=4, split=split))(
        torch.randn(5, 8)
    ).sum()
    loss.backward(retain_graph=True)
    once = model.blocks[0]["up"].weight.grad.clone()
    loss.backward()
    torch.testing.assert_close(model.blocks[0]["up"].weight.grad, 2 * once)


def test_the_registered_backend_passes_options_to_inductor():
    compiled = torch.compile(lambda x: x + 1, backend="refold", options={"no_such_option": True})
    with pytest.raises(Exception, match="no_such_option"):
        compiled(torch.ones(2))


def test_equal_backends_compile_once():
    compiles = []

    def inner(module, inputs):
        compiles.append(module)
        return module.forward

    def function(x):
        return x.sin()

    for min_nodes in (4, 4, 4, 5):
        torch.compile(function, backend=refold.backend(inner, min_nodes=min_nodes, split=False))(
            torch.ones(2)
        )
    assert len(compiles) == 2

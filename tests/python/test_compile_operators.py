"""The backward formula of a custom operator: traced under guards, or left to autograd."""

import pytest
import torch
from compiling import agree, with_middle
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import refold

STATE = {}


@torch.library.custom_op("refold_tests::mix", mutates_args=())
def mix(
    x: Tensor, weights: list[Tensor], gain: float = 1.0, *, shift: int = 0
) -> tuple[Tensor, Tensor]:
    return x @ weights[0] * gain + shift, x.abs().amax()


def keep_for_mix(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(inputs[0], inputs[1][0])
    ctx.gain = inputs[2] * STATE.get("in setup", 1) + keyword_only_inputs["shift"]
    ctx.mark_non_differentiable(output[1])


def mix_backward(ctx, gradient, _):
    x, weight = ctx.saved_tensors
    gradient = gradient * ctx.gain * STATE.get("in backward", 1)
    if "largest" in STATE:
        STATE["largest"] = torch.maximum(STATE["largest"], gradient.abs().max())
    is_skipped = STATE.get("skips zeros") and not gradient.any()
    for_weight = x.T @ gradient if ctx.needs_input_grad[1][0] and not is_skipped else None
    return gradient @ weight.T, [for_weight, None], None


mix.register_fake(lambda x, *_, **__: (torch.empty_like(x), x.new_empty(())))
mix.register_autograd(mix_backward, setup_context=keep_for_mix)
mix.register_autocast("cpu", torch.bfloat16)


@pytest.fixture(autouse=True)
def _without_state():
    STATE.clear()


def with_mix(layer, hidden):
    return mix(hidden, [layer.up.weight.T, layer.up.bias], 2.0)[0].float()


def under_autocast(layer, hidden):
    with torch.autocast("cpu"):
        return with_mix(layer, hidden)


USES = {
    "plain": with_mix,
    "keywords": lambda m, h: torch.ops.refold_tests.mix(
        gain=3.0, weights=[m.up.weight, h], x=h, shift=1
    )[0],
    "autocast": under_autocast,
    "checkpoint": lambda *given: checkpoint(with_mix, *given, use_reentrant=False),
    "no gradient for the weight": lambda m, h: mix(h, [m.up.weight.detach(), h], 2.0)[0],
}


@pytest.mark.parametrize(
    ("use", "inner"), [*((it, "aot_eager") for it in USES), ("plain", "inductor")]
)
def test_gradients_are_eagers(use, inner, channel):
    model = with_middle(USES[use])
    assert agree(model, torch.randn(5, 8), inner=inner, tolerance=1e-4, fullgraph=True) == []
    assert "reused body" in channel.text and "left whole" not in channel.text


@pytest.mark.parametrize("place", ["in setup", "in backward"])
def test_what_the_formula_reads_is_guarded(place):
    compiled = refold.compile(lambda x, w: mix(x, [w, w], 2.0), fullgraph=True)
    for STATE[place] in (1, 5):
        x = torch.ones(2, 2, requires_grad=True)
        result, largest = compiled(x, torch.eye(2))
        result.sum().backward()
        assert x.grad.unique().item() == 2 * STATE[place] and not largest.requires_grad


def test_the_formula_of_an_operator_from_a_library_is_guarded():
    name = "refold_tests::reverse"
    torch.library.define(name, "(Tensor[] xs) -> Tensor")
    torch.library.impl(name, "CompositeExplicitAutograd", lambda xs: xs[0].clone())
    torch.library.register_autograd(name, lambda _, gradient: [gradient * -STATE["strength"]])
    reverse = torch.ops.refold_tests.reverse
    compiled = refold.compile(lambda x: reverse([x]).sum(), inner="aot_eager", fullgraph=True)
    for STATE["strength"] in (0.1, 0.2, 0.3):
        x = torch.ones((), requires_grad=True)
        assert torch.autograd.grad(compiled(x), x)[0] == -STATE["strength"]


def test_a_formula_that_needs_data_stays_local():
    STATE["skips zeros"] = True
    (warning,) = agree(with_middle(with_mix), torch.randn(5, 8))
    assert "in the backward formula of refold_tests::mix" in warning and "the rest" in warning


@pytest.mark.filterwarnings("ignore:refold runs")
def test_a_formula_that_needs_data_may_give_no_gradient():
    STATE.update({"skips zeros": True, "in setup": 0})
    x, weight = torch.ones(2, 2), torch.eye(2, requires_grad=True)
    result = refold.compile(lambda x: mix(x, [weight, x], 2.0)[0])(x)
    STATE["in setup"] = 1
    result.div_(4).sum().backward()
    assert weight.grad is None


def test_a_formula_that_writes_does_so_for_real():
    STATE["largest"] = torch.zeros(())
    with pytest.warns(UserWarning, match="backward formula"):
        result = refold.compile(lambda x: mix(x, [x, x], 3.0)[0])(torch.eye(2, requires_grad=True))
    assert STATE["largest"] == 0
    result.sum().backward()
    assert type(STATE["largest"]) is Tensor and STATE["largest"] == 3


def test_an_operator_without_a_formula_fails_only_in_the_backward_pass():
    double = torch.library.custom_op(
        "refold_tests::double", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    double.register_fake(torch.empty_like)
    compiled = refold.compile(lambda x: double(x).sum(), inner="aot_eager")
    with pytest.warns(UserWarning, match="Register one"):
        total = compiled(torch.ones(3, requires_grad=True))
    assert total == 6
    with pytest.raises(RuntimeError, match="no autograd formula"):
        total.backward()

"""A custom operator whose backward pass loops over data is compiled with the rest."""

import pytest
import torch
from compiling import agree, with_middle
from torch.utils.checkpoint import checkpoint

import refold

FORWARD_RUNS = []


@torch.library.custom_op(
    "refold_tests::ragged", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def ragged(
    x: torch.Tensor, weight: torch.Tensor, ends: list[torch.Tensor], gain: float
) -> tuple[torch.Tensor, torch.Tensor]:
    FORWARD_RUNS.append(None)
    noise = torch.rand_like(x)
    return torch.cat([x[: ends[0]] @ weight * gain, x[ends[0] :]]) * noise, noise


def keep_for_ragged(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.end, ctx.gain = inputs[2][0], inputs[3]
    ctx.mark_non_differentiable(output[1])


def ragged_backward(ctx, gradient, _):
    x, weight, noise = ctx.saved_tensors
    end, gradient = ctx.end.item(), gradient * noise
    if end == 0:
        return gradient, None, [None], None
    first = gradient[:end] * ctx.gain
    return torch.cat([first @ weight.T, gradient[end:]]), x[:end].T @ first, [None], None


ragged.register_fake(lambda x, *_, **__: (torch.empty_like(x), torch.empty_like(x)))
ragged.register_autograd(ragged_backward, setup_context=keep_for_ragged)
ragged.register_autocast("cpu", torch.bfloat16)


def with_ragged(layer, hidden):
    ends = [(hidden[:, 0] > 0).sum()]
    return torch.ops.refold_tests.ragged(hidden, layer.up.weight.T, ends, gain=2.0)[0].float()


def under_autocast(layer, hidden):
    with torch.autocast("cpu"):
        return with_ragged(layer, hidden)


USES = {
    "plain": with_ragged,
    "autocast": under_autocast,
    "checkpoint": lambda *given: checkpoint(with_ragged, *given, use_reentrant=False),
    "no gradient for the weight": lambda m, h: ragged(
        h, m.up.weight, [h.new_zeros(()).long()], gain=1.0
    )[0],
}


@pytest.mark.parametrize(
    ("use", "inner"),
    [*((it, "aot_eager") for it in USES), ("plain", "eager"), ("plain", "inductor")],
)
def test_gradients_are_eagers(use, inner, channel):
    model = with_middle(USES[use])
    assert agree(model, torch.randn(5, 8), inner=inner, tolerance=1e-4, fullgraph=True) == []
    assert "reused body" in channel.text and "left whole" not in channel.text


def test_the_forward_pass_runs_once_at_any_size():
    model = with_middle(with_ragged)
    compiled = refold.compile(model, inner="aot_eager", fullgraph=True, dynamic=True)
    for rows in (5, 7):
        FORWARD_RUNS.clear()
        compiled(torch.randn(rows, 8)).sum().backward()
        assert len(FORWARD_RUNS) == len(model.layers)


@pytest.mark.filterwarnings("error")
def test_an_operator_without_a_formula_fails_only_in_the_backward_pass():
    double = torch.library.custom_op(
        "refold_tests::double", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    double.register_fake(torch.empty_like)
    compiled = refold.compile(lambda x: double(x).sum(), inner="aot_eager", fullgraph=True)
    total = compiled(torch.ones(3, requires_grad=True))
    assert total == 6
    with pytest.raises(RuntimeError, match="no autograd formula"):
        total.backward()

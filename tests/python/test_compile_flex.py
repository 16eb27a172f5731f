"""Flex attention through `refold.compile`'s own tracer."""

from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

import refold

HEADS, WIDTH = 2, 16


class Attention(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.project = nn.Linear(HEADS * WIDTH, 3 * HEADS * WIDTH)
        self.slopes, self.shift = nn.Buffer(torch.rand(HEADS)), shift

    def score(self, score, _batch, head, query, key):
        return (score + self.slopes[head] * (key - query + self.shift)).tanh()

    def forward(self, x, mask):
        parts = self.project(x).unflatten(2, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
        attended = flex.flex_attention(*parts.unbind(), self.score, mask)
        return x + attended.transpose(1, 2).flatten(2).sin().cos().mul(2).tanh().neg().erf()


class Model(nn.Module):
    def __init__(self, shifts=(0, 0, 0, 0)):
        super().__init__()
        self.layers = nn.ModuleList(map(Attention, shifts))

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, mask)
        return x


def within_documents(*lengths):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))

    def mask(_batch, _head, query, key):
        return (query >= key) & (document[query] == document[key])

    return flex.create_block_mask(mask, None, None, sum(lengths), sum(lengths), "cpu")


def compiled(model, inner="aot_eager"):
    return refold.compile(model, inner=inner, fullgraph=True)


def inputs(*lengths):
    return torch.randn(3, sum(lengths), HEADS * WIDTH), within_documents(*lengths)


@torch.no_grad()
def test_layers_share_a_body_and_a_new_mask_is_no_compile():
    model = Model()
    run, calls = compiled(model), [inputs(4, 6), inputs(7, 3), inputs(5, 8), inputs(2, 9)]
    want = [model(*it) for it in calls]
    with refold.record() as reports:
        assert_close([run(*it) for it in calls], want)
    assert len(reports) == 2
    assert [max(body.calls for body in it.bodies) for it in reports] == [4, 4]


@torch.no_grad()
def test_layers_whose_functions_differ_stay_apart():
    model, given = Model((0, 0, 5, 0)), inputs(4, 6)
    assert_close(compiled(model)(*given), model(*given))


@pytest.mark.parametrize("uses_autocast", [False, True])
def test_gradients(uses_autocast):
    """PyTorch has a backward pass for every device, and offers it only for some."""
    model, given = Model((0, 0)), inputs(4, 6)

    def gradients(run):
        with torch.autocast("cpu", enabled=uses_autocast):
            output = run(*given)
        return output, torch.autograd.grad(output.sum(), [*model.parameters()])

    with mock.patch.object(flex, "_validate_device", lambda *_: None):
        assert_close(gradients(compiled(model)), gradients(model), rtol=0.02, atol=0.02)


@torch.no_grad()
def test_a_model_that_makes_its_own_mask():
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 50}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=3, attn_implementation="flex_attention")
    model, tokens = hf.LlamaModel(config).eval(), torch.randint(50, (2, 9))
    padding = torch.ones_like(tokens)
    padding[0, 6:] = 0
    got = compiled(model)(tokens, padding).last_hidden_state
    model.set_attn_implementation("eager")
    assert_close(got, model(tokens, padding).last_hidden_state)

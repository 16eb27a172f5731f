"""Narrow real architectures, and the check that refold's backend runs them as eager does."""

import contextlib
from unittest import mock

import torch
import transformers as hf
from torch import fx
from torch._dynamo.backends import common
from torch.utils._pytree import tree_leaves

import refold

INNER = "inductor"
# Weights of the usual size would leave a narrow layer with next to no effect on the output.
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 50,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}


def llama(**overrides):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"use_cache": False} | overrides))


def tokens(batch=3, length=7):
    return torch.randint(3, 50, (batch, length), generator=torch.Generator().manual_seed(length))


def gradients(model):
    """Takes them away from the model, so that the next step starts without any."""
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return found


def train(model, compiled, batches):
    """Each step's output and gradients, and the buffers at the end."""
    seen = []
    for batch in batches:
        output = compiled(**batch)[0]
        (output * torch.arange(output.numel()).cos().view(output.shape)).sum().backward()
        seen.append((output.detach(), gradients(model)))
    return seen, list(model.buffers())


def _calls(module):
    graphs = (m.graph for m in module.modules() if isinstance(m, fx.GraphModule))
    return sum(node.op.startswith("call_") for graph in graphs for node in graph.nodes)


@contextlib.contextmanager
def _counted(backend):
    """The backend, with counts of the calls that Dynamo gives it and that it has compiled."""
    counts = {"traced": 0, "compiled": 0}
    compile_with_autograd = common.aot_module_simplified

    def outer(module, inputs, **options):
        counts["traced"] += _calls(module)
        return backend(module, inputs, **options)

    # Every graph that Inductor is given comes through here, even if the disk cache has it.
    def inner(module, *arguments, **options):
        counts["compiled"] += _calls(module)
        return compile_with_autograd(module, *arguments, **options)

    with mock.patch.object(common, "aot_module_simplified", inner):
        yield outer, counts


def assert_close(got, want, tolerance):
    """The tolerance is relative to the largest element of each tensor."""
    for mine, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(theirs, torch.Tensor) and theirs.is_floating_point():
            limit = tolerance * max(theirs.abs().max().item(), 0.1)
            torch.testing.assert_close(mine, theirs, rtol=0, atol=limit)
        else:
            torch.testing.assert_close(mine, theirs)


def check(scenario, *, at_most, tolerance=1e-3, split=True, min_nodes=16, peer=None, **options):
    """Compares what `scenario(compile)` returns with the backend, and eagerly or with `peer`.

    Inductor must be given at most the share `at_most` of the calls that Dynamo traced.
    """
    torch.manual_seed(0)
    want = scenario(peer or (lambda function: function))
    torch._dynamo.reset()
    torch.manual_seed(0)
    with _counted(refold.backend(INNER, min_nodes=min_nodes, split=split)) as (backend, counts):
        got = scenario(lambda function: torch.compile(function, backend=backend, **options))
    assert_close(got, want, tolerance)
    assert counts["traced"] / 20 < counts["compiled"] <= counts["traced"] * at_most, counts

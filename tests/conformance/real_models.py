"""Narrow real architectures, and the check that refold compiles them to what eager does."""

import contextlib
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import fx
from torch._dynamo.backends import common
from torch.utils._pytree import tree_leaves

import refold

INNER = "inductor"
BOTH_WAYS = pytest.mark.parametrize("route", ["compile", "functions"])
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


def _through_backend(scenario, split, min_nodes, options):
    with _counted(refold.backend(INNER, min_nodes=min_nodes, split=split)) as (backend, counts):
        return scenario(lambda it: torch.compile(it, backend=backend, **options)), counts


def _through_compile(scenario, min_nodes, options):
    with mock.patch("refold._compile.lowering._MIN_NODES", min_nodes), refold.record() as reports:
        got = scenario(lambda it: refold.compile(it, inner=INNER, **options))
    parts = [part for report in reports for part in report.parts]
    return got, {
        "traced": sum(report.nodes for report in reports),
        "compiled": sum(part.nodes for part in parts if part.origin != "earlier graph"),
    }


def check(scenario, route, *, at_most, tolerance=1e-3, min_nodes=16, peer=None, **options):
    """Compares what `scenario(compile)` returns on this route, and eagerly or with `peer`.

    A route is `refold.compile`, or the backend with functions or with one graph. Inductor must be
    given at most the share `at_most` of the calls that were traced.
    """
    torch.manual_seed(0)
    want = scenario(peer or (lambda function: function))
    torch._dynamo.reset()
    torch.manual_seed(0)
    if route == "compile":
        got, counts = _through_compile(scenario, min_nodes, options)
    else:
        got, counts = _through_backend(scenario, route == "functions", min_nodes, options)
    assert_close(got, want, tolerance)
    assert counts["traced"] / 20 < counts["compiled"] <= counts["traced"] * at_most, counts

import copy
import logging

import pytest
import torch
from torch.utils._pytree import tree_leaves

import refold

# What PyTorch 2.11 cannot do itself, and the tests that need it.
_NOT_IN_2_11 = {
    "an eager backward pass through invoke_subgraph": (
        "test_a_folded_module_has_the_same_gradients",
        "test_a_result_without_a_gradient_gives_no_nan",
        "test_an_eager_backward_does_not_draw_again[one_graph]",
        "test_nor_does_one_of_a_scope_or_of_an_export_without_gradients",
    ),
    "an export of a derivative": (
        "test_a_program_in_which_pytorch_has_lost_a_value_is_refused",
        "test_no_call_lies_inside_a_forward_mode_derivative",
        "test_what_cannot_be_followed_goes_to_pytorch_with_one_warning",
    ),
    "uint64 in a file": ("test_integers_above_int64",),
    "an enum in a custom operator": ("test_enum_arguments_are_read_and_kept_apart",),
}


def pytest_runtest_setup(item):
    for lack, names in _NOT_IN_2_11.items() if torch.__version__ < "2.12" else ():
        if item.name.startswith(names):
            pytest.skip(f"PyTorch 2.11 lacks {lack}")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.compiler.config.patch(force_disable_caches=True):
        yield
    refold.set_logs("")


@pytest.fixture
def channel(caplog):
    refold.set_logs("hierarchical_compile")
    caplog.set_level(logging.INFO)
    return caplog


def observe(run, model, inputs, trains):
    """Outputs, gradients, buffers and inputs after one step."""
    inputs = copy.deepcopy(inputs)
    torch.manual_seed(1)
    with torch.set_grad_enabled(trains):
        outputs = [t for t in tree_leaves(run(*inputs)) if isinstance(t, torch.Tensor)]
    if trains:
        weights = torch.Generator().manual_seed(2)
        sum(
            (t * torch.randn(t.shape, generator=weights)).sum() for t in outputs if t.requires_grad
        ).backward()
    return outputs, [p.grad for p in model.parameters()], list(model.buffers()), inputs


@pytest.fixture(params=[False, True], ids=["one_graph", "functions"])
def split(request):
    return request.param


@pytest.fixture
def matches_eager(channel, split):
    """Compiles a copy of the model, compares it with eager, and returns the number of calls."""

    def check(
        model, *inputs, inner="aot_eager", trains=True, min_nodes=4, tolerance=1e-5, **options
    ):
        compiled_model = copy.deepcopy(model)
        backend = refold.backend(inner, min_nodes=min_nodes, split=split)
        compiled = torch.compile(compiled_model, backend=backend, **options)
        want = observe(model, model, inputs, trains)
        got = observe(compiled, compiled_model, inputs, trains)
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert "failed with" not in channel.text
        return channel.text.count("installed body") + channel.text.count("reused body")

    return check

"""What PyTorch's functions do without saying so, and what its compilers cannot take."""

import pytest
import torch
import torch.nn.functional as F
from models import Stack
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import refold

X = torch.linspace(-1, 1, 40).view(5, 8)


def pooled(block, h, x, i):
    pool = F.adaptive_max_pool1d if i == 2 else F.max_pool1d
    return h + pool(h[:, :4].contiguous(), 2).sum(1, keepdim=True) * pool(h[:, :2].clone(), 2).sum()


def inverted(block, h, x, i):
    weight = block["down"].weight
    return h @ torch.linalg.inv(weight @ weight.T + torch.eye(8))


def quantised(block, h, x, i):
    on, zero, norm = (
        torch.ones(1, dtype=torch.long),
        torch.zeros(1, dtype=torch.int32),
        block["norm"],
    )
    low, high, scale = norm.running_mean[:1], norm.running_var[:1], norm.running_var[1:2]
    return torch.fused_moving_avg_obs_fake_quant(h, on, on, low, high, scale, zero, 0.5, 0, 255, 0)


def with_inference_tensor(block, h, x, i):
    with torch.inference_mode():
        shift = block["norm"].running_var.sin()
    return h + shift


def with_math_attention(block, h, x, i):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(h[None], h[None], h[None])[0]


def reads_then_writes(block, h, x, i):
    h = h + (block["norm"].running_var * 2) * block["norm"].weight
    block["norm"].running_var.neg_()
    return h


def transposed_in_place(block, h, x, i):
    return (h * 2).t_().sin().t()


MIDDLES = {
    "two_functions_with_one_name": pooled,
    "checked_linear_algebra": inverted,
    "write_without_a_schema": quantised,
    "inference_tensor": with_inference_tensor,
    "attention_kernel": with_math_attention,
    "metadata_in_place": transposed_in_place,
    "checkpoint": lambda b, h, x, i: checkpoint(
        torch.cos if i == 2 else torch.sin, h, use_reentrant=False
    ),
    "vmap": lambda b, h, x, i: torch.vmap(lambda row: row.cumsum(0) * 2)(h),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_training_matches_eager(matches_eager, name):
    assert matches_eager(Stack(MIDDLES[name]), X, tolerance=1e-4) >= 3


@pytest.mark.parametrize("split", [True])
def test_a_buffer_that_is_read_and_then_written_keeps_its_gradient(matches_eager):
    assert matches_eager(Stack(reads_then_writes), X.clone().requires_grad_()) == 4


def test_a_gradient_taken_inside_the_graph(matches_eager, channel):
    class Force(Stack):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        matches_eager(Force(lambda b, h, x, i: h), X.clone().requires_grad_())
    assert "reused body" not in channel.text


OFFSET_VIEWS = {
    "slice": lambda t: t[:, 8:],
    "select": lambda t: t[1],
    "split": lambda t: t.split(8, 1)[1],
    "unbind": lambda t: t.unbind(0)[2],
    "diagonal": lambda t: t.diagonal(1),
    "as_strided": lambda t: t.as_strided((2,), (3,), 1),
    "imag": lambda t: torch.complex(t, t).imag,
}


@pytest.mark.parametrize("view", OFFSET_VIEWS)
def test_invoke_subgraph_returns_no_offset(view):
    class Views(torch.nn.Module):
        def forward(self, x):
            kept = []
            for _ in range(3):
                x = x.sin().cos().tanh().neg().exp()
                kept.append(OFFSET_VIEWS[view](x.repeat(1, 2)))
            return [item + 1 for item in kept]

    def offsets(module):
        calls = module.graph.find_nodes(
            op="call_function", target=torch.ops.higher_order.invoke_subgraph
        )
        results = [node.meta.get("val") or node.meta["example_value"] for node in calls]
        return [result.storage_offset() for call in results for result in call]

    given = []
    backend = refold.backend(
        lambda module, _: given.append(module) or module.forward, min_nodes=4, split=False
    )
    torch.compile(Views(), backend=backend)(X)
    for module in (given[0], refold.fold(torch.export.export(Views(), (X,))).graph_module):
        assert len(offsets(module)) >= 3
        assert set(offsets(module)) == {0}


class Identities(torch.nn.Module):
    """What repeats ends with results that Inductor reduces to another, or to an operand."""

    def forward(self, x, *weights):
        kept = []
        for weight, own in zip(weights, (torch.sin, torch.cos, torch.tanh), strict=True):
            y = x @ weight @ weight @ weight @ weight @ weight @ weight
            twins = [y * 1, (torch.zeros_like(y).neg() + y).view(-1), x / 1.0]
            first = own(y) @ weight
            kept += [own(twins[0]) @ first.t(), own(twins[1]), own(twins[2]) @ first.t(), x.exp()]
            x = own(first)
        return kept


@pytest.mark.parametrize("route", ["one graph", "export"])
def test_a_result_that_inductor_reduces_to_another_is_not_written_over(route):
    model, inputs = Identities(), (X, *(torch.randn(8, 8) / 3 for _ in range(3)))
    with refold.record() as reports, torch.no_grad():
        if route == "export":
            folded = refold.fold(torch.export.export(model, inputs), min_nodes=4)
            compiled = torch._inductor.compile(folded.graph_module, list(inputs))
        else:
            compiled = torch.compile(model, backend=refold.backend(min_nodes=4, split=False))
        got = compiled(X.clone(), *inputs[1:])
    torch.testing.assert_close(list(got), model(*inputs), rtol=1e-4, atol=1e-4)
    assert reports[0].bodies


@pytest.mark.parametrize(
    ("setting", "trains", "reason"),
    [
        ("cpp_wrapper", False, "the C++ wrapper refuses invoke_subgraph"),
        ("freezing", False, "freezing needs each weight as a constant"),
        ("fallback_random", True, "would not keep the calls in eager's order"),
    ],
)
@pytest.mark.parametrize("split", [False])
def test_inductors_settings_restrict_one_graph(matches_eager, channel, setting, trains, reason):
    model = Stack(lambda b, h, x, i: F.dropout(h, 0.5))
    with torch._inductor.config.patch({setting: True}):
        matches_eager(model, X, trains=trains)
    assert reason in channel.text


@torch.library.custom_op("hazards::bump", mutates_args=("counter",))
def bump(x: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    return x + counter.add_(1)


bump.register_fake(lambda x, counter: torch.empty_like(x))


@torch.library.custom_op("hazards::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def test_a_custom_operators_schema_is_trusted(tmp_path):
    def reasons(program, **options):
        return [refusal.reason for refusal in refold.analyze(program, **options).refusals]

    writes = Stack(lambda b, h, x, i: bump(h, b["norm"].running_mean))
    assert reasons(torch.export.export(writes, (X,))) == ["writes_input"]
    program = torch.export.export(Stack(lambda b, h, x, i: twice(h)), (X,))
    assert reasons(program) == []
    # A file has no schemas.
    torch.export.save(program, tmp_path / "model.pt2")
    assert reasons(tmp_path / "model.pt2") == ["unknown_operator"]
    for name in ("hazards::twice", "hazards.twice", "hazards.twice.default"):
        assert reasons(tmp_path / "model.pt2", pure=name) == []

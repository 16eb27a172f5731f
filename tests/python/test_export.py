"""`refold.export` gives what `torch.export.export` gives, and does what eager does."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from tracing import Around, Stack, assert_as_eager, calls, export, observe, reloaded, rows

import refold

ANY_ROWS = (({0: Dim.DYNAMIC},),)


@torch.library.custom_op("refold_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor, times: int = 2) -> torch.Tensor:
    return x.repeat(times, 1)


@torch.library.custom_op("refold_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@torch.library.custom_op("refold_tests::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


doubled.register_fake(lambda x, times=2: x.new_empty(times * x.size(0), x.size(1)))
positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.no_grad():
            two = torch.full((), 2.0)
        return x * two


def scopes(m, x):
    total = x.sum(0)
    with torch.no_grad():
        a = m.layer(x).sum(0) + total
        with torch.autocast("cpu", torch.bfloat16):
            b = m.layer(a)
            with torch.autocast("cpu", enabled=False):
                c = m.layer(x)
        m.total.add_(1)
    return a, b, c, m.layer(c)


def sizes_from_data(m, x):
    kept, count = x[x[:, 0] > 0], (x > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count < 100)
    return m.layer(kept), torch.ones(count + 1), x.nonzero()[:, 0], count


def assigns_buffers(m, x):
    before = m.total
    m.total, m.inner.total = m.inner.total + x.sum(0), m.total
    return before, m.total * x


def writes_in_place(m, x):
    x[:, 0].mul_(2)
    m.total[1:] += x[0, 1:]
    bump(m.inner.total)
    return x.t().clone().t_().unsqueeze_(0) + m.total


def loop(m, x):
    def step(i, y):
        return i + 1, m.layer(y)

    return torch.while_loop(lambda i, y: i < 3, step, (torch.tensor(0), x))


compiled = torch.compile(lambda x: x.sin(), backend="eager")
region = torch.compiler.nested_compile_region(lambda x, weight: (x @ weight).sin())

LIKE_PYTORCH = {
    "scopes": scopes,
    "sizes from data": sizes_from_data,
    "writes in place": writes_in_place,
    "constants": lambda m, x: x * torch.tensor([1.0, 2, 3]) + torch.from_numpy(numpy.ones(3, "f")),
    "a literal that Python reads": lambda m, x: x * int(torch.tensor(2) + 1),
    "indexing": lambda m, x: (
        x[:, None],
        x[: x.size(0) - 1, ..., 1],
        x[[0, 1]],
        x[torch.tensor(1)],
    ),
    "arithmetic on sizes": lambda m, x: x.view(-1)[:: x.size(1)] / math.pow(x.size(0) * 2, 2),
    "min and max": lambda m, x: (
        x[: min(x.size(0), 5)],
        torch.tensor([x.size(0)]),
    ),
    "no rule": lambda m, x: (torch.linalg.svdvals(x), doubled(x), doubled(x, 3), positives(x)),
    "vmap": lambda m, x: torch.vmap(lambda a, b: a * b + a)(x, x.sin()),
    "an autograd function": lambda m, x: m.layer(Doubling.apply(m.layer(x))),
    "random": lambda m, x: F.dropout(x, 0.5) + torch.rand_like(x),
    "complex": lambda m, x: torch.view_as_real((torch.complex(x, x).conj() * 1j).resolve_conj()),
    "nested results": lambda m, x: {"same": x, "parts": [*x.chunk(3, 1), 3, None], "n": x.size(0)},
}
LIKE_EAGER = {
    "max of tensors": lambda m, x: max(x[0, 0], (x[0, 1] / 0) * 0) + min(x[0, 0], 0.5),
    "assigned buffers": assigns_buffers,
    "a write through data": lambda m, x: m.layer(x) + m.layer.bias.data.mul_(0.5),
    "reductions under vmap": lambda m, x: torch.vmap(
        lambda row: (row * row.sum()).cumsum(0), out_dims=1
    )(x),
    "indices under vmap": lambda m, x: torch.vmap(lambda i: x[i])(torch.arange(2)),
    "a compiled function": lambda m, x: compiled(x),
    "cond": lambda m, x: torch.cond(x.sum() > 0, m.layer, lambda y: y * m.total, (x,)),
    "cond on a size": lambda m, x: torch.cond(x.size(0) > 5, lambda: x + 1, lambda: x[1:] * 2),
    "while_loop": loop,
    "a list of numbers": lambda m, x: sum(x * n for n in (x[0] > 0).long().tolist()),
    "marked regions": lambda m, x: region(region(x, m.layer.weight), m.layer.weight),
}


@pytest.mark.parametrize("shapes", [None, ANY_ROWS], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", LIKE_PYTORCH)
def test_is_what_pytorch_exports(name, shapes):
    module, x = Around(LIKE_PYTORCH[name]), rows()
    ours = export(module, x, dynamic_shapes=shapes)
    theirs = torch.export.export(module, (x,), dynamic_shapes=shapes)
    assert calls(ours) == calls(theirs)
    assert ours.graph_signature.input_specs == theirs.graph_signature.input_specs
    assert ours.call_spec == theirs.call_spec
    for sample in [x, rows(7)] if shapes else [x]:
        assert_as_eager(ours, module, sample)
    if name != "vmap":
        assert_as_eager(reloaded(ours), module, x)


@pytest.mark.parametrize("name", LIKE_EAGER)
def test_does_as_eager(name):
    module, x = Around(LIKE_EAGER[name]), rows()
    program = export(module, x, dynamic_shapes=ANY_ROWS)
    for sample in (x, -x, rows(7)):
        assert_as_eager(program, module, sample)
    if "vmap" not in name:
        assert_as_eager(reloaded(program), module, x)


@pytest.mark.parametrize(
    "name",
    [
        "scopes",
        "sizes from data",
        "no rule",
        "cond",
        "cond on a size",
        "while_loop",
        "marked regions",
    ],
)
def test_can_be_lowered(name):
    module = Around((LIKE_PYTORCH | LIKE_EAGER)[name])
    lowered = export(module, rows(), dynamic_shapes=ANY_ROWS).run_decompositions()
    x = rows(7)
    torch.testing.assert_close(observe(lowered.module(), (x,)), observe(module, (x,)))


def test_a_check_on_data_is_made_when_the_program_runs():
    program = export(Around(sizes_from_data), rows(), dynamic_shapes=ANY_ROWS).module()
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        program(torch.ones(40, 3))


def test_nested_and_keyword_inputs():
    module = Around(
        lambda m, xs, *, scale, mode: {"y": xs[0] * scale + xs[1]["b"], "mode": len(mode)}
    )
    args, kwargs = ([rows(), {"b": rows()}],), {"mode": "fast", "scale": 2.5}
    ours, theirs = (f(module, args, kwargs) for f in (refold.export, torch.export.export))
    assert ours.graph_signature.input_specs == theirs.graph_signature.input_specs
    assert ours.module_call_graph == theirs.module_call_graph
    torch.testing.assert_close(ours.module()(*args, **kwargs), module(*args, **kwargs))
    with pytest.raises(AssertionError, match="scale"):
        ours.module()(*args, mode="fast", scale=3.0)


def test_one_example_for_two_arguments_makes_two_inputs():
    t = torch.ones(())
    program = export(Around(lambda m, a, b: 10 * a + b), t, t)
    assert program.module()(torch.tensor(1.0), torch.tensor(2.0)) == 12


def test_tied_weights_hooks_and_parametrizations():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))
    module[1].weight = module[0].weight
    module[1].register_forward_hook(lambda _, inputs, y: y + inputs[0])
    nn.utils.parametrizations.weight_norm(module[2])
    module.append(module[0])
    x = rows()
    ours, theirs = export(module, x), torch.export.export(module, (x,))
    assert [call[0] for call in calls(ours)] == [call[0] for call in calls(theirs)]
    assert ours.graph_signature.input_specs == theirs.graph_signature.input_specs
    assert ours.state_dict["1.weight"] is module[0].weight
    assert_as_eager(ours, module, x)


def test_a_model_on_meta():
    with torch.device("meta"):
        module, x = Around(lambda m, x: m.layer(x) + torch.arange(3, device=x.device)), rows()
    program = export(module, x)
    assert calls(program) == calls(torch.export.export(module, (x,)))
    assert program.module()(x).is_meta


def test_unflatten():
    module, x = Stack(lambda: nn.Sequential(nn.Linear(3, 3), nn.ReLU())), rows()
    nested = torch.export.unflatten(export(module, x, dynamic_shapes=({0: Dim.DYNAMIC},)))
    assert torch.equal(nested(x), module(x))
    assert torch.equal(nested.get_submodule("layers.2")(x), module.layers[2](x))


def test_a_view_shares_its_example_storage_and_nothing_else_does():
    program = export(Around(lambda m, x: (x.t(), x + 1, x + 2)), rows(), dynamic_shapes=ANY_ROWS)
    values = [node.meta["val"] for node in list(program.graph.nodes)[-5:-1]]
    storages = [value.untyped_storage()._cdata for value in values]
    assert storages[0] == storages[1] and len(set(storages)) == 3


def test_analyze_reports_regions_and_bypasses_and_builds_no_fx(monkeypatch, channel):
    module = Stack(lambda: Around(lambda m, x: doubled(m.layer(x).relu().sin())[:4] + 1))
    monkeypatch.setattr(torch.fx.Graph, "__init__", None)
    report = refold.analyze(module, (rows(),))
    assert [(body.calls, body.modules[-1]) for body in report.bodies] == [(4, "layers.3")]
    data = report.to_dict()
    (site,) = data["bypass_sites"]
    assert (site["op"], site["calls"]) == ("refold_tests.doubled", 4)
    assert site["source"].startswith("test_export.py:") and site["source"] in channel.text
    assert data["cache"]["hits"] > data["cache"]["misses"] > 0

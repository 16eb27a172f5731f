"""An exported program is right at each size that it accepts, and accepts 0 and 1 where it is."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from tracing import Around, Stack, export, reloaded

import refold

N, M = Dim("n"), Dim("m")


def refused(program, module, shapes):
    """Fails if a result is wrong."""
    run, found = program.module(), []
    for shape in shapes:
        x = torch.randn(shape)
        try:
            got = run(x)
        except AssertionError as error:
            assert "Guard failed" in str(error)
            found.append(shape)
        else:
            torch.testing.assert_close(got, module(x), equal_nan=True)
    return found


def refused_rows(program, module):
    return [rows for rows, _ in refused(program, module, [(n, 3) for n in range(5)])]


def by_pytorch(module, *args, **options):
    around = Around(lambda m, x: m.inside(x), inside=module)
    around.register_buffer("sparse", torch.eye(2).to_sparse())
    with pytest.warns(UserWarning, match="torch.export.export is used"):
        return refold.export(around, args, **options)


BODIES = {
    "plain": (lambda m, x: m.layer(x).relu().t().reshape(3, x.shape[0]).softmax(0), []),
    "arithmetic": (lambda m, x: x.sum() / (x.shape[0] + 1), []),
    "max": (lambda m, x: x.sum() / max(x.shape[0] - 1, 1), [0, 1]),
    "min": (lambda m, x: x + min(x.shape[0], 2), [0, 1]),
    "abs": (lambda m, x: x.sum() + abs(x.shape[0] - 2), [0, 1]),
    "more than 1": (lambda m, x: x - x.mean(0) if x.shape[0] > 1 else x, [0, 1]),
    "exactly 1": (lambda m, x: x * 2 if x.shape[0] == 1 else x * 3, [1]),
    "empty": (lambda m, x: x.sum() if x.numel() else x.sum() + 1, [0]),
    "truth": (lambda m, x: x.sum() + (2 if x.shape[0] // 2 else 3), [0, 1]),
    "whole shape": (lambda m, x: x * 2 if x.shape == (1, 3) else x * 3, [1]),
    "a literal": (lambda m, x: x * torch.tensor(2.0 if x.shape[0] != 1 else 3.0), [1]),
    "a write": (lambda m, x: (y := x + 1, x.shape[0] == 1 and y.mul_(2))[0], [1]),
    "rank": (lambda m, x: x.sum() * x.squeeze().dim() + x.squeeze().sum(), [1]),
    "size of a slice": (lambda m, x: x[:2].sum() / x[:2].shape[0], [0, 1]),
    "size of the rest": (lambda m, x: x.sum() + x[1:].shape[0], [0]),
    "a branch to no effect": (
        lambda m, x: (
            x + (m.total[None].expand(x.shape[0], -1) if x.shape[0] != 1 else m.total[None])
        ),
        [],
    ),
    "broadcast_shapes": (lambda m, x: x.expand(torch.broadcast_shapes(x.shape, (1, 3))) + 1, []),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_size_is_refused_only_where_the_trace_relied_on_more(name):
    body, expected = BODIES[name]
    module = Around(body)
    program = export(module, torch.randn(4, 3), dynamic_shapes=(({0: N},),))
    assert refused_rows(program, module) == expected


@pytest.mark.parametrize("name", BODIES)
def test_the_same_holds_for_pytorchs_tracer(name):
    body, expected = BODIES[name]
    module = Around(body)
    program = by_pytorch(module, torch.randn(4, 3), dynamic_shapes=(({0: Dim.AUTO},),))
    assert set(refused_rows(program, module)) <= {0, *expected, *[2] * name.startswith("size of")}


class Centre(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        x = super().forward(x).sin().mul(2).tanh().neg().cos().exp().log().abs().sqrt().add(1) / 2
        return x - x.mean(0) if x.shape[0] > 1 else x


@pytest.mark.parametrize("fold", [False, True])
def test_a_refusal_outlives_saving_folding_and_lowering(fold):
    module = Stack(Centre)
    program = export(module, torch.randn(4, 3), dynamic_shapes=({0: N},), fold=fold)
    loaded = reloaded(program)
    lowered = map(refold.decompose, (program, loaded))
    for it in (loaded, refold.fold(loaded), refold.inline(program), *lowered):
        assert refused_rows(it, module) == [0, 1]
    assert refused_rows(reloaded(program.run_decompositions()), module) == [0, 1]


def test_sizes_that_are_wrong_only_together():
    module = Around(lambda m, x: x.sum() * (2 if x.shape[0] + x.shape[1] == 2 else 3))
    program = export(module, torch.randn(4, 3), dynamic_shapes=(({0: N, 1: M},),))
    found = refused(reloaded(program), module, itertools.product(range(4), repeat=2))
    assert {(1, 1), (0, 2), (2, 0)} <= set(found)


def test_a_branch_behind_a_branch():
    module = Around(lambda m, x: x * (2 if x.shape[0] == 1 and x.shape[1] == 1 else 3))
    program = export(module, torch.randn(4, 3), dynamic_shapes=(({0: N, 1: M},),))
    assert refused(reloaded(program), module, itertools.product(range(4), repeat=2)) == [(1, 1)]


def test_a_guard_behind_a_branch():
    module = Around(lambda m, x: x * (2 if x.shape[0] == 1 and x.shape[1] > 50 else 3))
    program = export(module, torch.randn(4, 3), dynamic_shapes=(({0: N, 1: M},),))
    assert refused(program, module, [(1, 60), (2, 60)]) == [(1, 60)]


@pytest.mark.parametrize(
    ("dim", "expected"), [(N + 1, [1]), (2 * N, [0, 1, 3]), (Dim.DYNAMIC, [0, 1])]
)
def test_each_form_of_declaration(dim, expected):
    module = Around(BODIES["max"][0])
    program = export(module, torch.randn(4, 3), dynamic_shapes=(({0: dim},),))
    assert set(expected) - {3} <= set(refused_rows(program, module)) <= set(expected)


def test_a_negative_integer():
    shapes = ((None, Dim.DYNAMIC),)
    program = export(
        Around(lambda m, x, n: x * max(n, -3)), torch.ones(3), 4, dynamic_shapes=shapes
    )
    assert program.module()(torch.ones(3), 1).tolist() == [1, 1, 1]
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(torch.ones(3), -7)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (5, 8)),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten()), (3, 6, 6)),
        (lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2)), (4, 3, 3)),
        (lambda: Around(lambda m, x: F.pad(x, (1, 1))[:, 1:].contiguous().view(-1, 2)), (3,)),
    ],
)
def test_plain_models_take_a_batch_of_one(make, shape):
    module = make().eval()
    spec = torch.export.ShapesCollection()
    spec[x := torch.randn(4, *shape)] = {0: Dim("batch")}
    assert refused(export(module, x, dynamic_shapes=spec), module, [(1, *shape)]) == []


def test_a_program_in_which_pytorch_has_lost_a_value_is_refused():
    module = Around(lambda m, x: torch.func.grad(lambda t: (t * m.layer.bias).sin().sum())(x))
    with pytest.warns(UserWarning), pytest.raises(refold.TraceError, match="lost track"):
        refold.export(module, (torch.randn(4, 3),))

"""The forms of `dynamic_shapes`, their guards, and the error for those that do not hold."""

import pytest
import torch
from torch import nn
from torch.export import AdditionalInputs, Dim, ShapesCollection
from tracing import export, reloaded, rows

import refold


class Two(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, y):
        return self.body(x, y)


def accepted(program, *inputs):
    try:
        program.module()(*inputs)
    except (AssertionError, RuntimeError):
        return False
    return True


n = Dim("n", min=3, max=9)
FORMS = {
    "by name": {"x": {0: n}, "y": (n * 2, None)},
    "by position": ([n, 3], {0: n + 4}),
    "a root that is no size": ({0: 2 * Dim("half", min=2, max=4)}, None),
    "hints": ({0: Dim.DYNAMIC(min=3, max=6), 1: Dim.STATIC}, {0: Dim.AUTO, 1: Dim.AUTO}),
}


@pytest.mark.parametrize("form", FORMS)
def test_ranges_are_those_of_pytorch(form):
    module, inputs = Two(lambda x, y: torch.cat([x, y])), (rows(4), rows(8))
    ours = export(module, *inputs, dynamic_shapes=FORMS[form])
    theirs = torch.export.export(module, inputs, dynamic_shapes=FORMS[form])
    assert sorted(map(str, ours.range_constraints.values())) == sorted(
        map(str, theirs.range_constraints.values())
    )
    for a, b in ((4, 8), (6, 12), (6, 10), (6, 8), (10, 20), (10, 8)):
        sample = rows(a), rows(b)
        assert accepted(ours, *sample) <= accepted(theirs, *sample), (a, b)
    assert accepted(ours, rows(6), rows({"by name": 12, "by position": 10}.get(form, 8)))


def test_declarations_that_are_objects_and_marks():
    module, x, y = Two(torch.add), rows(), torch.randn(3)
    collection, more = ShapesCollection(), AdditionalInputs()
    collection[x] = {0: Dim("n")}
    for count in (4, 5):
        more.add((rows(count), y))
    for shapes in (collection, more):
        assert accepted(export(module, x, y, dynamic_shapes=shapes), rows(9), y)
    assert not vars(x)
    torch._dynamo.mark_dynamic(x, 0)
    assert accepted(export(module, x, y), rows(9), y)


def test_a_dynamic_integer():
    program = export(
        Two(lambda x, n: x.repeat(n + 1, 1)), rows(), 5, dynamic_shapes=(None, Dim.DYNAMIC)
    )
    assert program.module()(rows(), 2).shape == (12, 3)


def test_a_size_is_never_read_from_a_stride():
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None)
    module = Two(lambda x, y: x.sum() + x.size(1) * x.size(2))
    program = export(module, torch.ones(2, 4, 3), 0, dynamic_shapes=shapes)
    strided = torch.ones(2, 9, 3)[:, :5]
    assert program.module()(strided, 0) == module(strided, 0)


def test_a_branch_on_sizes_is_guarded_also_after_saving_and_lowering():
    module = Two(lambda x, y: x + 1 if x.size(0) % 2 == 0 and x.size(0) < y.size(0) else x - 1)
    program = export(module, rows(4), rows(8), dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO}))
    for it in (program, reloaded(program), program.run_decompositions()):
        results = [accepted(it, rows(a), rows(b)) for a, b in ((6, 7), (5, 7), (6, 5))]
        assert results == [True, False, False]


def test_one_error_lists_every_violation_with_its_line_and_a_remedy():
    def body(x, y):
        fixed = x + torch.ones(4, 3)
        return fixed, y.view(-1, 2, y.size(1)), y[:, 4]

    shapes = {0: Dim("a"), 1: 5}, {0: Dim("b"), 1: Dim("c")}
    with pytest.raises(refold.UsageError) as raised:
        export(Two(body), rows(4), torch.randn(8, 6), dynamic_shapes=shapes)
    line = body.__code__.co_firstlineno
    _, *listed = str(raised.value).splitlines()
    assert len(listed) == 4, listed
    assert "x.shape[1] is 3, and is declared as 5" in listed[0]
    assert f"py:{line + 1} needs a == 4. Declare Dim.STATIC" in listed[1]
    assert f"py:{line + 2}" in listed[2] and 'Declare 2 * Dim("b_2"' in listed[2]
    assert f"py:{line + 2}" in listed[3] and 'Declare Dim("c", min=5)' in listed[3]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (({0: Dim("a")}, {0: Dim("b")}), "needs a == b"),
        (({0: Dim("a", max=3)}, None), "outside its declared range"),
        (({0: 3 * Dim("a")}, None), "which is not 3\\*a"),
        (({1: Dim.DYNAMIC}, None), "Declare Dim.STATIC"),
    ],
)
def test_declarations_that_do_not_hold(shapes, message):
    with pytest.raises(refold.UsageError, match=message):
        export(Two(torch.add), rows(), rows(), dynamic_shapes=shapes)

"""The table of operators whose number may become an operand, against real tensors."""

import itertools
import math

import pytest
import torch

from refold import _core

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.bool]
NUMBERS = [0.1, 1 / 3, -0.0, 3, 257, 2**40 + 1, 1e-9, 70_000.5, math.inf]


def allows(operator, dtype, rank):
    return _core.can_lift_number(str(operator), str(dtype).removeprefix("torch."), "cpu", rank)


def overloads():
    names = torch._C._dispatch_get_all_op_names()
    split = (
        name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::")
    )
    return [f"aten.{packet}.{overload}" for packet, _, overload in split if overload]


OPERATORS = [
    getattr(getattr(torch.ops.aten, name.split(".")[1]), name.split(".")[2])
    for name in sorted(overloads())
    if allows(name, torch.float32, 1)
]


def result_and_gradient(operator, x, other):
    x = x.clone().requires_grad_(x.is_floating_point())
    result = operator(x.clone(), other)
    if result.requires_grad:
        result.backward(x.detach())
    return result.detach(), x.grad


def lifted(number):
    return torch.tensor(number, dtype=torch.float64)


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_what_the_table_allows_gives_the_same_bits(operator):
    torch.manual_seed(0)
    compared = 0
    for dtype, shape, number in itertools.product(DTYPES, [(), (1,), (3, 37)], NUMBERS):
        if allows(operator, dtype, len(shape)):
            x = (torch.randn(shape) * 5).to(dtype)
            got, want = (result_and_gradient(operator, x, it) for it in (lifted(number), number))
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
            compared += 1
    assert compared >= 4 * len(NUMBERS)


def test_what_it_leaves_out_would_differ():
    assert len(OPERATORS) == 8
    for x in (torch.ones(()), torch.ones(2, dtype=torch.int32)):
        assert not allows("aten.mul.Tensor", x.dtype, x.dim())
        assert (x * 0.5).dtype != (x * lifted(0.5)).dtype


def test_inductor_computes_with_a_lifted_number_as_with_a_constant():
    torch.manual_seed(0)
    xs = [(torch.randn(300) * 5).to(dtype) for dtype in DTYPES[:4]]

    pairs = [(op, at) for op in OPERATORS for at, x in enumerate(xs) if allows(op, x.dtype, 1)]
    assert len(pairs) == 24

    def apply_all(xs, other):
        return [operator(xs[at].clone(), other) for operator, at in pairs]

    with_operand = torch.compile(apply_all)
    # The second is too large for float16, so it must not be rounded to the tensor's dtype first.
    for number in (1 / 3 + 2**-9, 1e5):
        constants = torch.compile(lambda xs, number=number: apply_all(xs, number), dynamic=False)(
            xs
        )
        for mine, constant in zip(with_operand(xs, lifted(number)), constants, strict=True):
            # It divides by a constant through the reciprocal, which may move the last bit.
            assert mine.element_size() > 2 or (mine != constant).float().mean() < 0.02
            torch.testing.assert_close(mine, constant)

"""Gradients across the boundaries between functions."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import refold

X = torch.linspace(-1, 1, 12).view(3, 4)


def through_backend(function, inner="aot_eager", split=True):
    return torch.compile(function, backend=refold.backend(inner, min_nodes=2, split=split))


def through_compile(function, inner="aot_eager"):
    return refold.compile(function, inner=inner)


def through_one_graph(function, inner="aot_eager"):
    return through_backend(function, inner, split=False)


ROUTES = [through_backend, through_compile, through_one_graph]


def filler(x):
    """Sixteen nodes, which make a block worth a call."""
    for k in range(4):
        x = x + (x + k).sin() * 0.1
    return x


def gradients(run, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    torch.manual_seed(0)
    result = run(*inputs)
    result.square().sum().backward()
    return result, [x.grad for x in inputs]


def energy(t):
    return (t.sin() * t).sum()


def tangent(x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(X, x).sin()).tangent


def accumulate(t):
    total = torch.ones_like(t)
    total.add_(t)
    return total


TRANSFORMS = {
    "vmap": lambda x, w: torch.vmap(lambda t: (t.sin() * 2).sum(0) + t)(x),
    "vmap_over_a_weight": lambda x, w: torch.vmap(lambda t: t * w)(x.detach()),
    "vmap_that_writes": lambda x, w: torch.vmap(accumulate)(x),
    "grad": lambda x, w: func.grad(energy)(x),
    "grad_and_value": lambda x, w: sum(func.grad_and_value(energy)(x * w)),
    "vmap_of_grad": lambda x, w: torch.vmap(func.grad(energy))(x),
    "vjp": lambda x, w: func.vjp(torch.sin, x)[1](x * w)[0],
    "jvp": lambda x, w: func.jvp(torch.sin, (X,), (x * w,))[1],
    "jacrev": lambda x, w: func.jacrev(energy)(x),
    "jacfwd": lambda x, w: func.jacfwd(energy)(x),
    "hessian": lambda x, w: func.hessian(energy)(x[0]).sum(0),
    "dual_level": tangent,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_gradient_flows_through_a_transform(name, route):
    def model(x, *weights):
        x, carry = x * 1.5, x + 1
        for weight in weights:
            x = x * 0.5 + TRANSFORMS[name](carry, weight) * 0.1
            x = filler(x + x.sin() * weight)
            carry = x.abs().add(1).log()
        return x

    weights = torch.randn(3, 4)
    assert_close(gradients(route(model), X, *weights), gradients(model, X, *weights))

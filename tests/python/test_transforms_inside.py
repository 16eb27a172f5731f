"""A function transform inside a model. Each version of PyTorch shows a tracer other parts of it."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from tracing import Around

import refold


def with_a_dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x * 3).sin()).tangent


TRANSFORMS = {
    "jvp": lambda x: func.jvp(torch.sin, (x,), (x * 3,))[1],
    "dual": with_a_dual,
    "jacfwd": func.jacfwd(torch.sin),
    "grad": func.grad(lambda x: x.sin().sum()),
    "vjp": lambda x: func.vjp(torch.sin, x)[1](x * 3)[0],
}


@pytest.mark.filterwarnings("ignore:refold")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_is_compiled_as_in_eager(name):
    compiled = refold.compile(lambda x: TRANSFORMS[name](x) + x, inner="aot_eager")
    for x in torch.randn(2, 3):
        torch.testing.assert_close(compiled(x), TRANSFORMS[name](x) + x)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_tracer_of_an_export_refuses_a_derivative(name):
    with pytest.raises(refold.TraceError):
        refold.export(Around(lambda _, x: TRANSFORMS[name](x)), (torch.ones(3),), fallback=False)

"""Draws whose probability is an operand.

ATen takes a probability as a constant, and its overloads for a tensor draw other numbers. So an
operator of refold's reads the tensor when it runs, and lets the very same kernel draw the noise.
"""

import functools
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

aten = torch.ops.aten


# For each operator, what combines its tensor with the noise, unless that is the result itself.
USES_OF_NOISE: dict[Any, Any] = {
    aten.dropout.default: aten.mul.Tensor,
    aten.dropout_.default: aten.mul_.Tensor,
    aten.feature_dropout.default: aten.mul.Tensor,
    aten.feature_dropout_.default: aten.mul_.Tensor,
    aten.bernoulli_.float: aten.copy_.default,
    aten.bernoulli.p: None,
}


def _draw(like: torch.Tensor, probability: float, name: str) -> torch.Tensor:
    if name == "bernoulli_":
        return torch.empty_like(like).bernoulli_(probability)
    if name == "bernoulli":
        return torch.bernoulli(like, probability)
    return getattr(torch, name)(torch.ones_like(like), probability, True)


_library = torch.library.Library("refold", "FRAGMENT")
_library.define(
    "noise(Tensor like, Tensor probability, str name) -> Tensor",
    tags=(torch.Tag.nondeterministic_seeded,),
)
_library.impl(
    "noise", lambda like, rate, name: _draw(like, rate.item(), name), "CompositeExplicitAutograd"
)


@functools.cache
def _register_fake() -> None:
    """When it is first needed, since PyTorch searches every loaded module for the caller."""
    torch.library.register_fake("refold::noise", lambda like, _, name: _draw(like, 0.5, name))


def add_noise(graph: fx.Graph, operator: Any, tensor: fx.Node, probability: fx.Node) -> fx.Node:
    _register_fake()
    like = graph.call_function(aten.detach.default, (tensor,))
    name = operator.overloadpacket.__name__
    noise = graph.call_function(torch.ops.refold.noise.default, (like, probability, name))
    # The backward pass must not draw it again to save memory.
    noise.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return noise

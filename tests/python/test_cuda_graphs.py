"""Inductor replays a CUDA graph only in a new step, and then writes over its last results."""

import pytest
import torch
from compiling import Model
from torch import nn
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

import refold


class Steps:
    """An inner compiler whose graphs note the step that Inductor would see."""

    def __init__(self):
        self.seen = []

    def __call__(self, module, _inputs):
        def run(*operands):
            self.seen.append(CUDAGraphTreeManager.get_curr_generation())
            return module.forward(*operands)

        return run

    def of_calls(self, compiled):
        steps = []
        for _ in range(4):
            self.seen = []
            compiled(torch.ones(3, 8))
            assert len(self.seen) > 1
            (step,) = set(self.seen)
            steps.append(step)
        return steps


class Branching(nn.Module):
    def forward(self, x):
        return x.sin() if x.sum() > 0 else x.cos()


@pytest.mark.parametrize("part", [lambda it: it, lambda it: it.forward], ids=["module", "method"])
def test_each_call_is_a_new_step(part):
    inner = Steps()
    assert len(set(inner.of_calls(refold.compile(part(Model()), inner=inner)))) == 4


@pytest.mark.filterwarnings("ignore:refold")
def test_the_parts_around_an_obstacle_are_one_step():
    inner = Steps()
    nested = refold.compile(nn.Linear(8, 8), inner=inner)
    model = nn.Sequential(nn.Linear(8, 8), Branching(), nested, Branching(), nn.Linear(8, 8))
    assert len(set(inner.of_calls(refold.compile(model, inner=inner)))) == 4

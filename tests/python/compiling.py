"""A small model for the tests of `refold.compile`, and ways to watch it being compiled."""

import contextlib
import copy
import warnings

import torch
from conftest import observe
from torch import nn

import refold


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8)
        self.scale, self.powers, self.activation = 1.5, [1, 2], torch.tanh

    def middle(self, hidden):
        return hidden

    def forward(self, x):
        hidden = self.middle(self.activation(self.up(self.norm(x))) * self.scale)
        for power in self.powers:
            hidden = (hidden.sin() + hidden.cos() ** power).sigmoid() - hidden.abs().mean()
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self, kind=Layer, layers=3):
        super().__init__()
        self.layers = nn.ModuleList(kind() for _ in range(layers))
        self.head = nn.Linear(8, 4)

    def forward(self, x, shift=0):
        for layer in self.layers:
            x = layer(x)
        return self.head(x) + shift


def with_middle(middle):
    return Model(type("Layer", (Layer,), {"middle": middle}))


class Counting:
    """An inner compiler that runs each graph as it is."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, _inputs):
        self.graphs.append(module)
        return module.forward


@contextlib.contextmanager
def compiles():
    """The metrics of each compile."""
    records = []
    with refold.add_metrics_sink(records.append):
        yield records


def agree(model, *inputs, inner="aot_eager", trains=True, steps=2, tolerance=1e-5, **options):
    """Compares steps of a compiled copy with eager ones. Returns the warnings of refold."""
    twin = copy.deepcopy(model)
    compiled = refold.compile(twin, inner=inner, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            got, want = (
                observe(compiled, twin, inputs, trains),
                observe(model, model, inputs, trains),
            )
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
    return [str(it.message) for it in caught if str(it.message).startswith("refold")]

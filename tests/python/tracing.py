"""What the tests of the tracer share: a module around a function, and comparisons."""

import collections
import copy
import io

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import refold

BOOKKEEPING = ("aten._assert", "aten.sym_", "aten.lift_fresh", "aten.detach")


class Around(nn.Module):
    """Calls `body(self, ...)`, and has some of each kind of state."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.body, self.layer, self.inner = body, nn.Linear(3, 3), nn.Module()
        self.register_buffer("total", torch.zeros(3))
        self.inner.register_buffer("total", torch.ones(3), persistent=False)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


class Stack(nn.Module):
    def __init__(self, block, count=4):
        super().__init__()
        self.layers = nn.ModuleList(block() for _ in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def rows(count=4):
    return torch.randn(count, 3)


def export(module, *args, **options):
    return refold.export(module, args, fallback=False, **options)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def calls(program):
    """Each operator with its modules and its source lines."""
    graphs = (module.graph for module in program.graph_module.modules() if hasattr(module, "graph"))
    return collections.Counter(
        (name, tuple(node.meta["nn_module_stack"].values()), node.meta["stack_trace"])
        for graph in graphs
        for node in graph.nodes
        if (name := str(node.target)).startswith("aten.") and not name.startswith(BOOKKEEPING)
    )


def observe(module, args, kwargs=None):
    """The outputs, inputs and buffers after each of three calls of a copy."""
    module, seen = copy.deepcopy(module), []
    torch.manual_seed(1)
    for step in range(3):
        given = tree_map_only(
            torch.Tensor, lambda t, step=step: t * (step + 1), (args, kwargs or {})
        )
        with torch.no_grad():
            outputs = module(*given[0], **given[1])
        buffers = {name: it for name, it in module.named_buffers() if "lifted" not in name}
        seen.append(copy.deepcopy((outputs, given, buffers)))
    return seen


def assert_as_eager(program, module, *args, **kwargs):
    got, want = observe(program.module(), args, kwargs), observe(module, args, kwargs)
    torch.testing.assert_close(got, want, rtol=0, atol=0)

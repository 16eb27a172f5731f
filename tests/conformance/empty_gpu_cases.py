"""Real architectures on CUDA tensors without data, against PyTorch's fake tensors.

test_empty_gpu.py runs these in a process of their own.
"""

import sys
from pathlib import Path

import empty_gpu
import pytest
import torch
import torch.nn.functional as F
from empty_gpu import Empty, as_fakes, converted, fake_mode, moved
from torch import fx, nn
from torch.utils._pytree import tree_leaves

import refold

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "scripts"), str(ROOT / "tests/gpu")]
import gpu_models  # noqa: E402
import gpu_rules  # noqa: E402
from narrow_models import MODELS  # noqa: E402

PRECISIONS = pytest.mark.parametrize("lower", [None, torch.bfloat16], ids=["plain", "autocast"])
ARCHITECTURES = ("mistral", "gptj", "roberta", "mt5", "beit", "hubert")
OTHERS = {"operators": gpu_rules.operators, "llama": gpu_models.llama, "resnet": gpu_models.resnet}


@pytest.fixture(scope="module", autouse=True)
def set_device():
    with empty_gpu.installed() as setter, torch.no_grad():
        yield setter


def example(name):
    model, inputs, *_ = OTHERS[name]("cpu") if name in OTHERS else MODELS[name]()
    return moved(model.eval(), inputs)


def autocast(lower):
    return torch.autocast("cuda", lower, enabled=lower is not None)


def layouts(results, with_strides=True):
    found = (it for it in tree_leaves(results) if isinstance(it, torch.Tensor))
    return [gpu_rules.layout(it)[: 3 + with_strides] for it in found]


def eager(model, inputs):
    with fake_mode() as mode:
        return converted(model, lambda it: as_fakes(it, mode))(as_fakes(inputs, mode))


def shows_real_strides(node):
    """Fake tensors choose no kernel of a GPU for attention or a convolution. And they follow
    Inductor, which resamples an image of few channels into another layout than eager does."""
    name = str(node.target).removeprefix("aten.")
    if name.startswith(("conv", "upsample_")):
        return all(it.meta["val"].is_contiguous() for it in node.all_input_nodes)
    return not name.startswith("scaled_dot_product_attention")


class Comparer(fx.Interpreter):
    """Each node gets the operands that were traced, so one difference causes no other."""

    def __init__(self, module, mode, differences):
        super().__init__(module)
        self.mode, self.differences = mode, differences

    def run_node(self, node):
        if node.op == "placeholder":
            return as_fakes(node.meta["val"], self.mode)
        result = super().run_node(node)
        if node.op == "get_attr" and isinstance(result, fx.GraphModule):
            return lambda *_: Comparer(result, self.mode, self.differences).run()
        if node.op != "call_function" or not layouts(result):
            return result
        with_strides = shows_real_strides(node)
        traced, fake = (layouts(it, with_strides) for it in (node.meta["val"], result))
        if traced != fake:
            self.differences[node.target] = f"{node.target}: traced {traced}, fake {fake}"
        return as_fakes(node.meta["val"], self.mode)


def differences(program):
    found = {}
    with fake_mode() as mode:
        Comparer(program.graph_module, mode, found).run()
    return list(found.values())


@PRECISIONS
@pytest.mark.parametrize("name", [*OTHERS, *ARCHITECTURES])
def test_each_node_is_as_on_fake_tensors(name, lower):
    model, inputs = example(name)
    with autocast(lower):
        program = refold.export(model, (inputs,), fold=False, fallback=False)
        assert len(program.graph.nodes) > 30
        assert not (found := differences(program)), "\n".join(found)


@PRECISIONS
@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_layers_are_shared_and_keep_their_promises(name, lower, caplog):
    model, inputs = example(name)
    with autocast(lower), refold.record() as reports:
        got = refold.compile(model, inner="aot_eager", fullgraph=True)(inputs)
        assert layouts(got) == layouts(eager(model, inputs))
    assert not [it.message for it in caplog.records if it.name.startswith("refold")]
    assert max(part.calls for part in reports[0].parts) > 1


def test_cuda_graphs_go_around_the_whole_call():
    model, inputs = example("llama")
    graphs = []

    def inner(module, _inputs, mode):
        graphs.append(module)
        return module.forward

    refold.compile(model, inner=inner, mode="reduce-overhead", fullgraph=True)(inputs)
    (whole,) = graphs
    weights = map(refold._torch.private.is_static_input, whole.graph.find_nodes(op="placeholder"))
    assert sum(weights) >= len(list(model.parameters()))


class Resampling(nn.Module):
    """AOTAutograd takes `interpolate` apart, and so misses that autocast widens it."""

    def forward(self, x):
        for _ in range(4):
            for _ in range(4):
                x = (x @ x).tanh().sin().cos()
            x = F.interpolate(x, size=(8, 8), mode="bilinear")
        return x


def test_a_result_that_autocast_widens_is_wide():
    model, x = moved(Resampling(), torch.ones(2, 2, 8, 8))
    with autocast(torch.bfloat16):
        got = refold.compile(model, inner="aot_eager", fullgraph=True)(x)
        assert got.dtype == eager(model, x).dtype == torch.float32


class OnTheCurrentDevice(nn.Module):
    def forward(self, x):
        return torch.ones(2, device="cuda") + x.to("cuda") + x.cuda() + torch.tensor([1, 2]).cuda()


def test_cuda_without_an_index_is_the_current_device(set_device):
    model, x = OnTheCurrentDevice(), Empty(torch.ones(2), "cuda:1")
    compiled = refold.compile(model, inner="aot_eager", fullgraph=True)
    for index in (1, 2, 0):
        set_device(index)
        assert compiled(x).device == torch.device("cuda", index)
        program = refold.export(model, (x,), fallback=False)
        assert program.graph.output_node().args[0][0].meta["val"].device.index == index
        assert differences(program) == []

"""Compares what the rules say of each node of an export with what real tensors do there."""

import functools

import gpu_models
import torch
import torch.nn.functional as F
from torch import fx, nn

import refold


class _Operators(nn.Module):
    """Those whose dtype under autocast, or whose layout, depends on the device."""

    def forward(self, x):
        low = x @ x.mT
        image = low.contiguous(memory_format=torch.channels_last)
        return (
            *(f(low, 1) for f in (torch.softmax, torch.log_softmax, torch.cumsum, torch.sum)),
            *(f(low) for f in (torch.exp, torch.rsqrt, torch.trapezoid, F.softplus, F.normalize)),
            *(f(low, (8,)) for f in (F.layer_norm, F.rms_norm)),
            F.rms_norm(low, (8,), x[0, 0, 0]),
            *(F.interpolate(image, scale_factor=2, mode=it) for it in ("nearest", "bilinear")),
            *(F.scaled_dot_product_attention(low, low, low, is_causal=it) for it in (True, False)),
            F.scaled_dot_product_attention(low, low, low, x[0, 0] > 0),
            F.conv2d(image, x[..., :3, :3]),
            F.conv_transpose2d(low, x[..., :3, :3]),
            F.group_norm(image, 2),
            F.avg_pool2d(image, 2),
            F.max_pool2d(image, 2),
            F.mse_loss(low, x),
            torch.cat([low, x]),
            torch.addcmul(low, x, low),
            torch.einsum("abij,abjk->abik", low, x),
            torch.ones(2, device=x.device.type),
        )


def layout(tensor):
    strides = [
        stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    ]
    return tensor.dtype, tensor.device, tuple(tensor.shape), strides


class _Comparer(fx.Interpreter):
    def __init__(self, module):
        super().__init__(module)
        self.compared, self.differences = 0, {}

    def run_node(self, node):
        real, traced = super().run_node(node), node.meta.get("val")
        if node.op == "call_function" and isinstance(real, torch.Tensor):
            self.compared += 1
            if layout(real) != layout(traced):
                found = f"{node.target}: traced {layout(traced)}, real {layout(real)}"
                self.differences.setdefault(node.target, found)
        return real


def _check(make, device, dtype):
    model, x = make(device)
    with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype is not None):
        program = refold.export(model, (x,), fallback=False)
        state = program.state_dict | program.constants
        specs = program.graph_signature.input_specs
        comparer = _Comparer(program.graph_module)
        comparer.run(*(x if spec.target is None else state[spec.target] for spec in specs))
    assert comparer.compared > 20 and not comparer.differences, list(comparer.differences.values())


def operators(device):
    return _Operators(), torch.randn(2, 2, 8, 8, device=device)


def rule_checks(device):
    makers = (operators, gpu_models.llama, gpu_models.bert, gpu_models.vit, gpu_models.resnet)
    return {
        f"rules, {make.__name__}, autocast {dtype}": functools.partial(_check, make, device, dtype)
        for make in makers
        for dtype in (None, torch.bfloat16, torch.float16)
    }

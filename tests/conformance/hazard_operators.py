"""The operators and functions that generated programs call, besides PyTorch's own."""

import torch


@torch.library.custom_op("generated::accumulate", mutates_args=("total",))
def accumulate(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    return x.sin() + total.add_(0.25).mean(0)


accumulate.register_fake(lambda x, total: torch.empty_like(x))


@torch.library.custom_op("generated::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(0.5)


def _wave(namespace, phase):
    @torch.library.custom_op(f"{namespace}::wave", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return (x + phase).sin()

    operator.register_fake(torch.empty_like)
    operator.register_autograd(
        lambda ctx, gradient: gradient * (ctx.saved_tensors[0] + phase).cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return operator


# Two operators that differ only in their namespace.
wave, other_wave = _wave("generated", 0), _wave("generated_too", 1)


def _slope(factor):
    @torch.compiler.allow_in_graph
    def slope(x):
        return x.sin() * factor

    return slope


# Two functions with one qualified name and one code object, which Dynamo does not look into.
rising, falling = _slope(0.5), _slope(-0.5)


class Steep(torch.autograd.Function):
    """Its gradient is not the derivative of its value, so the backward pass has to be kept."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() * 2


class Reversed(torch.autograd.Function):
    """Differs from `Steep` only in the backward pass."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() * -0.5

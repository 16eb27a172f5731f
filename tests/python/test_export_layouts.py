"""A traced program where the kernel, and so the layout of its result, is not the one assumed."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from tracing import Around, export

import refold

KERNELS = (contextlib.nullcontext, lambda: sdpa_kernel(SDPBackend.MATH))


def attend(x):
    """The fused kernel leaves this contiguous, and the unfused one does not."""
    heads = x.transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)


def written_after_contiguous(_, x):
    attended = attend(x)
    attended.contiguous().add_(1)
    return attended


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        lambda _, x: attend(x).contiguous().view(2, 5, 12),
        lambda _, x: attend(x).relu().contiguous().view(-1),
        lambda _, x: attend(x).contiguous().view(-1, 4)[1:].stride(0) * x,
        written_after_contiguous,
    ],
)
def test_the_program_is_right_under_either_kernel(body, is_folded):
    module, x = Around(body), torch.randn(2, 5, 3, 4)
    with sdpa_kernel(SDPBackend.MATH):
        program = export(module, x, fold=is_folded).module()
    layouts = set()
    for kernel in KERNELS:
        with kernel():
            layouts.add(attend(x).stride())
            torch.testing.assert_close(program(x), module(x), rtol=0, atol=0)
    assert len(layouts) == 2


@pytest.mark.parametrize(
    "body",
    [
        lambda _, x: x * attend(x).stride(1),
        lambda _, x: x + attend(x).is_contiguous(),
        lambda _, x: attend(x).transpose(1, 2).view(-1),
    ],
)
def test_a_guessed_layout_is_not_read(body):
    module, x = Around(body), torch.randn(2, 5, 3, 4)
    with (
        sdpa_kernel(SDPBackend.MATH),
        pytest.raises(refold.TraceError, match="the kernel that runs"),
    ):
        export(module, x)


def test_a_known_layout_records_no_idle_copy():
    module = Around(lambda _, x: attend(x).contiguous() * attend(x).stride(1))
    program = export(module, torch.randn(2, 5, 3, 4))
    assert torch.ops.aten.contiguous.default not in {node.target for node in program.graph.nodes}

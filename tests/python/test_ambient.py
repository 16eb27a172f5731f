"""PyTorch's own switches, as a compiled call reads them."""

import contextlib
import json
from unittest import mock

import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

from refold._torch import ambient, private


@contextlib.contextmanager
def setting(set_value, value, usual):
    set_value(value)
    try:
        yield
    finally:
        set_value(usual)


def flipped(owner, name):
    return setting(lambda it: setattr(owner, name, it), not (now := getattr(owner, name)), now)


def warn_only(value):
    torch.use_deterministic_algorithms(False, warn_only=value)


# By Dynamo's names, where it guards them.
CHANGES = {
    "allow_bf16_reduce": lambda: flipped(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    "allow_fp16_reduce": lambda: flipped(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "allow_tf32": lambda: flipped(cuda.matmul, "allow_tf32"),
    "autocast_state": lambda: setting(torch.set_autocast_cache_enabled, False, True),
    "deterministic_algorithms": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "deterministic_algorithms_warn_only": lambda: setting(warn_only, True, False),
    "num_threads": lambda: setting(torch.set_num_threads, (n := torch.get_num_threads()) + 1, n),
    "torch_function": torch._C.DisableTorchFunctionSubclass,
    "torch_function_all_disabled": torch._C.DisableTorchFunction,
    "accumulation": lambda: flipped(cuda.matmul, "allow_fp16_accumulation"),
    "cuDNN's determinism": lambda: flipped(cudnn, "deterministic"),
    "cuDNN's TF32": lambda: flipped(cudnn, "allow_tf32"),
    "oneDNN": lambda: flipped(mkldnn, "enabled"),
    "attention": lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_switch_shows(name):
    before = ambient.kernel_flags(), ambient.thread_flags()
    with CHANGES[name]():
        assert (ambient.kernel_flags(), ambient.thread_flags()) != before


def test_dynamo_guards_no_other():
    assert set(json.loads(private.global_state())) - set(CHANGES) == {"default_dtype", "grad_mode"}


@pytest.fixture
def gpu(monkeypatch):
    """As on an H100, the first choice of an attention kernel reorders them."""
    order = private.attention_order()
    choose = mock.Mock(side_effect=lambda *_: private.set_attention_order(order[::-1]))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    monkeypatch.setattr(private, "choose_attention_kernel", choose)
    ambient._choose_a_first_attention_kernel.cache_clear()
    yield order
    private.set_attention_order(order)
    ambient._choose_a_first_attention_kernel.cache_clear()


def test_the_first_choice_of_a_kernel_is_not_undone(gpu):
    with ambient.restored():
        pass
    assert private.attention_order() == gpu[::-1]


def test_nor_is_it_when_the_gpu_starts_within_a_compile(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with ambient.restored():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert private.attention_order() == gpu[::-1]


def test_a_later_change_of_the_order_is_undone(gpu):
    with ambient.restored():
        private.set_attention_order(gpu)
    assert private.attention_order() == gpu[::-1]


def test_the_current_device_shows(gpu, monkeypatch):
    before = ambient.kernel_flags()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert ambient.kernel_flags() != before

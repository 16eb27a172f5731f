"""The ATen calls that PyTorch's OpInfo samples make: composite ones whole, what they decompose to,
and those of the backward pass. For each operator, a seeded choice of the distinct ones is kept."""

import collections
import contextlib
import functools
import os
import random
import warnings

import torch
from aten_calls import (
    DEVICE,
    REFUSALS,
    Call,
    is_plain,
    leaves,
    name_of,
    tensors_in,
)
from derived_calls import stem
from extra_calls import extra_samples
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

# Multiplies the number of samples, for a longer search than CI has time for.
EFFORT = int(os.environ.get("REFOLD_TEST_EFFORT", "1"))
SAMPLES = {torch.float32: 80, torch.complex64: 24, torch.int64: 8, torch.bfloat16: 8, torch.bool: 4}
CALLS_PER_DTYPE = {torch.float32: 60, torch.complex64: 20}
CALLS_PER_OTHER_DTYPE = 8
MOST_BYTES = 1 << 18


@functools.cache
def is_composite(op):
    def has(key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

    return (
        torch._C._dispatch_has_kernel(op.name())
        and has("CompositeImplicitAutograd")
        and not has(DEVICE.type.upper())
    )


class Decomposing(TorchDispatchMode):
    """Shows each call to `see`, and then the calls that it is composed of."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.see(op, args, kwargs or {})
        if not is_composite(op):
            return op(*args, **kwargs or {})
        with self:
            return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})


@contextlib.contextmanager
def watching(see):
    # Autograd would decompose the composite operators before the mode saw them.
    with torch._C._AutoDispatchBelowADInplaceOrView(), Decomposing(see):
        yield


def signature(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride()
    # Samples draw their floats at random, and few values mean anything to a rule.
    return (float, value == 0, value == 1) if isinstance(value, float) else repr(value)


class Reservoir:
    """Keeps a uniform choice of the distinct calls of each operator on each dtype."""

    def __init__(self):
        self.random = random.Random(0)
        self.seen = collections.defaultdict(set)
        self.kept = collections.defaultdict(list)

    def see(self, op, args, kwargs):
        given = leaves([args, list(kwargs.values())])
        tensors = tensors_in(given)
        if not all(is_plain(t) and t.untyped_storage().nbytes() <= MOST_BYTES for t in tensors):
            return
        if any(isinstance(value, torch.UntypedStorage | torch.ScriptObject) for value in given):
            return
        dtype = tensors[0].dtype if tensors else torch.float32
        seen, kept = self.seen[op, dtype], self.kept[op, dtype]
        key = (*kwargs, *map(signature, given))
        if key in seen:
            return
        seen.add(key)
        room = EFFORT * CALLS_PER_DTYPE.get(dtype, CALLS_PER_OTHER_DTYPE)
        place = len(kept) if len(kept) < room else self.random.randrange(len(seen))
        if place < room:
            kept[place : place + 1] = [Call.of(op, *args, **kwargs).copy()]

    def calls(self):
        return [call for kept in self.kept.values() for call in kept]


def chosen_samples(info, dtype, requires_grad, count):
    torch.manual_seed(0)
    random.seed(0)
    samples = list(info.sample_inputs_func(info, DEVICE.type, dtype, requires_grad))
    return random.sample(samples, min(len(samples), EFFORT * count))


def run_samples(info, see):
    for dtype, count in SAMPLES.items():
        if not info.supports_dtype(dtype, DEVICE.type):
            continue
        for at, sample in enumerate(chosen_samples(info, dtype, False, count)):
            for function in [info.op, *(alias.op for alias in info.aliases if at < 4)]:
                with contextlib.suppress(*REFUSALS), watching(see):
                    function(sample.input, *sample.args, **sample.kwargs)
    if not info.supports_autograd or not info.supports_dtype(torch.float32, DEVICE.type):
        return
    for sample in chosen_samples(info, torch.float32, True, 16):
        with contextlib.suppress(*REFUSALS), Decomposing(see):
            results = tensors_in(info.op(sample.input, *sample.args, **sample.kwargs))
            results = [t for t in results if t.requires_grad]
            torch.autograd.backward(results, [torch.ones_like(t) for t in results])


@functools.cache
def recorded_calls():
    """The calls by the name of their operator, with those of extra_calls.py."""
    from torch.testing._internal.common_methods_invocations import op_db

    sampled, extra = Reservoir(), Reservoir()
    with warnings.catch_warnings(action="ignore"):
        for info in op_db:
            run_samples(info, sampled.see)
        torch.manual_seed(0)
        for function, *arguments in extra_samples():
            with watching(extra.see), torch.device(DEVICE):
                function(*arguments)
    calls = collections.defaultdict(list)
    for call in extra.calls() + sampled.calls():
        calls[name_of(call.op)].append(call)
    return dict(calls)


@functools.cache
def related_calls():
    """The same calls by the stem of their operator's name."""
    grouped = collections.defaultdict(list)
    for name, calls in recorded_calls().items():
        grouped[stem(name)] += calls
    return grouped

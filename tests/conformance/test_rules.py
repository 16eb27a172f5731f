"""Every rule against real tensors. REFOLD_TEST_DEVICE names another device than the CPU, and
REFOLD_TEST_EFFORT=5 takes five times the samples."""

import builtins
import itertools
import math
import operator
import random
import re

import pytest
import rule_driver
import torch
from aten_calls import (
    DEVICE,
    Call,
    default_of,
    described,
    is_marked_written,
    name_of,
    observe,
    operator_named,
    parameters_of,
    request_for,
    tensors_in,
)
from broken_calls import broken_calls
from derived_calls import calls_from_kin, stem, variants
from opinfo_calls import EFFORT, recorded_calls, related_calls
from torch._subclasses import FakeTensorMode

pytestmark = pytest.mark.filterwarnings("ignore")

RULES = {entry["op"]: entry["parameters"] for entry in rule_driver.ask("--operators")}
TENSOR_RULES = [name for name in RULES if name.startswith(("aten.", "prims."))]

# PyTorch has no CPU kernel for these.
CUDA_ONLY = {
    "aten._fused_rms_norm_backward",
    "aten.bmm.dtype",
    "aten.mm.dtype",
    *(
        f"aten._scaled_dot_product_{kernel}_attention{direction}"
        for kernel in ("cudnn", "efficient", "flash")
        for direction in ("", "_backward")
    ),
}
# These take graphs or nothing at all. tests/graph/rules_test.cpp has them.
NOT_ON_VALUES = [
    name
    for name in RULES
    if name.startswith("higher_order.") or name.endswith("lazy_load_decompositions")
]
SCALAR_RULES = [name for name in RULES if name not in (*TENSOR_RULES, *NOT_ON_VALUES)]


def depends_on_the_processor(call):
    """oneDNN convolves volumes in half precision, and keeps channels last, only on some."""
    if DEVICE.type != "cpu" or not name_of(call.op).startswith(("aten.conv", "aten._conv")):
        return False
    weight = call.named()["weight"]
    return weight.dim() == 5 and (call.autocast or weight.dtype == torch.bfloat16)


def observations_of(name):
    choice = random.Random(name)
    torch.manual_seed(0)
    calls = recorded_calls().get(name, [])
    lacking = 24 * EFFORT - len(calls)
    if lacking > 0:
        calls = calls + calls_from_kin(
            operator_named(name), related_calls()[stem(name)], lacking, choice
        )
    # The variants are drawn at random, so few calls are each taken several times.
    calls = calls * math.ceil(12 / max(len(calls), 1))
    calls = (variant for call in calls for variant in variants(call, choice))
    seen = (observe(call) for call in calls if not depends_on_the_processor(call))
    return [observation for observation in seen if observation]


def tensor_differences(ruled, real):
    sizes = real["sizes"]
    for field in ("dtype", "device", "requires_grad", "conjugate", "negative", "storage"):
        if ruled[field] != real[field]:
            yield field
    if len(ruled["sizes"]) != len(sizes) or any(
        a not in (b, "?") for a, b in zip(ruled["sizes"], sizes, strict=True)
    ):
        yield "sizes"
    elif 0 not in sizes:
        strides = zip(ruled["strides"], real["strides"], sizes, strict=True)
        if any(a not in (b, "?") and size > 1 for a, b, size in strides):
            yield "strides"
        if ruled["offset"] not in (real["offset"], "?"):
            yield "offset"


def differences(ruled, real):
    """A rule may leave a value to the data, as "?". It may claim a write or a draw that these
    contents did not need, but may miss none."""
    if "refused" in ruled:
        yield ruled["refused"]
        return
    if len(ruled["results"]) != len(real.results):
        yield "the number of results"
        return
    for at, (a, b) in enumerate(zip(ruled["results"], real.results, strict=True)):
        if all(isinstance(value, dict) and "sizes" in value for value in (a, b)):
            yield from (f"{field} of result {at}" for field in tensor_differences(a, b))
        elif a not in (b, "?"):
            yield f"result {at}"
    if not real.changed <= set(ruled["written"]):
        yield "a write is missed"
    if real.draws and not ruled["draws"]:
        yield "a draw is missed"


def shown(value):
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, dict) and "sizes" in value:
        flags = "".join(
            f" {flag}" for flag in ("requires_grad", "conjugate", "negative") if value[flag]
        )
        return "{dtype}{sizes}{strides}+{offset}@{storage}".format(**value) + flags
    return str(value)


def report(ruled, real):
    settings = {name: real.request[name] for name in ("grad_enabled", "autocast")}
    return (
        f"{', '.join(differences(ruled, real))}\n"
        f"  call {shown(real.request['arguments'])} {settings}\n"
        f"  rule {shown(ruled.get('results'))}\n"
        f"  real {shown(real.results)}"
    )


def answered_calls(name):
    """What the rule says and what is real, for each sample that the rule does not decline."""
    observations = observations_of(name)
    outcomes = rule_driver.ask(requests=[real.request for real in observations])
    return [pair for pair in zip(outcomes, observations, strict=True) if "declined" not in pair[0]]


@pytest.mark.parametrize("name", TENSOR_RULES)
def test_rule_agrees_with_real_tensors(name):
    pairs = answered_calls(name)
    if name in CUDA_ONLY and DEVICE.type == "cpu":
        assert not pairs, "it runs on the CPU, and needs no exemption"
        pytest.skip("PyTorch has no CPU kernel")
    assert pairs, "no sample reaches the rule: add one to extra_calls.py"
    wrong = [report(*pair) for pair in pairs if any(differences(*pair))]
    assert not wrong, f"{len(wrong)} of {len(pairs)} calls differ:\n" + "\n".join(wrong[:5])

    if any(ruled["written"] for ruled, _ in pairs):
        assert any(real.changed or real.bumped for _, real in pairs), "it never writes"
    if any(ruled["draws"] for ruled, _ in pairs):
        assert any(real.draws for _, real in pairs), "it never draws"


# Operators that refuse by their arguments alone, and whose kernels check before they read.
STRICT = re.compile(
    r"aten\.(group_norm|rrelu|\w+_cell|conv(_transpose)?\dd|convolution|upsample_\w+\dd|im2col|col2im"
    r"|(reflection|replication)_pad\dd|(fractional|adaptive)_max_pool\dd|grid_sampler|[cp]dist"
    r"|binary_cross_entropy(_with_logits)?|smooth_l1_loss|searchsorted|(nan)?quantile|histc|histogram"
    r"|mvlgamma|polygamma|normal\.\w+_float|fill_diagonal_|is_nonzero|ormqr|linalg_(qr|norm|matrix_norm)"
    r"|_chunk_cat|combinations|triangular_solve)(\.\w+)?"
)


@pytest.mark.parametrize("name", list(filter(STRICT.fullmatch, TENSOR_RULES)))
def test_rule_refuses_what_pytorch_refuses(name):
    choice = random.Random(name)
    calls = recorded_calls().get(name) or calls_from_kin(
        operator_named(name), related_calls()[stem(name)], 8, choice
    )
    calls = [call for call in calls if all(t.numel() for t in tensors_in(call.arguments))]
    valid = [
        call for call in choice.sample(calls, min(len(calls), 3 * EFFORT)) if observe(call.copy())
    ]
    refused = [
        (change, request_for(call, {}))
        for change, call in itertools.chain.from_iterable(map(broken_calls, valid))
        if observe(call.copy()) is None
    ]
    assert refused, "no change breaks the call"
    outcomes = rule_driver.ask(requests=[request for _, request in refused])
    accepted = [
        f"{change}: {shown(request['arguments'])}"
        for (change, request), ruled in zip(refused, outcomes, strict=True)
        if "results" in ruled
    ]
    assert not accepted, "\n".join(accepted[:5])


@pytest.mark.parametrize("name", ["aten._fft_c2c", "aten._fft_r2c", "aten._fft_c2r"])
def test_cuda_transforms_agree_with_fake_tensors(name):
    """PyTorch's fake kernels follow cuFFT's steps, and need no GPU."""
    choice, seen = random.Random(name), []
    dtype = torch.float32 if name.endswith("r2c") else torch.complex64
    with FakeTensorMode():
        for _ in range(40):
            order = choice.sample(range(5), 5)
            signal = torch.empty_permuted((2, 3, 4, 5, 6), order, dtype=dtype, device="cuda:0")
            dims = choice.choice([sorted, list])(choice.sample(range(5), choice.randint(1, 5)))
            last = (
                2 * (signal.size(dims[-1]) - 1) if name.endswith("c2r") else choice.random() < 0.7
            )
            call, storages = Call(operator_named(name), [signal, dims, 0, last]), {}
            seen.append((request_for(call, storages), described(call.run(), storages)))
    outcomes = rule_driver.ask(requests=[request for request, _ in seen])
    for ruled, (request, fake) in zip(outcomes, seen, strict=True):
        assert not any(tensor_differences(ruled["results"][0], fake)), shown(request["arguments"])


def test_schemas_are_those_of_pytorch():
    """A file gives arguments by name, and leaves out those that have their default."""

    def entry(parameter):
        written = {"name": parameter.name, "written": is_marked_written(parameter)}
        if not parameter.has_default_value():
            return written
        return written | {"default": described(default_of(parameter), {})}

    real = {name: [entry(p) for p in parameters_of(operator_named(name))] for name in TENSOR_RULES}
    assert {name: (RULES[name], real[name]) for name in real if RULES[name] != real[name]} == {}


@pytest.mark.parametrize("name", SCALAR_RULES)
def test_scalar_rule_agrees_with_python(name):
    module, _, attribute = name.partition(".")
    function = getattr(
        {"_operator": operator, "builtins": builtins, "math": math, "torch": torch}[module],
        attribute,
    )
    numbers = [-7, -1, 0, 2, 3, 2.5, -0.75, True, False]
    samples = (
        [[[2, 3, -1]]]
        if name == "torch.sym_sum"
        else itertools.product(numbers, repeat=len(RULES[name]))
    )
    requests, expected = [], []
    for arguments in samples:
        try:
            expected.append(described([function(*arguments)], {}))
        except (ArithmeticError, AssertionError, TypeError, ValueError):
            continue
        requests.append(
            {
                "op": name,
                "arguments": described(arguments, {}),
                "grad_enabled": True,
                "autocast": False,
            }
        )
    outcomes = zip(requests, rule_driver.ask(requests=requests), expected, strict=True)
    answered = [
        (call, ruled["results"], real) for call, ruled, real in outcomes if "results" in ruled
    ]
    assert len(answered) > len(requests) / 4
    assert [(call, ruled, real) for call, ruled, real in answered if ruled != real] == []

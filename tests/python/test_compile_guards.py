"""`refold.compile` never runs stale code."""

import collections
import contextlib
import copy
import math
import random
import weakref

import pytest
import torch
from compiling import Layer, Model, agree, compiles, with_middle
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import refold


class Doubled(Layer):
    def middle(self, hidden):
        return hidden * 2


def tie(model, at):
    model.layers[at].up.weight = model.layers[0].down.weight


def transpose_memory(model, at):
    weight = model.layers[at].up.weight
    weight.data = weight.data.T.contiguous().T


def toggle_hook(model, at):
    if model.layers[at]._forward_hooks:
        model.layers[at]._forward_hooks.clear()
    else:
        model.layers[at].register_forward_hook(lambda _module, _inputs, output: output / 2)


def swap_layer(model, at):
    model.layers[at] = (Layer, Doubled)[at % 2]().to(model.head.weight.dtype)


def set_attribute(name, *values):
    def change(model, at):
        old = getattr(model.layers[at], name)
        setattr(model.layers[at], name, next(it for it in values if it != old))

    return change


CHANGES = {
    "mode": lambda model, _: model.train(not model.training),
    "mode of a layer": lambda model, at: model.layers[at].train(not model.layers[at].training),
    "number": set_attribute("scale", 2, 0.5),
    "function": set_attribute("activation", torch.relu, torch.erf),
    "list": lambda model, at: model.layers[at].powers.append(model.layers[at].powers.pop(0) + 1),
    "dtype": lambda model, _: model.double() if model.head.bias.itemsize == 4 else model.float(),
    "frozen": lambda model, at: (w := model.layers[at].up.weight).requires_grad_(
        not w.requires_grad
    ),
    "swapped": swap_layer,
    "class": lambda model, at: setattr(model.layers[at], "__class__", Doubled),
    "order": lambda model, _: model.layers.append(model.layers.pop(0)),
    "bias": lambda model, at: setattr(model.layers[at].down, "bias", None),
    "hook": toggle_hook,
    "tie": tie,
    "strides": transpose_memory,
    "forward": lambda model, at: setattr(model.layers[at].down, "forward", torch.neg),
    "values": lambda model, at: model.layers[at].up.weight.data.mul_(0.5),
    "new weight": lambda model, _: setattr(model.head, "bias", nn.Parameter(model.head.bias + 1)),
    "buffer": lambda model, at: setattr(
        n := model.layers[at].norm, "running_mean", n.running_mean + 1
    ),
}


def step(run, model, x, shift):
    model.zero_grad()
    output = run(x, shift)
    if output.requires_grad:
        output.float().square().mean().backward()
    return output, output.requires_grad, [p.grad for p in model.parameters()], list(model.buffers())


def assert_fresh(compiled, x, shift=0, tolerance=1e-4):
    """`compiled` is compared with an eager copy of what its model is now."""
    with torch.inference_mode(False):
        eager = copy.deepcopy(compiled.__reduce_ex__(2)[1][0])
    want = step(eager, eager, x, shift)
    assert_close(step(compiled, compiled, x, shift), want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_takes_effect(change):
    compiled, x = refold.compile(Model(), inner="eager", fullgraph=True), torch.randn(5, 8)
    assert_fresh(compiled, x)
    CHANGES[change](compiled, 1)
    with compiles() as records:
        assert_fresh(compiled, x.to(compiled.head.bias.dtype))
    assert len(records) == (change not in ("values", "new weight", "buffer", "order"))


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_are_never_stale(seed):
    chance = random.Random(seed)
    inner = "aot_eager" if seed == 0 else "eager"
    compiled = refold.compile(Model(), inner=inner, fullgraph=True, recompile_limit=100)
    modes = [contextlib.nullcontext] * 3 + [torch.no_grad, torch.inference_mode]
    for _ in range(10 if seed == 0 else 40):
        for name in chance.sample(sorted(CHANGES), chance.choice([0, 1, 1, 2])):
            CHANGES[name](compiled, chance.randrange(3))
        x = torch.randn(chance.choice([2, 5, 5, 9]), 8, dtype=compiled.head.bias.dtype)
        x = chance.choice([x, x, x.T.contiguous().T])
        with chance.choice(modes)(), torch.autocast("cpu", enabled=chance.random() < 0.15):
            tolerance = 0.1 if torch.is_autocast_enabled("cpu") else 1e-4
            assert_fresh(compiled, x, chance.choice([0, 0, 1, 7, 0.5, True]), tolerance)


def test_a_recompile_names_the_attribute_and_both_values():
    compiled, x = refold.compile(Model(), inner="eager"), torch.randn(5, 8)
    with compiles() as records:
        for scale in (1.5, 2, 1.5, 2):
            compiled.layers[1].scale = scale
            compiled(x)
        compiled.head.weight.requires_grad_(False)
        compiled(x)
    assert [it["recompile_reason"].partition(" (")[0] for it in records[1:]] == [
        "layers.1.scale, read at compiling.py:25: was 1.5, now 2",
        "head.weight, requires_grad: was True, now False",
    ]


def test_a_change_to_a_class_or_a_hook_of_every_module():
    model, x = with_middle(lambda self, hidden: hidden * self.gain).eval(), torch.randn(5, 8)
    kind, compiled = type(model.layers[0]), refold.compile(model, inner="eager", fullgraph=True)
    for kind.gain in (2, 3):
        assert_close(compiled(x), model(x))
    kind.middle = lambda _self, hidden: -hidden
    assert_close(compiled(x), model(x))
    with nn.modules.module.register_module_forward_hook(lambda _m, _i, output: output + 1):
        assert_close(compiled(x), model(x))
    assert_close(compiled(x), model(x))
    parametrize.register_parametrization(model.head, "weight", nn.Tanh())
    assert_close(compiled(x), model(x))


def test_defaults():
    def function(x):
        return x + torch.ones(3)

    compiled, x = refold.compile(function, inner="eager", fullgraph=True), torch.tensor(1)
    compiled(x)
    with torch.device("meta"):
        assert compiled(x).is_meta
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(compiled(x), function(x))
    finally:
        torch.set_default_dtype(torch.float32)


def test_arguments_that_are_one_tensor_or_share_memory():
    def function(a, b):
        return a.add_(1) * (2 if a is b else b)

    compiled = refold.compile(function, inner="aot_eager")
    with pytest.warns(UserWarning, match="shares its memory"):
        for pair in (lambda t: (t, t + 1), lambda t: (t, t), lambda t: (t[:2], t[1:3])):
            ours, theirs = torch.arange(4.0), torch.arange(4.0)
            assert_close((compiled(*pair(ours)), ours), (function(*pair(theirs)), theirs))


def test_plain_values_and_structures():
    def function(x, value):
        return x * 2, repr(value) if not isinstance(value, int) else value is True

    compiled = refold.compile(function, inner="eager", fullgraph=True, recompile_limit=20)
    x = torch.ones(2)
    for value in (1, True, 1.0, 0.0, -0.0, "1", None, (1.0,), [1.0], {"a": 1.0}, {"b": 1.0}, 2**70):
        assert compiled(x, value)[1] == function(x, value)[1]


def test_python_does_not_read_the_values_of_a_tensor_attribute():
    model = with_middle(lambda self, hidden: hidden * self.gain.item()).eval()
    for layer in model.layers:
        layer.gain = torch.tensor(2.0)
    compiled, x = refold.compile(model, inner="aot_eager"), torch.randn(5, 8)
    for _ in range(2):
        assert_close(compiled(x), model(x))
        model.layers[1].gain.add_(1)


def test_a_buffer_that_is_assigned():
    class Averaging(Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(8))

        def middle(self, hidden):
            self.average = 0.5 * self.average + hidden.detach().mean(0)
            return hidden - self.average

    assert agree(Model(Averaging), torch.randn(5, 8), steps=3, fullgraph=True) == []


def test_lazy_modules_get_their_weights_from_an_eager_call():
    model, x = nn.Sequential(nn.LazyLinear(4), nn.Tanh()), torch.randn(5, 8)
    compiled = refold.compile(model, inner="eager", fullgraph=True)
    with compiles() as records:
        assert_close([compiled(x), compiled(x)], [model(x)] * 2)
    assert len(records) == 1


def by_class(x, n):
    match n:
        case int():
            return x * n
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * {"2": 5, "3": 7}.get(str(n), 1),
        lambda x, n: x * {"rows 2": 5, "rows 3": 7}.get(f"rows {x.shape[0]}", 1),
        lambda x, n: x * n if type(n) is int and type(x) is torch.Tensor else x,
        lambda x, n: x * n if type(int) is type and isinstance(int, type) else x,
        lambda x, n: x * n if isinstance(x.sum().item(), int) else x,
        lambda x, n: x * math.pow(n, 2),
        by_class,
    ],
)
def test_a_number_that_turns_dynamic_still_looks_like_one(function):
    compiled = refold.compile(function, inner="eager", fullgraph=True)
    for n in (2, 3, 4):
        assert_close(compiled(torch.arange(n), n), function(torch.arange(n), n))
    assert not {"type", "isinstance"} & globals().keys()


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.weight.gain = 1
        self.recent, self.order = collections.deque([1]), collections.OrderedDict(a=1, b=2)
        vars(self)["owner"] = weakref.proxy(self)

    def forward(self, x):
        first = next(iter(self.order.values()))
        return x * self.weight.gain * sum(self.recent) * first * getattr(x, "_scale", 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: model.recent.append(2),
        lambda model, x: model.order.move_to_end("a"),
        lambda model, x: setattr(model.weight, "gain", 3),
        lambda model, x: setattr(x, "_scale", 3),
    ],
)
def test_less_usual_places_are_guarded(change):
    model, x = Keeper(), torch.ones(2)
    compiled = refold.compile(model, inner="eager", fullgraph=True)
    before = compiled(x)
    change(model, x)
    assert_close(compiled(x), model(x))
    assert not torch.equal(compiled(x), before)


def test_copies_and_slices_of_a_compiled_module_are_their_own():
    registered = []

    class Net(nn.Sequential):
        def __init_subclass__(cls):
            registered.append(cls)

    compiled = refold.compile(Net(nn.Tanh(), nn.ReLU(), nn.Sigmoid()), inner="eager")
    assert len(copy.deepcopy(compiled[:-1])) == 2
    assert not copy.copy(compiled).eval().training and compiled.training
    compiled.forward(torch.ones(2))
    Net.forward = lambda self, x: -x
    assert_close(compiled.forward(torch.ones(2)), -torch.ones(2))
    assert registered == []


def test_a_tensor_that_the_call_makes_from_bytes_is_a_constant():
    def function(x):
        return x + torch.frombuffer(bytearray([1, 2]), dtype=torch.uint8)

    compiled = refold.compile(function, inner="eager", fullgraph=True, recompile_limit=1)
    for x in torch.randn(3, 2):
        assert_close(compiled(x.clone()), function(x))


def _often(change):
    """The interpreter has faster ways of storing once a line has run many times."""

    def run(model):
        for _ in range(300):
            change(model)

    return run


class Scaled(torch.nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.gain, self.table = "small", {"a": 1}

    def forward(self, x):
        return x * len(self.gain) * sum(self.table.values()) + self.shift


class Negated(Scaled):
    def forward(self, x):
        return -x


def _store(model):
    model.inner.gain = "large one"


def _store_plainly(model):
    model.holder.gain = "large one"


LATE_CHANGES = {
    "attribute": _often(_store),
    "attribute of a plain object": _often(_store_plainly),
    "shadowing": lambda model: setattr(model.inner, "shift", 2.0),
    "class attribute": lambda model: setattr(type(model.inner), "shift", 3.0),
    "class": lambda model: setattr(model.inner, "__class__", Negated),
    "whole __dict__": lambda model: setattr(model.holder, "__dict__", {"gain": ""}),
    "deletion": lambda model: delattr(model.holder, "gain"),
    "item": lambda model: model.inner.table.update(a=4),
    "setdefault": lambda model: model.inner.table.setdefault("b", 4),
    "clear": lambda model: model.inner.table.clear(),
    "popitem": lambda model: model.inner.table.popitem(),
    "first hook": lambda model: model.inner.register_forward_hook(lambda *call: call[2] + 5),
}


@pytest.mark.parametrize("change", LATE_CHANGES)
def test_a_change_after_many_hits(change):
    """By then, a dict that has not been written is no longer read."""

    class Holder:
        gain = "of the class"

    class Outer(torch.nn.Module):
        def forward(self, x):
            return self.inner(x) + len(self.holder.gain)

    model, x = Outer(), torch.ones(2)
    model.inner, model.holder = type("Own", (Scaled,), {})(), Holder()
    model.holder.gain = "small"
    compiled = refold.compile(model, inner="eager", fullgraph=True)
    before = [compiled(x) for _ in range(5)]
    LATE_CHANGES[change](model)
    assert not torch.equal(model(x), before[-1])
    torch.testing.assert_close([compiled(x) for _ in range(4)], [model(x)] * 4)

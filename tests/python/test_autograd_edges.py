"""What eager execution keeps out of autograd's graph stays out, and late state is not ignored."""

import functools
import operator
import types

import pytest
import torch
from compiling import Model
from torch import nn
from torch.utils.checkpoint import checkpoint

import refold

ROUTES = {
    "compile": lambda it: refold.compile(it, inner="aot_eager", fullgraph=True),
    "backend": lambda it: torch.compile(it, backend=refold.backend("aot_eager")),
    "inductor": lambda it: refold.compile(it, fullgraph=True),
}
CUTS = {
    "detach": lambda it: it.detach(),
    "data": lambda it: it.data,
    "no_grad": torch.no_grad()(torch.sin),
    "sizes": torch.ones_like,
}


class Recurrent(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.linear, self.hidden, self.cut = nn.Linear(4, 4), torch.zeros(2, 4), cut

    def forward(self, x):
        self.hidden = self.linear(x + self.cut(self.hidden)).tanh()
        return self.hidden * 2


@pytest.mark.parametrize(
    ("route", "cut"),
    [*(("compile", it) for it in CUTS), ("backend", "detach"), ("inductor", "detach")],
)
def test_state_that_is_cut_off_from_the_last_step(route, cut):
    gradients = []
    for wrap in (lambda it: it, ROUTES[route]):
        torch.manual_seed(0)
        model = Recurrent(CUTS[cut])
        run = wrap(model)
        for _ in range(3):
            run(torch.ones(2, 4)).sum().backward()
        gradients.append(model.linear.weight.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("route", ["compile", "backend"])
def test_no_gradient_goes_from_a_critic_to_its_generator(route):
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    fake = ROUTES[route](generator)(torch.ones(4))
    ROUTES[route](lambda it: critic(it.detach()))(fake).backward()
    assert generator.weight.grad is None and critic.weight.grad is not None


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.deep = Model(), Model()
        self.first, self.second, self.written = (nn.Linear(4, 8) for _ in range(3))

    def forward(self, x):
        hidden = self.trunk(x)
        first, filled = self.first(hidden).relu_(), hidden.repeat(1, 3)
        filled[:, 4:] = self.written(hidden)
        return first[1:], self.deep(self.second(hidden)), filled, hidden.argmax()


@pytest.mark.parametrize("route", ["compile", "inductor"])
def test_a_head_whose_result_is_not_used_gets_no_gradient(route):
    model, x = Heads(), torch.randn(5, 8)
    runs = model, ROUTES[route](model)
    for used in ([0], [1], [2], [0, 2], [0, 1, 2]):
        gradients = []
        for run in runs:
            model.zero_grad()
            results = run(x)
            sum(results[at].square().sum() for at in used).backward()
            gradients.append({name: it.grad for name, it in model.named_parameters()})
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("place", ["weight", "after accumulation", "argument"])
def test_a_hook_upstream_of_an_unused_head_never_gets_none(place):
    model, x = Heads(), torch.randn(5, 8, requires_grad=True) * 1
    weight, seen = model.second.weight, []
    results = ROUTES["compile"](lambda x: (model(x.detach())[0], *model(x)))(x)
    if place == "after accumulation":
        weight.register_post_accumulate_grad_hook(lambda it: seen.append(it.grad))
    else:
        {"weight": weight, "argument": x}[place].register_hook(seen.append)
    results[0].sum().backward()
    assert all(it is not None and not it.any() for it in seen)


def test_a_gradient_that_is_written_into_a_detached_argument():
    def function(x, weight):
        detached = x.detach()
        detached += weight
        return x.sum(), detached

    x, weight = torch.ones(2, requires_grad=True) * 1, torch.ones(2, requires_grad=True)
    with pytest.warns(UserWarning, match="through one of its views"):
        refold.compile(function, inner="aot_eager")(x, weight)[1].sum().backward()
    assert weight.grad.tolist() == [1, 1]


def test_an_argument_that_is_detached_in_place():
    weight = torch.ones((), requires_grad=True)
    hidden = weight * 3
    with pytest.warns(UserWarning, match="detach_ of a tensor from outside"):
        result = refold.compile(lambda it: it.detach_() * weight, inner="aot_eager")(hidden)
    (result + hidden).backward()
    assert weight.grad == 3 and not hidden.requires_grad


def test_a_weight_that_only_gets_new_data():
    book, weight = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

    def step(x):
        book.data = book.data * 0.5 + x
        return x * weight

    ROUTES["compile"](step)(torch.ones(2)).sum().backward()
    assert book.grad is None and book.tolist() == [1.5, 1.5]


@pytest.mark.parametrize("route", ["compile", "backend"])
def test_hooks_for_saved_tensors_see_only_real_ones(route):
    kinds, model = set(), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda it: kinds.add(type(it)) or it, lambda it: it
    ):
        ROUTES[route](model)(torch.ones(2, 4))
    assert kinds and kinds <= {torch.Tensor, nn.Parameter}


def test_a_float_that_turns_dynamic_between_the_runs_of_a_checkpoint():
    def scaled(x, factor):
        return (x * factor).sin() * weight

    x, weight, gradients = torch.ones(4, requires_grad=True), nn.Parameter(torch.ones(4)), []
    for run in (scaled, ROUTES["inductor"](scaled)):
        total = sum(checkpoint(run, x, it, use_reentrant=False).sum() for it in (0.1, 0.2, 0.3))
        gradients.append(torch.autograd.grad(total, (x, weight)))
    torch.testing.assert_close(*gradients)


SCALES = {"loss": [1.0], "steps": 0}


def loss_scale():
    return SCALES["loss"][0]


class Scaled(torch.autograd.Function):
    gain = torch.ones(())

    @staticmethod
    def forward(ctx, x, settings):
        ctx.settings = settings
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Scaled.gain * ctx.settings.strength * loss_scale(), None


CHANGES = {
    "'gain'": lambda _, patch: patch.setattr(Scaled, "gain", torch.full((), 2.0)),
    "'strength'": lambda settings, _: setattr(settings, "strength", 2.0),
    "'bias'": lambda settings, _: settings.bias.add_(1),
    "0": lambda *_: operator.setitem(SCALES["loss"], 0, 2.0),
}


def with_late_reads(settings, x):
    hidden = x * 2
    hidden.register_hook(lambda gradient: gradient + settings.bias.sin())
    return Scaled.apply(hidden, settings).sum()


@pytest.mark.parametrize("place", CHANGES)
def test_state_that_changes_between_the_passes_is_an_error(place, monkeypatch):
    monkeypatch.setitem(SCALES, "loss", [1.0])
    settings = types.SimpleNamespace(strength=1.0, bias=torch.zeros(()), unread=0)
    run = functools.partial(ROUTES["compile"](with_late_reads), settings)
    x = torch.ones(2, requires_grad=True)
    total = run(x)
    SCALES["steps"], settings.unread = 1, 1
    assert torch.autograd.grad(total, x)[0].tolist() == [2, 2]
    total = run(x)
    CHANGES[place](settings, monkeypatch)
    with pytest.raises(refold.Error, match=f"reads {place}, which has changed"):
        total.backward()
    wanted = torch.autograd.grad(with_late_reads(settings, x), x)
    torch.testing.assert_close(torch.autograd.grad(run(x), x), wanted)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["conjugate", "negative"])
def test_a_gradient_that_comes_as_a_lazy_view(route, kind):
    def function(x):
        return torch.complex(x.sin(), x * 2) if kind == "conjugate" else x.sin() * x

    x, gradients = torch.randn(4, requires_grad=True), []
    given = torch.randn(4, dtype=torch.complex64).conj()
    given = given if kind == "conjugate" else torch._neg_view(torch.randn(4))
    for run in (function, ROUTES[route](function)):
        gradients.append(torch.autograd.grad(run(x), x, given))
    torch.testing.assert_close(*gradients)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, settings):
        ctx.settings, ctx.strength = settings, settings.strength
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.t() * -ctx.strength * ctx.settings.gain, None


def test_names_that_only_look_alike_may_change_between_the_passes(monkeypatch):
    settings, x = types.SimpleNamespace(gain=2), torch.ones(2, requires_grad=True)
    run, total = ROUTES["compile"](lambda x: Reversed.apply(x, settings).sum()), 0
    for settings.strength in (1.0, 2.0):
        for name in ("t", "strength"):
            monkeypatch.setitem(globals(), name, settings.strength)
        total = total + run(x)
    assert torch.autograd.grad(total, x)[0].tolist() == [-6, -6]

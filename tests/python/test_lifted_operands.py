"""Layers that differ only in a probability, an index or a storage offset share a function."""

import pytest
import torch
import torch.nn.functional as F
from test_functions import Counting
from test_gradients import X, filler, gradients, through_backend, through_compile
from torch.testing import assert_close

import refold

routes = pytest.mark.parametrize("route", [through_backend, through_compile])


def nodes_compiled(route, model, *inputs):
    """It also compares the results, the draws and the gradients with eager's."""
    torch._dynamo.reset()
    inner = Counting()
    assert_close(gradients(route(model, inner), *inputs), gradients(model, *inputs))
    return sum(inner.sizes)


DRAWS = {
    "stochastic_depth": lambda x, p: x * x.new_empty(len(x), 1).bernoulli_(p).div_(p),
    "default_rate": lambda x, p: x * torch.empty_like(x).bernoulli_(*[p][: p != 0.5]),
    "bernoulli": lambda x, p: x * torch.bernoulli(x.detach(), p),
    "dropout": lambda x, p: F.dropout(x, p),
    "dropout_transposed": lambda x, p: F.dropout(x.t(), p).t(),
    "dropout_in_place": lambda x, p: F.dropout(x * 2, p, inplace=True),
    "in_place": lambda x, p: (x * 2).mul_(p).add_(p).sub_(2 * p).div_(1 + p),
}


def dropping(draw, depth):
    def model(x):
        for layer in range(depth):
            x = filler(x) + draw(x, 0.5 + layer / 32)
        return x

    return model


@routes
@pytest.mark.parametrize("name", DRAWS)
def test_a_probability_is_an_operand_and_the_draws_are_eagers(name, route):
    few, many = (nodes_compiled(route, dropping(DRAWS[name], depth), X) for depth in (5, 10))
    assert few == many < 80


def test_the_rate_of_dropout_by_channel_is_an_operand_of_a_trace():
    assert nodes_compiled(through_compile, dropping(F.dropout1d, 10), X.view(2, 3, 2)) < 40


@routes
def test_dropout_that_draws_nothing_is_not_merged_with_dropout_that_does(route):
    def model(x):
        for rate, is_on in [(0.0, True), (0.2, True), (0.3, False), (0.4, True), (1.0, True)]:
            x = filler(x) + F.dropout(x, rate, is_on)
        return x

    nodes_compiled(route, model, X)


@routes
@pytest.mark.parametrize("budget", [1.0, 0.01])
def test_inductor_uses_one_draw_for_both_passes(route, budget):
    def layers(weights):
        return [F.dropout(filler(it), 0.3 + layer / 16) for layer, it in enumerate(weights)]

    weights = [torch.rand(64).add(1).requires_grad_() for _ in range(4)]
    with torch._functorch.config.patch(activation_memory_budget=budget):
        results = route(layers, "inductor")(weights)
    sum(results).sum().backward()
    for result, weight in zip(results, weights, strict=True):
        assert 0 < (result == 0).sum() < 64
        assert_close(result == 0, weight.grad == 0)


STEPS = {
    "index": lambda xs: (xs[at] for at in range(len(xs))),
    "second_dimension": lambda xs: (xs.transpose(0, 1)[:, at] for at in range(len(xs))),
    "unbind": lambda xs: xs.unbind(),
    "split": lambda xs: xs.flatten(0, 1).split(3),
}


def recurrence(steps):
    def model(state, xs):
        for x in steps(xs):
            state = filler(state + x).tanh()
        return state

    return model


@routes
@pytest.mark.parametrize("name", ["index", "second_dimension"])
def test_the_steps_of_a_loop_share_a_function(name, route):
    model = recurrence(STEPS[name])
    few, many = (nodes_compiled(route, model, X, torch.randn(count, 3, 4)) for count in (5, 12))
    assert few == many < 30


@routes
@pytest.mark.parametrize("name", ["unbind", "split"])
def test_operands_that_differ_in_their_offsets_share_a_function(name, route):
    inner, model, xs = Counting(), recurrence(STEPS[name]), torch.randn(9, 3, 4)
    assert_close(gradients(route(model, inner), X, xs), gradients(model, X, xs))
    assert len(inner.sizes) == 2


@routes
@pytest.mark.parametrize("name", ["index", "unbind"])
def test_inductor_reads_each_step_at_its_own_offset(name, route):
    model, xs = recurrence(STEPS[name]), torch.randn(7, 3, 4)
    got, want = (gradients(it, X, xs) for it in (route(model, "inductor"), model))
    assert_close(got, want, atol=1e-4, rtol=1e-4)


@routes
@pytest.mark.parametrize("inner", ["aot_eager", "aot_eager_decomp_partition", "inductor"])
@torch.no_grad()
def test_a_body_that_depends_on_where_its_operand_starts(inner, route):
    def model(state, xs):
        for x in xs.unbind():
            state = filler(state + x.diagonal().sum() + x.unfold(1, 2, 2).sum()).tanh()
            state = state + x.as_strided((4,), (1,), 5) + x.as_strided((4,), (2,))
        return state

    xs = torch.randn(5, 3, 4)
    assert_close(route(model, inner)(X, xs), model(X, xs), atol=1e-4, rtol=1e-4)


@routes
@torch.no_grad()
def test_layers_write_to_their_slices_of_one_cache(route):
    def model(x, cache):
        for layer in range(len(cache)):
            cache[layer].add_(x)
            x = filler(x + cache[layer]).tanh()
        return x

    inner, caches = Counting(), (torch.ones(8, 3, 4), torch.ones(8, 3, 4))
    assert_close(route(model, inner)(X, caches[0]), model(X, caches[1]))
    assert_close(*caches)
    assert sum(inner.sizes) < 30


@torch.no_grad()
def test_small_steps_are_grouped_until_a_call_pays():
    def model(state, xs):
        for at in range(len(xs)):
            state = (state + xs[at]).tanh()
        return state

    inner, xs = Counting("eager"), torch.randn(5000, 3, 4)
    assert_close(through_compile(model, inner)(X, xs), model(X, xs))
    assert sum(inner.sizes) < 2 * 66


@pytest.mark.parametrize("name", ["index", "unbind"])
@pytest.mark.parametrize("route", ["backend", "compile"])
def test_offsets_and_indices_with_dynamic_sizes(route, name):
    inner, model = Counting(), recurrence(STEPS[name])
    if route == "backend":
        compiled = torch.compile(model, backend=refold.backend(inner), dynamic=True)
    else:
        compiled = refold.compile(model, inner=inner, dynamic=True, fullgraph=True)
    for rows in (3, 5, 2):
        state, xs = torch.randn(rows, 4), torch.randn(7, rows, 4)
        assert_close(gradients(compiled, state, xs), gradients(model, state, xs))
    assert sum(inner.sizes) < 40

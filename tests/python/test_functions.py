"""The backend's default route, on which each distinct body is compiled as a function."""

import gc
import operator
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import refold
from refold._compile.table import TABLE

X = torch.linspace(-1, 1, 32).view(4, 8)


class Counting:
    """An inner backend that keeps the number of calls in each graph that it is given."""

    def __init__(self, inner="aot_eager"):
        self.sizes, self.inner = [], torch._dynamo.lookup_backend(inner)

    def __call__(self, module, inputs, **options):
        self.sizes.append(sum(node.op.startswith("call_") for node in module.graph.nodes))
        return self.inner(module, inputs)

    def compile(self, model, **options):
        return torch.compile(
            model, backend=refold.backend(self, min_nodes=4, split=True), **options
        )


def layers(count, activation=nn.Tanh):
    return nn.Sequential(
        *(
            m
            for _ in range(count)
            for m in (nn.Linear(8, 8), activation(), nn.LayerNorm(8), nn.GELU())
        )
    )


def run(model):
    return lambda x: model(x)


@pytest.mark.parametrize("inner", ["aot_eager", Counting()], ids=["named", "callable"])
def test_any_inner_gets_functions_unless_it_asks_for_one_graph(inner):
    torch.compile(run(layers(3)), backend=refold.backend(inner, min_nodes=4, split=False))(X)
    assert not len(TABLE)
    torch.compile(run(layers(3)), backend=refold.backend(inner, min_nodes=4))(X)
    assert len(TABLE)


@torch.no_grad()
def test_models_and_graphs_share_a_body_until_dynamo_is_reset():
    def broken(x):
        x = first(x)
        torch._dynamo.graph_break()
        return second(x)

    inner, first, second, third = Counting(), layers(3), layers(5), layers(1)
    torch.testing.assert_close(inner.compile(broken)(X), broken(X))
    compiled = inner.compile(run(third))
    torch.testing.assert_close(compiled(X), third(X))
    assert inner.sizes == [4]
    for compiles in (2, 3):
        torch._dynamo.reset()
        assert not len(TABLE)
        compiled(X)
        assert len(inner.sizes) == compiles


CHANGES = {
    "autocast": lambda: torch.autocast("cpu"),
    "gradients": torch.enable_grad,
    "attention": lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
    "inductor": lambda: torch._inductor.config.patch({"cpp.simdlen": 1}),
    "custom_pass": lambda: torch._inductor.config.patch(post_grad_custom_post_pass=print),
    "autograd": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_the_key_has_what_the_code_depends_on(change):
    inner, model = Counting(), layers(1)
    inner.compile(lambda x: model(x))(X)
    inner.compile(lambda x: model(x))(X)
    assert len(inner.sizes) == 1
    with CHANGES[change]():
        inner.compile(lambda x: model(x))(X)
    assert len(inner.sizes) == 2


@torch.no_grad()
def test_other_options_operators_and_layouts_get_other_code():
    inner, model, other = Counting(), layers(1), layers(1, nn.Sigmoid)
    inner.compile(lambda x: model(x))(X)
    inner.compile(lambda x: model(x), options={"a": 1})(X)
    inner.compile(lambda x: other(x))(X)
    inner.compile(lambda x: model(x))(X.t().contiguous().t())
    assert len(inner.sizes) == 4


def test_the_table_holds_no_weights_and_is_bounded(monkeypatch):
    monkeypatch.setattr(TABLE, "capacity", 2)
    model = layers(3)
    weight = weakref.ref(model[0].weight)
    Counting().compile(run(model))(X).sum().backward()
    del model
    gc.collect()
    assert len(TABLE) == 2
    assert weight() is None
    Counting().compile(lambda x: x.sin())(X)
    assert len(TABLE) == 2


@torch.no_grad()
def test_each_call_has_the_guards_of_its_body_on_its_own_symbols():
    def guarding(module, inputs):
        # As a compiler may, this one relies on the parity of a size.
        rows = next(it for it in inputs if isinstance(it, torch.SymInt))
        is_even = bool(rows % 2 == 0)
        compiles.append(is_even)
        return lambda *arguments: tuple(it + is_even for it in module(*arguments))

    def model(*caches):
        return [cache.sin().cos().neg().sum(0).exp() for cache in caches]

    compiles = []
    compiled = torch.compile(model, backend=refold.backend(guarding, min_nodes=4, split=True))
    for lengths in [(4, 6, 8), (10, 12, 14), (4, 6, 7), (3, 6, 8)]:
        caches = [torch.ones(length, 2) for length in lengths]
        for cache in caches:
            torch._dynamo.mark_dynamic(cache, 0)
        want = [it + (length % 2 == 0) for it, length in zip(model(*caches), lengths, strict=True)]
        torch.testing.assert_close(compiled(*caches), want)
    assert compiles == [True, False]


@torch.no_grad()
def test_a_differing_number_is_an_operand_and_another_difference_stays_in_the_driver():
    def model(x, middle):
        for layer in range(6):
            x = middle(x.sin().cos().neg().exp(), layer).tanh().abs().sqrt().erf() + x
        return x

    for middle, sizes in [(lambda x, i: (i + 0.5) * x, [10]), (lambda x, i: x.roll(i), [4, 5])]:
        inner = Counting()
        assert torch.equal(inner.compile(model)(X, middle), model(X, middle))
        assert inner.sizes == sizes


@pytest.mark.parametrize(("use", "compiles"), [(torch.mul, 1), (torch.clamp_max, 3)])
@torch.no_grad()
def test_a_float_that_changes_is_not_compiled_for_each_value(use, compiles):
    def model(x, number):
        for _ in range(3):
            x = use(x.sin().cos(), number).neg() + x
        return x

    inner = Counting("eager")
    compiled = inner.compile(model, dynamic=True)
    for number in (0.25, 0.5, 0.75, 0.8, 0.9):
        torch.testing.assert_close(compiled(X, number), model(X, number))
    assert len(inner.sizes) <= compiles


class Quantised(torch.Tensor):
    """Its values are `codes * step`."""

    def __new__(cls, codes, step):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, step):
        self.codes, self.step = codes, step

    def __repr__(self):
        return f"Quantised({self.codes}, {self.step})"

    def __tensor_flatten__(self):
        return ["codes"], self.step

    @classmethod
    def __tensor_unflatten__(cls, inner, step, sizes, strides):
        return cls(inner["codes"], step)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        plain = [it.codes * it.step if isinstance(it, cls) else it for it in args]
        return operator(*plain, **(kwargs or {}))


@pytest.mark.parametrize(
    ("dtype", "step", "compiles"),
    [(torch.int8, 0.5, 1), (torch.int16, 0.5, 2), (torch.int8, 0.25, 2)],
)
@torch.no_grad()
def test_tensor_subclasses_are_compared_by_what_they_hold(dtype, step, compiles):
    def model(x, weights):
        for weight in weights:
            x = (x * weight).sin().cos().tanh()
        return x

    weights = [Quantised(torch.arange(8, dtype=torch.int8) + layer, 0.5) for layer in range(4)]
    weights.append(Quantised(torch.arange(8, dtype=dtype), step))
    inner = Counting()
    torch.testing.assert_close(inner.compile(model)(X, weights), model(X, weights))
    assert inner.sizes == [4] * compiles


@torch.no_grad()
def test_the_driver_drops_each_value_after_its_last_use():
    results, alive = [], []

    def inner(module, inputs):
        def function(*arguments):
            alive.append(sum(result() is not None for result in results))
            (result,) = module(*arguments)
            results.append(weakref.ref(result))
            return (result,)

        return function

    torch.compile(run(layers(5)), backend=refold.backend(inner, min_nodes=4, split=True))(X)
    assert alive == [0, 1, 1, 1, 1]


@torch.no_grad()
def test_a_result_gets_the_strides_that_the_next_function_expects():
    def transposing(module, inputs):
        def function(x, *weights):
            assert x.is_contiguous()
            return [it.t().contiguous().t() for it in module(x, *weights)]

        return function

    model = layers(3)
    compiled = torch.compile(
        run(model), backend=refold.backend(transposing, min_nodes=4, split=True)
    )
    torch.testing.assert_close(compiled(X), model(X))


@torch.no_grad()
def test_a_body_that_fails_alone_leaves_the_graph_whole(caplog):
    def picky(module, inputs):
        assert len(inputs) > 10, "too small"
        return module.forward

    model = layers(3)
    compiled = torch.compile(run(model), backend=refold.backend(picky, min_nodes=4, split=True))
    torch.testing.assert_close(compiled(X), model(X))
    assert "shares nothing" in caplog.text and "too small" in caplog.text


def gradients(run, model, *inputs):
    model.zero_grad()
    run(*inputs).backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_gradient_flows_through_what_is_written_to_an_input():
    def forward(x, sink):
        sizes = []
        for layer in model:
            x = layer(x).sin().cos()
            sizes.append(x.pow(2).mean())
        sink.copy_(torch.stack(sizes))

    def loss(run):
        return lambda: (run(X, sink := torch.zeros(4)), sink.sum())[1]

    model = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    compiled = Counting().compile(forward)
    torch.testing.assert_close(gradients(loss(compiled), model), gradients(loss(forward), model))


def test_a_loss_that_each_layer_adds_to_in_place_is_shared():
    def forward(x):
        total = x.sum().exp().mul(0.1)
        for layer in model:
            x = layer(x).sin().cos()
            total += x.pow(2).mean()
        return total

    inner, model = Counting(), nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
    got = gradients(inner.compile(forward), model, X.clone().requires_grad_())
    torch.testing.assert_close(got, gradients(forward, model, X))
    assert sum(inner.sizes) < 20


def test_a_second_model_may_retain_its_graph():
    inner, first, second = Counting(), layers(2), layers(3)
    inner.compile(lambda x: first(x))(X.clone().requires_grad_()).sum().backward()
    loss = inner.compile(lambda x: second(x))(X.clone().requires_grad_()).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert len(inner.sizes) == 1


@torch.no_grad()
def test_a_result_that_is_overwritten_is_not_the_operand_that_it_equals():
    def returns_its_operand(module, inputs):
        # As Inductor does.
        for node in module.graph.find_nodes(op="call_function", target=operator.mul):
            node.replace_all_uses_with(node.args[0])
        module.recompile()
        return module.forward

    def forward(x):
        total = x * 1.0
        total.add_(model(x))
        return total + x

    model, backend = layers(3), refold.backend(returns_its_operand, min_nodes=4, split=True)
    torch.testing.assert_close(torch.compile(forward, backend=backend)(X.clone()), forward(X))


@torch.no_grad()
def test_a_few_nodes_that_differ_in_each_layer_cost_no_compile_each():
    def forward(x):
        for layer in range(8):
            x = x.sin().cos().neg().exp().roll(layer).clamp(max=layer + 1)
        return x

    inner = Counting()
    assert torch.equal(inner.compile(forward)(X), forward(X))
    assert inner.sizes == [4, 2]


def selects_rows(x):
    return x + x[x[:, 0] > 0].sum(0).sin().cos()


def in_a_profiled_range(x):
    with torch.profiler.record_function("block"):
        return x.sin().cos().tanh().neg()


@pytest.mark.parametrize(
    ("block", "scope"),
    [
        (selects_rows, torch.no_grad),
        (in_a_profiled_range, torch.no_grad),
        (lambda x: x.sin().cos().tanh().neg(), torch.inference_mode),
    ],
)
def test_blocks_are_shared_whole(block, scope):
    def forward(x):
        with scope():
            for _ in range(6):
                x = block(x)
            return x

    inner = Counting()
    with torch._dynamo.config.patch(capture_profiler_record_function=True):
        torch.testing.assert_close(inner.compile(forward, fullgraph=True)(X), forward(X))
    assert len(inner.sizes) == 1 and inner.sizes[0] < 20


RESTART = """
import sys, torch, refold
from test_functions import layers, X
model = layers(int(sys.argv[1]))
compiled = torch.compile(lambda x: model(x * 2).sum(), backend=refold.backend(min_nodes=4))
compiled(X.requires_grad_()).backward()
counts = torch._dynamo.utils.counters["aot_autograd"]
print(counts["autograd_cache_hit"], counts["autograd_cache_miss"], counts["autograd_cache_bypass"])
"""


def test_another_process_at_another_depth_finds_every_function_on_disk(tmp_path):
    def counts(depth):
        command = [sys.executable, "-c", RESTART, str(depth)]
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        done = subprocess.run(
            command, env=environment, cwd=Path(__file__).parent, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    assert counts(3) == ["0", "3", "0"]
    assert counts(7) == ["3", "0", "0"]

"""What `record` collects on each route, and that a report's advice is true."""

import logging
import os
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import refold

needs_own_tracer = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")


class Layer(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.linear, self.step, self.factor = nn.Linear(4, 4), step, 0.5
        self.register_buffer("gain", torch.full((4,), 2.0))

    def forward(self, x):
        x = self.linear(x)
        for k in range(5):
            x = x + (x + k).sin() * 0.1
        return self.step(self, x).tanh().cos().exp().sqrt()


def stack(step=lambda layer, x: x * layer.gain, depth=6):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(step) for _ in range(depth)))


X = torch.linspace(-1, 1, 12).view(3, 4)


class Counting:
    def __init__(self):
        self.given = []

    def __call__(self, module, inputs):
        graphs = [it.graph for it in module.modules() if isinstance(it, torch.fx.GraphModule)]
        self.given.append(sum(n.op.startswith("call_") for it in graphs for n in it.nodes))
        return module.forward


def compiled(model, *inputs, inner=None, split=True, **options):
    backend = refold.backend(inner or Counting(), split=split)
    with refold.record() as reports, torch.no_grad():
        run = torch.compile(model, backend=backend, **options)
        results = [run(x) for x in inputs or [X]]
    return reports, results[0]


def test_nodes_left_is_what_the_compiler_got_plus_the_calls(split):
    model, inner, whole = stack(), Counting(), Counting()
    model[3].step = lambda layer, x: x.erf()
    [report], _ = compiled(model, inner=inner, split=split)
    torch.compile(model, backend=whole)(X)
    calls = sum(body.calls for body in report.bodies)
    assert calls > 0 and report.nodes == whole.given[0]
    assert report.nodes_left == sum(inner.given) + (calls if split else 0)
    assert [part.nodes for part in report.parts] == inner.given
    assert list(report.phases) == ["planning", "building", "compiling"]
    assert sum(part.seconds for part in report.parts) >= report.mismatches[0].seconds > 0
    assert report.mismatches[0].summary == "module 3 differs from module 0"


@needs_own_tracer
def test_compile_counts_and_names_its_phases_as_the_backend_does():
    model, inner = stack(), Counting()
    model[3].step = lambda layer, x: x.erf()
    with refold.record() as reports, torch.no_grad():
        refold.compile(model, inner=inner)(X)
    [report] = reports
    calls = sum(body.calls for body in report.bodies)
    assert calls > 0 and report.nodes_left == sum(inner.given) + calls
    assert list(report.phases) == ["tracing", "planning", "building", "compiling"]


@needs_own_tracer
def test_compile_counts_a_body_as_it_counts_the_program():
    def step(layer, x):
        with torch.no_grad():
            return torch.add(*x.repeat(1, 2).chunk(2, 1))

    model = stack()
    for layer in model:
        layer.step = step
    with refold.record() as reports:
        refold.compile(model, inner="eager")(X.clone().requires_grad_())
    assert sum(part.nodes * part.calls for part in reports[0].parts) == reports[0].nodes


def test_compile_reports_no_body_of_a_plan_that_it_gave_up(monkeypatch):
    from refold._compile import driver

    monkeypatch.setattr(driver, "compile_functions", lambda *_: 1 / 0)
    with refold.record() as reports, torch.no_grad():
        refold.compile(stack(), inner=(inner := Counting()))(X)
    [report] = reports
    assert [report.nodes] == [report.nodes_left] == inner.given and not report.bodies
    assert "compiling" in report.phases and "left whole" in report.fallbacks[0]


def test_a_recompile_has_its_reason_and_reuses_no_body_of_another_shape(tmp_path):
    reports, _ = compiled(stack(), X, X[:2], dynamic=False)
    assert [len(report.recompiles) for report in reports] == [0, 1]
    assert "size mismatch" in reports[1].recompiles[0]
    assert {part.origin for part in reports[1].parts} == {"compiled"}
    assert str(reports).startswith("2 graphs: ")
    reports.save_html(tmp_path / "run.html")
    assert (tmp_path / "run.html").read_text().count("<section") == 2


def test_a_body_from_an_earlier_graph_says_so():
    inner = Counting()
    compiled(stack(), inner=inner)
    [report], _ = compiled(stack(depth=7), inner=inner)
    assert [(part.origin, part.calls) for part in report.parts] == [("earlier graph", 7)]
    assert report.nodes_left == 7


def test_a_graph_that_is_left_whole_warns_once_with_the_cause(caplog):
    caplog.set_level(logging.WARNING)
    with torch._inductor.config.patch(freezing=True):
        reports, _ = compiled(stack(depth=8), X, X[:2], dynamic=False)
    assert [report.nodes_left == report.nodes > 200 for report in reports] == [True, True]
    assert "freezing" in reports[0].fallbacks[0]
    assert caplog.text.count("shares almost nothing") == 1 and "freezing" in caplog.text


def test_export_fold_and_decompose_give_one_report_each(channel):
    with refold.record() as reports:
        program = refold.export(stack(depth=3), (X,))
        refold.export(stack(depth=3), (X,), fold=True)
        refold.fold(program)
        refold.decompose(program)
        analysis = refold.analyze(program)
    assert [report.name.split()[0] for report in reports] == ["export"] * 2 + ["fold", "decompose"]
    assert [report.nodes_left for report in reports[:3]] == [78, *[analysis.nodes_left] * 2]
    assert "lowering" in reports[3].phases
    assert channel.text.count("left to compile: ") == 5


def test_the_environment_saves_a_run(tmp_path):
    script = "import refold._report.recording as it\nwith it.graph('g'): it.note_fallback('<why>')"
    environment = os.environ | {"REFOLD_REPORT": str(tmp_path / "new")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    page, text = sorted((tmp_path / "new").iterdir())
    assert "<why>" in text.read_text() and "&#60;why&#62;" in page.read_text()


@pytest.mark.parametrize(
    "traced",
    [
        "L['self'].layers[3]",
        "L['self'].__dict__['_modules']['layers']._modules['3']",
        "getattr(L['self'].layers, '3')",
        "L['fn'].__closure__[0].cell_contents.__dict__._modules.layers.3",
    ],
)
def test_a_module_has_the_name_that_its_author_knows(traced):
    from refold._report.naming import module_path

    assert module_path(traced) == "layers.3"


def with_gain(gain):
    model = stack()
    model[3].gain = gain
    return model


def with_step(step, usual=lambda layer, x: x * layer.gain):
    model = stack(usual)
    model[3].step = step
    return model


def scaled(in_buffer):
    model = stack(lambda layer, x: x * (layer.gain if in_buffer else layer.factor))
    for at, layer in enumerate(model):
        layer.factor = 1 / (at + 1)
        layer.gain.fill_(layer.factor)
    return model


def frozen(is_frozen):
    model = stack()
    model[3].linear.bias.requires_grad_(not is_frozen)
    return model


class Tapped(nn.Module):
    """Returns a value from the inside of each layer."""

    def __init__(self, tap):
        super().__init__()
        self.taps = []
        self.layers = stack(lambda layer, x: self.taps.append(tap(layer, x)) or x * 2)

    def forward(self, x):
        x, taps = self.layers(x), list(self.taps)
        self.taps.clear()
        return x, taps


class Paired(nn.Module):
    """Each layer gets two tensors. Those of the first are one tensor and its view."""

    class Inner(Layer):
        def forward(self, x, y):
            return super().forward(x) + y, y.cos()

    def __init__(self, second):
        super().__init__()
        torch.manual_seed(0)
        self.second = second
        self.layers = nn.ModuleList(self.Inner(lambda _, x: x) for _ in range(6))

    def forward(self, x):
        x = x * self.layers[0].linear.bias
        y = self.second(x)
        for layer in self.layers:
            x, y = layer(x, y)
        return x, y


def twos(*size, **options):
    return torch.full(size, 2.0, **options)


def without_grad(layer, x):
    with torch.no_grad():
        gain = layer.gain.abs()
    return x * gain


def with_grad(layer, x):
    return x * layer.gain.abs()


def clamped(at):
    return lambda layer, x: x.clamp(max=at)


# By words of the advice: the model, and the model after it.
ADVICE = {
    "Cast it": (lambda: with_gain(twos(4, dtype=torch.float16)), stack),
    "contiguous()": (lambda: with_gain(twos(8)[::2]), stack),
    "starts elsewhere": (lambda: with_gain(twos(8)[4:]), stack),
    "requires_grad alike": (lambda: frozen(True), lambda: frozen(False)),
    "in a buffer": (lambda: scaled(False), lambda: scaled(True)),
    "same value": (lambda: with_step(clamped(99), clamped(98)), lambda: stack(clamped(98))),
    "same operators": (lambda: with_step(lambda it, x: x.clone() * it.gain), stack),
    "connect the values": (lambda: with_step(lambda it, x: it.gain * x), stack),
    "same settings": (lambda: with_step(without_grad, with_grad), lambda: stack(with_grad)),
    "clone it before the block": (
        lambda: Paired(lambda x: x.view(3, 4)),
        lambda: Paired(lambda x: x.view(3, 4).clone()),
    ),
    "clone that input": (
        lambda: Tapped(lambda it, x: it.gain.view(2, 2)),
        lambda: Tapped(lambda it, x: it.gain.clone().view(2, 2)),
    ),
    "clone it within": (
        lambda: Tapped(lambda it, x: x.abs()[1:]),
        lambda: Tapped(lambda it, x: x.abs()[1:].clone()),
    ),
}


def only_cause(report):
    [cause] = report.mismatches + report.refusals
    return cause


@pytest.mark.parametrize("words", ADVICE)
def test_advice_saves_nodes_and_keeps_the_results(words):
    before, after = (make() for make in ADVICE[words])
    first, second = (
        refold.analyze(model, (X.clone().requires_grad_(),)) for model in (before, after)
    )
    assert words in only_cause(first).advice
    assert second.nodes_left < first.nodes_left and not second.mismatches + second.refusals
    torch.testing.assert_close(after(X), before(X))


def test_a_first_input_without_a_gradient_is_no_accident():
    model = stack()
    for layer in model:
        layer.linear = nn.Sequential(*(nn.Tanh() for _ in range(20)), layer.linear)
    report = refold.analyze(model, (X,))
    assert not report.mismatches and "module 0 differs in whether its input" in report.designs[0]


def test_advice_to_lift_numbers():
    program = refold.export(model := scaled(False), (X,))
    with refold.record() as reports:
        refold.fold(program)
        lifted = refold.fold(program, lift_numbers=True)
    assert "lift_numbers=True" in only_cause(reports[0]).advice
    assert reports[1].nodes_left < reports[0].nodes_left
    torch.testing.assert_close(lifted.module()(X), model(X))


def counting_calls(layer, x):
    return x * layer.gain.add_(1)


def in_autocast(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ layer.linear.weight).float()


@pytest.mark.parametrize("step", [counting_calls, in_autocast])
def test_advice_to_split(step):
    [first], want = compiled(stack(step), split=False)
    [second], got = compiled(stack(step), split=True)
    assert only_cause(first).advice == "Compile with split=True."
    assert second.nodes_left < first.nodes_left and not second.refusals
    torch.testing.assert_close(got, want)


def test_advice_to_decompose_a_write():
    program = refold.export(stack(counting_calls, depth=3), (X,))
    assert "run_decompositions()" in only_cause(first := refold.analyze(program)).advice
    lowered = program.run_decompositions({})
    assert refold.analyze(lowered).nodes_left < first.nodes_left
    torch.testing.assert_close(refold.fold(lowered).module()(X), stack(counting_calls, depth=3)(X))


def dropping(layer, x):
    return nn.functional.dropout(x, layer.factor)


def test_advice_to_compile_rates_and_indices():
    table = torch.randn(6, 4)
    for step, numbers in (
        (dropping, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
        (lambda layer, x: x + table[layer.factor], [0, 0, 0, 3, 0, 0]),
    ):
        model = stack(step)
        for layer, number in zip(model, numbers, strict=True):
            layer.factor = number
        assert "With refold.compile" in refold.analyze(model, (X,)).mismatches[0].advice
        with refold.record() as reports, torch.no_grad():
            refold.compile(model, inner="eager")(X)
        assert not reports[0].mismatches and reports[0].bodies[0].calls == 6


def passing_on(function):
    def wrapper(self, *args, **kwargs):
        return function(self, *args, **kwargs)

    return wrapper


class Decorated(nn.Module):
    @passing_on
    def forward(self, x):
        return x.sin()


class Broken(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()


def test_a_graph_from_dynamo_has_its_class_in_its_name():
    reports = [it for model in (Decorated(), stack(depth=1), Broken()) for it in compiled(model)[0]]
    line = Broken.forward.__code__.co_firstlineno + 2
    assert [report.name.partition(" [")[0] for report in reports] == [
        "Decorated",
        "Sequential",
        "Broken.forward",
        f"Broken.forward after line {line}",
    ]


def test_the_last_compile_of_dynamo_mentions_its_limit():
    with torch._dynamo.config.patch(recompile_limit=3):
        reports, _ = compiled(Decorated(), *(torch.ones(n) for n in range(2, 7)), dynamic=False)
    assert ["recompile limit is 3" in str(report) for report in reports] == [False, False, True]


@needs_own_tracer
def test_calls_past_the_recompile_limit_are_no_graphs():
    run = refold.compile(Decorated(), inner="eager", dynamic=False, recompile_limit=2)
    with refold.record() as reports:
        for size in range(2, 7):
            run(torch.ones(size))
    text = str(reports)
    assert text.startswith("2 graphs: ") and " 0 nodes" not in text
    assert text.count("recompile limit of 2. Raise recompile_limit") == 1


@needs_own_tracer
def test_one_entry_lists_the_obstacles_with_what_to_do():
    class Branching(nn.Module):
        def forward(self, x):
            return x * 2 if x.sum() > 0 else x

    class Drawing(nn.Module):
        def forward(self, x):
            return x * random.random()

    model = nn.Sequential(Branching(), nn.Linear(4, 4), Drawing(), nn.Identity())
    with refold.record() as reports, pytest.warns(UserWarning):
        refold.compile(model, inner="eager")(X)
    [entry] = [report for report in reports if report.fallbacks]
    branch, draw = entry.fallbacks
    assert "Use torch.where" in branch and "Draw with torch" in draw
    assert str(entry).startswith("Sequential: code that refold does not compile")
    graphs = sum(report.nodes > 0 for report in reports)
    assert str(reports).startswith(f"{graphs} graphs: ") and " 0 nodes" not in str(reports)


def writing_to_one(x, y):
    return x.add_(1).sin(), y.cos()


def test_a_graph_that_is_left_whole_says_what_to_do():
    with torch._inductor.config.patch(freezing=True):
        [frozen], _ = compiled(stack())
    assert frozen.fallbacks[0].endswith("Turn Inductor's freezing off to share the layers.")
    with refold.record() as reports:
        torch.compile(writing_to_one, backend=refold.backend("eager"))(x := X.clone(), x[1:])
    assert reports[0].fallbacks[0].endswith("Compute a new tensor instead of writing in place.")

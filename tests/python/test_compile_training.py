"""Training set-ups that `refold.compile` carries itself, and obstacles that it keeps local."""

import contextlib
import copy
import functools
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from compiling import Counting, Layer, Model, agree, with_middle
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import refold


class Reversed(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(_context, x):
        return x

    @staticmethod
    def backward(_context, gradient):
        return -gradient * Reversed.strength


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(x, gate, power=2):
        return (x * gate.sigmoid()).T.contiguous().T, x.argmax(1), x.sum() * power

    @staticmethod
    def setup_context(context, inputs, outputs):
        context.save_for_backward(inputs[1], outputs[0])
        context.power = inputs[2]

    @staticmethod
    def backward(context, first, _indices, total):
        gate, result = context.saved_tensors
        return first * result + total * context.power, (first * gate).sum(0), None


def gated(self, hidden):
    first, indices, total = Gated.apply(hidden, self.up.bias)
    return first + indices[:, None] + total


def hooked(_self, hidden):
    hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return hidden


def with_one_kernel(_self, hidden):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*[hidden[None, None]] * 3)[0, 0]


def dropping(layer, hidden):
    return F.dropout(layer.down(hidden).sin(), 0.5) * hidden


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
CARRIED = {
    "custom function": lambda _, hidden: Reversed.apply(hidden),
    "custom function with a context": gated,
    "gradient hook": hooked,
    "checkpoint": lambda m, hidden: checkpoint(dropping, m, hidden, use_reentrant=False),
    "reentrant": lambda m, hidden: checkpoint(dropping, m, hidden, use_reentrant=True),
    "reentrant without a gradient": lambda m, hidden: (
        hidden + checkpoint(m.down, hidden.detach(), use_reentrant=True)
    ),
    "selective": lambda m, hidden: checkpoint(
        lambda it: m.down(it).sin(), hidden, use_reentrant=False, context_fn=SELECTIVE
    ),
    "custom function in a checkpoint": lambda m, hidden: checkpoint(
        gated, m, hidden, use_reentrant=False
    ),
    "requires_grad_": lambda m, hidden: (
        hidden + checkpoint(m.down, (hidden.detach() * 2).requires_grad_(), use_reentrant=True)
    ),
    "a layer that is never dropped": lambda m, h: h if torch.rand([]) < 0.0 else dropping(m, h),
    "attention kernel": with_one_kernel,
    "sizes in place": lambda _, hidden: (hidden * 2).unsqueeze_(0).transpose_(0, 1).squeeze_(1),
}


@pytest.mark.parametrize("inner", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", CARRIED)
def test_it_is_carried_and_shared(name, inner, channel):
    model = with_middle(CARRIED[name])
    model.layers.extend(copy.deepcopy(model.layers[1:]))
    assert agree(model, torch.randn(5, 8), inner=inner, tolerance=1e-4, fullgraph=True) == []
    assert "reused body" in channel.text and "left whole" not in channel.text


def test_a_backward_pass_has_its_guards(monkeypatch):
    compiled = refold.compile(lambda x: Reversed.apply(x).sum(), inner="aot_eager", fullgraph=True)
    for strength in (1.0, 2.0, 3.0):
        monkeypatch.setattr(Reversed, "strength", strength)
        x = torch.ones(2, requires_grad=True)
        assert_close(torch.autograd.grad(compiled(x), x)[0], torch.full((2,), -strength))


@pytest.mark.parametrize("inner", ["eager", "aot_eager"])
def test_a_checkpoint_saves_the_memory(inner):
    def block(x):
        for _ in range(10):
            x = (x @ x).sin()
        return x

    def saved(call):
        def model(x):
            for _ in range(3):
                x = call(block, x)
            return x

        compiled, sizes = refold.compile(model, inner=inner, fullgraph=True), []
        x = torch.randn(16, 16, requires_grad=True)
        compiled(x)
        with torch.autograd.graph.saved_tensors_hooks(lambda it: sizes.append(it) or it, id):
            compiled(x)
        return len(sizes)

    plain = saved(lambda function, x: function(x))
    assert saved(functools.partial(checkpoint, use_reentrant=False)) <= plain / 10


def test_a_checkpoint_that_would_write_twice_does_so():
    model = Model(
        type(
            "Again",
            (Layer,),
            {"__call__": lambda m, x: checkpoint(m.forward, x, use_reentrant=False)},
        )
    )
    (warning,) = agree(model, torch.randn(5, 8), inner="eager")
    assert "runs layers.*.norm uncompiled" in warning
    assert "a checkpoint whose function writes to state, or prints (at test_" in warning


def test_a_hook_that_reads_what_changes_after_it():
    def middle(_self, hidden):
        gain = 2
        hidden.register_hook(lambda gradient: gradient * gain)
        gain = 3
        return hidden

    (warning,) = agree(with_middle(middle), torch.randn(5, 8), inner="eager")
    assert "reads what the call changes" in warning


class Branching(Model):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if x.sum() > 0 or self.always() else -layer(x)
        return self.head(x)

    def always(self):
        return False


class Dropping(Model):
    def forward(self, x):
        for layer in random.sample(list(self.layers), 2):
            x = layer(x)
        return x


def test_an_obstacle_between_layers_leaves_them_compiled():
    def nodes(layers):
        torch._dynamo.reset()
        inner = Counting()
        (warning,) = agree(Branching(layers=layers), torch.randn(5, 8), inner=inner)
        assert "refold runs Branching uncompiled, and compiles the rest (9" in warning
        assert "test_compile_training.py" in warning and "torch.where" in warning
        return sum(len(module.graph.nodes) for module in inner.graphs)

    assert nodes(3) == nodes(9)


def test_layers_that_are_drawn_at_random():
    model, x, results = Dropping(layers=5).eval(), torch.randn(5, 8), []
    with pytest.warns(UserWarning, match="a draw from"):
        for run in (model, refold.compile(model, inner="eager")):
            random.seed(0)
            results.append([run(x) for _ in range(4)])
    assert_close(*results)


def test_hooks_that_must_run_do_so_around_a_compiled_forward():
    model, inner, threads = Model().eval(), Counting(), []
    for layer in model.layers:
        layer.register_forward_hook(lambda *_: threads.append(threading.current_thread()))
    x, before = torch.randn(5, 8), [dict(vars(it)) for it in model.modules()]
    with pytest.warns(UserWarning, match=r"runs the hooks of layers\.\* uncompiled"):
        assert_close(refold.compile(model, inner=inner)(x), model(x))
    assert len(threads) == 6 and len(inner.graphs) >= 2
    assert [list(vars(it)) for it in model.modules()] == list(map(list, before))


def test_a_report_lists_each_obstacle():
    class Gate(nn.Module):
        def forward(self, x):
            return x * 2 if x.max() > 9 else x

    model = Dropping(type("Gated", (Layer,), {"middle": lambda m, hidden: m.gate(hidden)}))
    for layer in model.layers:
        layer.gate = Gate()
    with refold.record() as reports, pytest.warns(UserWarning):
        refold.compile(model, inner="eager")(torch.randn(5, 8))
    notes = [note for report in reports for note in report.fallbacks if note.startswith("refold")]
    assert ["a draw from" in it for it in notes] == [True, False]
    assert "leaves layers.*.gate to torch.compile" in notes[1]


def test_a_write_beneath_a_checkpoint_that_is_not_compiled():
    """Its second run ends at the last tensor that it saves, which is before a replayed write."""

    def counts(compile):
        norm = nn.BatchNorm1d(8)
        x = torch.arange(40.0).view(5, 8).sin().requires_grad_()
        checkpoint(compile(norm), x, use_reentrant=False).square().sum().backward()
        return list(norm.buffers()), x.grad

    with pytest.warns(UserWarning, match="Write outside the checkpoint"):
        got = counts(lambda it: refold.compile(it, inner="aot_eager"))
    torch.testing.assert_close(got, counts(lambda it: it))


def test_hooks_for_saved_tensors_are_guarded():
    def gradient(run, hooks):
        x = torch.linspace(0, 1, 7).requires_grad_()
        with hooks:
            output = run(x)
        return torch.autograd.grad(output.sum(), x)

    def function(x):
        return (x * 3).sin()

    graphs = map(torch.fx.symbolic_trace, (lambda x: x.round(), lambda x: x.clone()))
    rounding = torch.autograd.graph.saved_tensors_hooks(*graphs)
    compiled = refold.compile(function, inner="aot_eager")
    rounded, exact = (gradient(compiled, it) for it in (rounding, contextlib.nullcontext()))
    torch.testing.assert_close(exact, gradient(function, contextlib.nullcontext()))
    assert not torch.allclose(rounded[0], exact[0])


@pytest.mark.parametrize("ask", [torch.Tensor.retain_grad, lambda it: it.register_hook(print)])
def test_the_gradient_of_a_result_that_the_call_goes_on_to_use_is_refused(ask):
    def function(x):
        hidden = x.sin() * 2
        return hidden, hidden.cos().sum()

    compiled, x = refold.compile(function, inner="aot_eager"), torch.ones(3, requires_grad=True)
    hidden, loss = compiled(x)
    ask(loss)
    loss.backward()
    hidden, loss = compiled(x)
    ask(hidden)
    with pytest.raises(refold.Error, match="would miss a part of its gradient"):
        loss.backward()


def test_a_gradient_hook_runs_without_autocast():
    def hooked(x):
        with torch.autocast("cpu"):
            hidden = x * 3
            hidden.register_hook(lambda gradient: gradient @ gradient / 7)
            return hidden.sin()

    x = torch.randn(4, 4, requires_grad=True)
    runs = hooked, refold.compile(hooked, inner="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in runs))

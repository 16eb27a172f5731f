"""`refold.compile`: what it takes and returns, and its compile cache."""

import copy
import gc
import io
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import models
import pytest
import torch
from compiling import Counting, Layer, Model, agree, compiles, with_middle
from torch import nn
from torch.testing import assert_close

import refold
from refold._compile import progress


def rows(count=5):
    return torch.randn(count, 8)


@pytest.mark.parametrize("build", [models.llama, models.bert, models.vit])
def test_real_models_train_as_in_eager(build, channel):
    model, inputs = build()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    assert agree(model, *inputs, tolerance=1e-3, fullgraph=True) == []
    assert "reused body" in channel.text
    assert "left whole" not in channel.text


def test_the_inner_compiler_gets_no_more_for_a_deeper_model():
    def nodes(layers):
        inner = Counting()
        refold.compile(Model(layers=layers), inner=inner, fullgraph=True)(rows())
        return sum(len(module.graph.nodes) for module in inner.graphs)

    assert nodes(12) == nodes(36)


def test_repeats_only_leaves_the_rest_eager():
    model, inner, x = Model().eval(), Counting(), rows()
    assert_close(refold.compile(model, inner=inner, repeats_only=True)(x), model(x))
    shapes = [
        n.meta["example_value"].shape
        for g in inner.graphs
        for n in g.graph.find_nodes(op="placeholder")
    ]
    assert (8, 8) in shapes
    assert model.head.weight.shape not in shapes


def test_the_result_is_the_module_for_state_modes_and_optimisers():
    model = Model()
    reference = copy.deepcopy(model)
    compiled = refold.compile(model, inner="aot_eager", fullgraph=True)
    assert isinstance(compiled, Model)
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert compiled.eval() is compiled
    assert not model.training
    compiled.train()
    x = rows()
    for net in (compiled, reference):
        optimiser = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            net(x).square().mean().backward()
            optimiser.step()
    assert_close(model.state_dict(), reference.state_dict())
    compiled.load_state_dict(Model().state_dict())
    assert_close(compiled.eval()(x), model(x))
    assert_close(compiled.forward(x), model(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_is_compiled_and_has_its_own_weights(duplicate):
    compiled, x = refold.compile(Model().eval(), inner="eager"), rows()
    before, other = compiled(x), duplicate(compiled)
    nn.init.zeros_(other.head.weight)
    with compiles() as records:
        assert_close(other(x), other.head.bias.expand(5, 4))
    assert len(records) == 1
    assert_close(compiled(x), before)


def test_a_function_follows_the_modules_and_tensors_that_it_reaches():
    model, offset, x = Model().eval(), torch.ones(4), rows()

    def step(x):
        return {"loss": nn.MSELoss()(model(x), offset.expand(5, 4)), "rows": x.shape}

    compiled = refold.compile(step, inner="eager", fullgraph=True)
    assert compiled.__name__ == "step"
    for change in (lambda: None, lambda: offset.mul_(3), model.train, lambda: model.layers.pop(0)):
        change()
        assert_close(compiled(x), step(x))


@pytest.mark.parametrize("folds", [False, True])
def test_a_loaded_exported_program(folds):
    def middle(_self, hidden):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            gate = hidden @ hidden.T @ hidden
        return hidden * gate.float()

    model, file = with_middle(middle).eval(), io.BytesIO()
    shapes = ({0: torch.export.Dim("rows", max=9)},)
    torch.export.save(refold.export(model, (rows(),), dynamic_shapes=shapes, fold=folds), file)
    compiled = refold.compile(torch.export.load(file), inner="aot_eager")
    with compiles() as records:
        for x in map(rows, (5, 6, 7)):
            assert_close(compiled(x), model(x))
    assert [it.get("fail_type") for it in records] == [None, None]
    with pytest.raises((AssertionError, RuntimeError), match="9"):
        compiled(rows(10))


def test_a_result_with_objects_in_it_is_made_anew():
    model = models.hf.LlamaModel(models.hf.LlamaConfig(**models.SIZES, num_hidden_layers=2)).eval()
    compiled, ids = refold.compile(model, inner="eager", fullgraph=True), models.tokens()
    first, second, want = compiled(ids), compiled(ids), model(ids)
    assert type(first) is type(want)
    assert first.past_key_values is not second.past_key_values
    assert_close(first.past_key_values.layers[1].keys, want.past_key_values.layers[1].keys)


def test_sizes_turn_dynamic_when_they_change_with_one_reason():
    model = Model().eval()
    compiled = refold.compile(model, inner="aot_eager", fullgraph=True)
    with compiles() as records:
        for count, shift in ((5, 0), (6, 0), (9, 0), (4, 3), (7, 8)):
            x = rows(count)
            assert_close(compiled(x, shift), model(x, shift))
    reasons = [it.get("recompile_reason", "").partition(" (")[0] for it in records]
    assert reasons == ["", "x, size(0): was 5, now 6", "shift, value: was 0, now 3"]


@pytest.mark.parametrize(("dynamic", "count"), [(True, 1), (False, 3)])
def test_dynamic(dynamic, count):
    compiled = refold.compile(Model().eval(), inner="eager", dynamic=dynamic)
    with compiles() as records:
        for x in map(rows, (3, 4, 5)):
            compiled(x)
    assert len(records) == count


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.shape[0] % 2 else x - 1,
        lambda x: x[:4] * len(x),
        lambda x: x * 2 if isinstance(x.shape[0], int) else x,
        lambda x: x * {3: 1, 4: 2}.get(x.shape[0], 7),
        lambda x: sum(x[at] for at in range(x.shape[0])),
        lambda x: x.reshape(-1, 4).squeeze() / x.shape[0] ** 0.5,
    ],
)
def test_python_that_asks_about_a_dynamic_size(function):
    compiled = refold.compile(function, inner="aot_eager", dynamic=True, fullgraph=True)
    for x in map(rows, (3, 4, 5, 6, 1, 3)):
        assert_close(compiled(x), function(x))


def test_views_with_changing_strides_and_offsets():
    model, base = Model().eval(), torch.randn(20, 30)
    compiled = refold.compile(model, inner="aot_eager", fullgraph=True)
    for x in (base[2:6, 3:11], base[4:9, 5:13], base[1:8, :8], base[::2, 4:12], base.T[3:9, :8]):
        assert_close(compiled(x), model(x))


def test_past_the_recompile_limit_calls_run_uncompiled(caplog):
    model, x = Model().eval(), rows()
    compiled = refold.compile(model, inner="eager", recompile_limit=2, dynamic=False)
    with compiles() as records:
        for shift in (0.5, 1.5, 2.5, 3.5):
            assert_close(compiled(x, shift), model(x, shift))
    assert len(records) == 2
    assert caplog.text.count("recompile limit of 2; this call differs in shift, value: was") == 1
    strict = refold.compile(model, inner="eager", recompile_limit=1, fullgraph=True)
    strict(x, 0.5)
    with pytest.raises(refold.LimitError, match=r"was 0\.5, now 1\.5"):
        strict(x, 1.5)


def test_nothing_compiles_while_a_full_graph_runs():
    nested = refold.compile(torch.sin, inner="eager")

    @torch.library.custom_op("refold_tests::nested", mutates_args=())
    def call_nested(x: torch.Tensor) -> torch.Tensor:
        return nested(x)

    call_nested.register_fake(torch.empty_like)
    with pytest.raises(refold.UsageError, match="compiled as a full graph, is running"):
        refold.compile(lambda x: call_nested(x), inner="eager", fullgraph=True)(rows())
    x = rows()
    assert_close(refold.compile(lambda x: call_nested(x), inner="eager")(x), x.sin())


def test_a_compiled_module_inside_another_is_traced_with_it():
    model, x = Model().eval(), rows()
    outer = nn.Sequential(refold.compile(model, inner="eager"), nn.Tanh())
    with compiles() as records:
        assert_close(refold.compile(outer, inner="eager", fullgraph=True)(x), model(x).tanh())
        assert_close(torch.compile(outer, backend="eager", fullgraph=True)(x), model(x).tanh())
    assert len(records) == 1


def test_with_a_profile_the_second_run_compiles_once(tmp_path, monkeypatch):
    monkeypatch.setenv("REFOLD_PROFILE_DIR", str(tmp_path))

    def run():
        compiled = refold.compile(Model().eval(), inner="eager", job_id="job")
        with compiles() as records:
            for x in map(rows, (3, 4, 5)):
                compiled(x)
        return len(records)

    assert [run(), run()] == [2, 1]


def test_user_context_joins_the_metrics_of_each_compile():
    compiled = refold.compile(lambda x, n: x * n, inner="eager", dynamic=False)
    with compiles() as records:
        hook = refold.add_user_context_hook(lambda: "epoch 3")
        with refold.user_context("warm-up"):
            compiled(rows(), 1.0)
        compiled(rows(), 2.0)
        hook.remove()
        compiled(rows(), 3.0)
    assert [it["user_context"] for it in records] == [{"epoch 3", "warm-up"}, {"epoch 3"}, set()]
    assert records[0]["dispatch_cache_misses"] == 1
    assert records[0]["trace_time_s"] > 0


def test_inductor_compiles_the_backward_pass_under_the_id_of_its_forward(channel):
    with compiles() as records:
        assert (
            agree(Model(layers=2), rows(), inner="inductor", tolerance=1e-3, fullgraph=True) == []
        )
    forward, *backward = records
    assert backward
    assert {(it["compile_id"], it["is_backward"]) for it in backward} == {
        (forward["compile_id"], True)
    }
    assert f"{forward['compile_id']} compiling the backward pass" in channel.text


def test_an_error_of_the_compiler_leaves_the_model_usable():
    answers = [ValueError("no compiler today"), KeyboardInterrupt()]

    def inner(module, _inputs):
        if answers:
            raise answers.pop(0)
        return module.forward

    model, x = Model().eval(), rows()
    compiled = refold.compile(model, inner=inner)
    with compiles() as records:
        with pytest.raises(ValueError, match="no compiler today"):
            compiled(x)
        with pytest.raises(KeyboardInterrupt):
            compiled(x)
        assert_close(compiled(x), model(x))
    assert [it.get("fail_type") for it in records] == ["ValueError", "KeyboardInterrupt", None]


def test_an_error_of_the_model_is_its_own(recwarn):
    model, x = Model().eval(), rows()
    compiled = refold.compile(model, inner="eager")
    with pytest.raises(RuntimeError) as eager:
        model(torch.randn(5, 7))
    with pytest.raises(RuntimeError) as ours:
        compiled(torch.randn(5, 7))
    assert str(ours.value) == str(eager.value)
    assert_close(compiled(x), model(x))
    assert not [it for it in recwarn if "refold" in str(it.message)]


def test_bad_arguments_fail_at_once():
    with pytest.raises(TypeError, match="but got int"):
        refold.compile(3)
    with pytest.raises(refold.UsageError, match="either mode or options"):
        refold.compile(Model(), mode="max-autotune", options={})
    with pytest.raises(Exception, match="Invalid backend"):
        refold.compile(Model(), inner="inducter")


def test_threads_share_each_compile():
    model, start = Model().eval(), threading.Barrier(4)
    compiled = refold.compile(model, inner="aot_eager", fullgraph=True)

    def work(number):
        start.wait()
        with torch.set_grad_enabled(number % 2 == 0):
            for _ in range(10):
                x = rows()
                assert_close(compiled(x), model(x))

    with compiles() as records, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(records) == 2


def test_compiled_code_keeps_no_model_alive():
    model = Model()
    model.layers[0].register_forward_hook(
        lambda _m, _i, output, owner=model: output * len(owner.layers)
    )
    compiled = refold.compile(model, inner="aot_eager", fullgraph=True)
    compiled(rows()).sum().backward()
    references = weakref.ref(model), weakref.ref(model.head.weight)
    del model, compiled
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_long_compile_shows_its_progress_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def inner(module, _inputs):
        deadline = time.monotonic() + 60
        while "compiling part 1" not in sys.stderr.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        return module.forward

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", Terminal())
    refold.compile(Layer(), inner=inner)(rows())
    assert "refold: Layer: compiling part 1" in sys.stderr.getvalue()
    assert sys.stderr.getvalue().endswith("\r\x1b[K")


@pytest.mark.skipif("TLPARSE" not in os.environ, reason="TLPARSE names no program")
def test_tlparse_renders_the_trace(tmp_path):
    refold.set_trace_directory(tmp_path / "trace")
    try:
        compiled = refold.compile(Model().eval(), inner="eager")
        for x in map(rows, (3, 4)):
            compiled(x)
    finally:
        refold.set_trace_directory(None)
    (log,) = (tmp_path / "trace").iterdir()
    command = [os.environ["TLPARSE"], "--strict", "--no-browser", "-o", tmp_path / "out", log]
    subprocess.run(command, check=True)
    (reason,) = (tmp_path / "out").rglob("recompile_reasons*")
    assert "x, size(0): was 3, now 4" in reason.read_text()
    assert "Model" in (tmp_path / "out" / "index.html").read_text()


def test_the_spellings_of_torch_compile():
    inner = Counting()

    @refold.compile(backend=inner, fullgraph=True)
    def function(x):
        return x + 1

    assert_close(function(torch.ones(2)), torch.full((2,), 2.0))
    assert len(inner.graphs) == 1
    assert refold.compile(torch.sin, disable=True) is torch.sin
    assert refold.__version__.startswith("0.")
    with pytest.raises(TypeError, match="no argument 'full_graph'. The nearest is 'fullgraph'"):
        refold.compile(torch.sin, full_graph=True)


def test_autocast_reaches_the_parts_of_a_composite_in_inference_mode():
    def function(x):
        return torch.tensordot(x.sin(), x.cos(), 1) + 1

    x = torch.randn(4, 4)
    with torch.inference_mode(), torch.autocast("cpu"):
        got = refold.compile(function, inner="aot_eager", fullgraph=True)(x)
        torch.testing.assert_close(got, function(x))


def test_a_parametrization_that_is_added_to_the_model_later():
    model, x = nn.Linear(2, 2), torch.ones(2)
    compiled = refold.compile(model, inner="eager")
    compiled(x)
    nn.utils.parametrizations.weight_norm(model)
    model.parametrizations.weight.original0.data.mul_(2)
    torch.testing.assert_close((compiled.weight, compiled(x)), (model.weight, model(x)))

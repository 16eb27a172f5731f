"""What a trace cannot stand for goes to `torch.compile`, and happens exactly as in eager."""

import functools
import itertools
import random
import sys
import types

import numpy as np
import pytest
import torch
from compiling import Layer, Model, agree, compiles, with_middle
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import refold


def reseeded(_self, hidden):
    torch.manual_seed(3)
    return hidden


def with_other_flags(_self, hidden):
    with torch.backends.cudnn.flags(enabled=False):
        return hidden


def written_through_a_view(_self, hidden):
    result = torch.zeros(hidden.shape)
    result[:, :4].copy_(hidden[:, 4:])
    return result


def scaled_by_a_literal(layer, hidden):
    return hidden * torch.tensor([layer.up.weight.detach()[0, 0]])


MIDDLES = {
    "depends on data": lambda _, hidden: hidden * 2 if hidden.sum() > 0 else hidden,
    "seeds the random generator": reseeded,
    "global flags": with_other_flags,
    "through one of its views": written_through_a_view,
    "a tensor inside the data": scaled_by_a_literal,
}


@pytest.mark.parametrize("cause", MIDDLES)
def test_one_warning_says_why_and_fullgraph_refuses(cause):
    model, x = with_middle(MIDDLES[cause]), torch.randn(5, 8)
    del model.layers[1:]
    with pytest.raises(refold.TraceError, match=cause):
        refold.compile(model, inner="eager", fullgraph=True)(x)
    (warning,) = agree(model, x, inner="eager")
    assert cause in warning


def test_a_backward_hook_of_a_module():
    model, x, seen = Model(layers=1), torch.randn(5, 8, requires_grad=True), []
    compiled = refold.compile(model, inner="eager")
    compiled(x)
    model.head.register_full_backward_hook(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match="hook") as caught:
        compiled(x).sum().backward()
    assert seen == [1]
    assert caught[0].filename == __file__


def test_a_hook_that_is_added_after_the_fallback():
    model, x = with_middle(MIDDLES["depends on data"]).eval(), torch.randn(5, 8)
    compiled = refold.compile(model, inner="eager")
    with pytest.warns(UserWarning, match="depends on data"):
        compiled(x)
    model.layers[0].up.register_forward_hook(lambda _module, _inputs, output: -output)
    assert_close(compiled(x), model(x))


def counts_with_an_iterator():
    numbers = itertools.count(1)
    return lambda x: x * next(numbers)


def counts_through_the_memory_of_an_array():
    total = np.zeros(2, np.float32)
    return lambda x: torch.from_numpy(total).add_(x) * 1


def draws_in_python():
    random.seed(0)
    return lambda x: x * random.random()


@pytest.mark.parametrize(
    "make", [counts_with_an_iterator, counts_through_the_memory_of_an_array, draws_in_python]
)
def test_python_state_changes_once_for_each_call(make):
    x, eager = torch.ones(2), make()
    want = [eager(x) for _ in range(3)]
    compiled = refold.compile(make(), inner="eager")
    with pytest.warns(UserWarning, match="refold cannot trace"):
        assert_close([compiled(x) for _ in range(3)], want)


@pytest.mark.parametrize("recursive", [True, False])
def test_a_disabled_function_runs_at_each_call(recursive):
    config, x = types.SimpleNamespace(scale=1.0), torch.ones(2)
    scaled = torch.compiler.disable(lambda x: x * config.scale, recursive)
    compiled = refold.compile(lambda x: scaled(x + 1), inner="eager")
    with pytest.warns(UserWarning, match="torch.compiler.disable"):
        compiled(x)
    config.scale = 3.0
    assert_close(compiled(x), x * 6)


def test_a_write_to_memory_from_bytes_is_refused():
    def function(x):
        return torch.frombuffer(bytearray(8), dtype=torch.float32).add_(x) * 2

    with pytest.raises(refold.TraceError, match="memory that no operator made"):
        refold.compile(function, inner="eager", fullgraph=True)(torch.ones(2))


def test_the_text_of_a_result_is_real():
    with pytest.warns(UserWarning, match="the text of a tensor"):
        assert refold.compile(lambda x: f"{x.sum():.1f}", inner="eager")(torch.ones(2)) == "2.0"


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("cause", "function", "argument"),
    [
        ("subclass Tagged", lambda it: it * 2, lambda x: x.as_subclass(Tagged)),
        ("sizes or strides of a tensor", lambda it: it.unsqueeze_(0) * 2, torch.clone),
    ],
)
def test_arguments_that_cannot_be_followed(cause, function, argument):
    x = torch.arange(3.0)
    ours, theirs = argument(x), argument(x)
    with pytest.warns(UserWarning, match=cause):
        got = refold.compile(function, inner="eager")(ours)
    want = function(theirs)
    assert type(got) is type(want)
    assert_close(got, want)
    assert repr(ours) == repr(theirs)


def test_a_memo_is_left_without_traced_tensors():
    @functools.cache
    def table(length):
        return torch.arange(length)

    x = torch.ones(3)
    compiled = refold.compile(lambda x: x + table(3), inner="eager", fullgraph=True)
    assert_close(compiled(x), x + table(3))


def test_an_import_during_the_trace_makes_real_tensors(tmp_path, monkeypatch):
    (tmp_path / "late_table.py").write_text("import torch\nTABLE = torch.arange(3.0) * 2\n")
    monkeypatch.syspath_prepend(tmp_path)

    def function(x):
        import late_table

        return x + late_table.TABLE

    x = torch.ones(3)
    assert_close(refold.compile(function, inner="eager", fullgraph=True)(x), function(x))
    del sys.modules["late_table"]


def test_scopes_inside_the_model():
    class Scoped(Layer):
        @torch.inference_mode()
        def statistics(self, hidden):
            return hidden.std()

        def middle(self, hidden):
            with torch.autocast("cpu"):
                with torch.no_grad():
                    gate = self.up(hidden).float()
                hidden = self.up(hidden).float()
            return hidden * gate + self.statistics(hidden)

    assert agree(Model(Scoped), torch.randn(5, 8), tolerance=5e-2, fullgraph=True) == []


def test_a_checkpoint_around_the_compiled_model():
    model, x = Model().eval(), torch.randn(5, 8, requires_grad=True)
    compiled = refold.compile(model, inner="aot_eager", fullgraph=True)
    got = torch.autograd.grad(checkpoint(compiled, x, use_reentrant=False).sum(), x)
    assert_close(got, torch.autograd.grad(model(x).sum(), x))


def test_under_a_transform_or_a_mode_the_model_runs_uncompiled():
    model, x = Model().eval(), torch.randn(2, 5, 8)
    compiled = refold.compile(model, inner="eager")
    with compiles() as records, pytest.warns(UserWarning, match="runs uncompiled"):
        assert_close(torch.vmap(compiled)(x), torch.vmap(model)(x))
        with FlopCounterMode(display=False) as counter:
            compiled(x[0])
    assert counter.get_total_flops() > 0
    assert records == []


def test_a_result_that_has_the_memory_of_an_array():
    array = np.ones(3)
    with pytest.warns(UserWarning, match="memory of a NumPy array"):
        refold.compile(lambda it: torch.from_numpy(it)[1:], inner="eager")(array).mul_(2)
    assert array.tolist() == [1, 2, 2]


def test_a_kept_tensor_that_has_the_memory_of_an_array():
    array, kept = np.ones(2), []

    def scaled(x):
        if not kept:
            kept.append(torch.from_numpy(array))
        return x * kept[0]

    compiled = refold.compile(scaled, inner="eager", fullgraph=True)
    for array[:] in (1, 5, 7):
        assert compiled(torch.ones(2)).tolist() == array.tolist()

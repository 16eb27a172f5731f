"""Tracing changes nothing of the user's, freezes no state, and falls back where it must."""

import builtins
import contextlib
import queue
import random
import threading
import warnings

import pytest
import torch
from torch import nn
from tracing import Around, assert_as_eager, export, rows

import refold


def snapshot(module):
    attributes = [{k: repr(v) for k, v in vars(m).items()} for m in module.modules()]
    classes = [sorted(vars(type(m))) for m in module.modules()]
    patched = nn.Module.__call__, nn.Module.__setattr__, builtins.max, torch.manual_seed
    flags = torch.is_grad_enabled(), torch.compiler.is_exporting(), torch.is_autocast_enabled("cpu")
    return attributes, classes, patched, flags, torch.get_rng_state().tolist(), random.getstate()


def meddle(m, x):
    m.last, m.flag = m.layer(x), True
    m.seen.append(x)
    m.table.add_(1)
    m.total = m.total + torch.rand(3)
    m.layer.register_forward_hook(lambda *_: None)
    random.random()
    torch.set_grad_enabled(False)
    return x * m.table


@pytest.mark.parametrize("ending", ["returns", "raises", "falls back"])
def test_nothing_of_the_users_changes(ending):
    def body(m, x):
        y = meddle(m, x)
        if ending == "raises":
            raise KeyError("the model's own")
        return torch.func.jvp(torch.sin, (y,), (y,))[1] if ending == "falls back" else y

    module, x = Around(body, seen=[], flag=False, table=torch.ones(3)).eval(), rows()
    before = snapshot(module)
    expected = {
        "returns": pytest.warns(UserWarning, match="random generator"),
        "raises": pytest.raises(KeyError, match="the model's own"),
        "falls back": pytest.warns(UserWarning),
    }
    with expected[ending]:
        refold.export(module, (x,))
    assert snapshot(module) == before


def test_a_tensor_that_escapes_says_so():
    sent = queue.SimpleQueue()
    export(Around(lambda m, x: sent.put(x + 1) or x), rows())
    kept = [sent.get()]
    for use in (lambda t: t + 1, torch.Tensor.sum, lambda t: t.tolist(), lambda t: t.numpy()):
        with pytest.raises(refold.UsageError, match="made while refold traced"):
            use(kept[0])
    with pytest.raises(refold.UsageError, match="made while refold traced"):
        export(Around(lambda m, x: x + kept[0]), rows())


def counter(m, x):
    m.state += 1
    return x * m.state


def late_switch(m, x):
    m.state += 1
    return x if m.state < 100 else -x


def late_switch_in_a_table(m, x):
    m.state["calls"] += 1
    return x if m.state["calls"] < 100 else -x


def last_input(m, x):
    before = x if m.state is None else m.state
    m.state = x
    return x - before


def running_sum(m, x):
    m.state = m.state + x
    return m.state


def growing_list(m, x):
    m.state.append(1)
    return x * len(m.state)


def accumulator(m, x):
    if m.state is None:
        m.state = torch.zeros(3)
    m.state[0] += 1
    return x + m.state


def growing_buffer(m, x):
    m.total = torch.cat([m.total, x[0]])
    return m.total.sum()


def read_then_written(m, x):
    count = m.state.item()
    m.state.add_(1)
    return x * count


@pytest.mark.parametrize(
    ("body", "state", "name"),
    [
        (counter, 0, "state"),
        (late_switch, 0, "state"),
        (late_switch_in_a_table, {"calls": 0}, r"state\[.calls.\]"),
        (lambda m, x: x if random.random() < 1e-9 else -x, None, ".*random generator"),
        (last_input, None, "state"),
        (running_sum, torch.zeros(4, 3), "state"),
        (growing_list, [], "state"),
        (accumulator, None, "state"),
        (growing_buffer, None, "total"),
        (read_then_written, torch.zeros(()), "state"),
        (lambda m, x: x * random.random(), None, ".*random generator"),
        (lambda m, x: torch.manual_seed(0) and x + torch.rand(3), None, "the random generator"),
    ],
)
def test_state_that_cannot_be_reproduced_is_refused(body, state, name):
    with pytest.raises(refold.TraceError, match=rf"^{name} .* at \w+\.py:\d+"):
        refold.export(Around(body, state=state), (rows(),))


def test_a_draw_that_seems_unused_in_evaluation_gets_a_warning():
    with pytest.warns(UserWarning, match="random generator change in each call"):
        export(Around(lambda m, x: -x if random.random() < 1 and m.training else x).eval(), rows())


def test_an_assignment_to_one_name_of_a_shared_buffer_is_refused():
    module = Around(lambda m, x: setattr(m, "total", m.total + x[0]) or m.total - m.start)
    module.register_buffer("start", module.total)
    with pytest.raises(refold.TraceError, match="total is assigned.* one tensor with start"):
        export(module, rows())


def test_a_counter_in_a_closure_is_refused():
    count = 0

    def body(m, x):
        nonlocal count
        count += 1
        return x * count

    with pytest.raises(refold.TraceError, match="^count is changed"):
        export(Around(body), rows())


def temporary(m, x):
    m.scratch = x + 1
    y = m.scratch * 2
    del m.scratch
    return y + hasattr(m, "scratch")


def lazy_table(m, x):
    if m.state is None:
        m.state = torch.zeros(3)
        m.state[::2] = torch.arange(2.0).sin()
    return x + m.state


def statistic(m, x):
    m.calls += 1
    m.state = x.sum()
    return x + m.state


@pytest.mark.parametrize("body", [lazy_table, statistic, temporary])
def test_state_that_makes_no_difference_is_allowed(body):
    module, x = Around(body, state=None, calls=0), rows()
    assert_as_eager(export(module, x), module, x)


def test_a_closure_sees_what_the_module_has_assigned():
    def body(m, x):
        m.scale = 3
        return m.layer(x)

    module, x = Around(body, scale=1), rows()
    module.layer.register_forward_hook(lambda _, inputs, y: y * module.scale)
    assert torch.equal(export(module, x).module()(x), module(x))


def test_another_thread_runs_the_same_model_meanwhile():
    main, seen = threading.current_thread(), []

    def elsewhere():
        seen.extend([module.last, module(x), torch.compiler.is_compiling(), max(x[0, 0], x[0, 1])])

    def body(m, y):
        m.last = y.sum()
        if threading.current_thread() is main and torch.compiler.is_exporting() and not seen:
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()
        return m.layer(y) * m.last

    module, x = Around(body, last="untouched"), rows()
    program = export(module, x)
    assert seen[0] == "untouched" and seen[2] is False
    assert torch.equal(seen[1], program.module()(x)) and torch.equal(module.last, x.sum())


def swallows(m, x):
    with contextlib.suppress(Exception):
        x = torch.func.jvp(torch.sin, (x,), (x,))[1]
    return x


def test_what_cannot_be_followed_goes_to_pytorch_with_one_warning():
    module, x = Around(swallows), rows()
    where = f"test_export_state.py:{swallows.__code__.co_firstlineno + 2}"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        program = refold.export(module, (x,))
    (warning,) = [w for w in caught if "refold" in str(w.message)]
    assert "function transform" in str(warning.message) and where in str(warning.message)
    assert warning.filename == __file__
    assert_as_eager(program, module, x)
    with pytest.raises(refold.TraceError, match=where):
        export(module, x)


def test_a_branch_on_data_is_not_frozen():
    with pytest.raises(refold.TraceError, match="depends on data"):
        export(Around(lambda m, x: x + 1 if x.sum() > 0 else x), rows())


@pytest.mark.parametrize(
    "read",
    [
        lambda x, index: torch.tensor(data=[index]),
        lambda x, index: torch.asarray([index]),
        lambda x, index: torch.Tensor([index]),
        lambda x, index: torch.LongTensor([index]),
        lambda x, index: x.new([index]),
        lambda x, index: x[:, [index]],
        lambda x, index: x[[index] * 32],
        lambda x, index: x.__setitem__((..., [index]), 0),
    ],
)
def test_a_buffer_inside_a_list_of_numbers_is_not_frozen(read):
    module = Around(lambda m, x: (x, read(x, m.index)))
    module.register_buffer("index", torch.tensor(1))
    with pytest.raises(refold.TraceError, match="a tensor inside the data"):
        export(module, rows())


def test_a_wrong_call_raises_the_error_of_pytorch():
    with pytest.raises(RuntimeError, match="same reduction dim") as raised:
        refold.export(Around(lambda m, x: x @ x), (rows(),))
    assert not isinstance(raised.value, refold.Error)


def test_weights_are_not_read():
    module, x = Around(lambda m, x: m.layer(x) * m.total.tolist()[0]), rows()
    program = export(module, x)
    with torch.no_grad():
        module.total.fill_(2)
    assert_as_eager(program, module, x)


@pytest.mark.parametrize(("model", "args"), [(torch.sin, (1,)), (nn.ReLU(), [1])])
def test_bad_arguments(model, args):
    with pytest.raises(TypeError, match="Module|tuple"):
        refold.export(model, args)


def test_nothing_in_inference_mode_gets_a_gradient():
    class Frozen(torch.nn.Linear):
        def forward(self, x):
            with torch.inference_mode():
                with torch.no_grad():
                    first = super().forward(x)
                second = super().forward(x)
            return first + 1, second + 1, super().forward(x)

    program = refold.export(Frozen(2, 2), (torch.ones(2),), fallback=False)
    assert [it.requires_grad for it in program.module()(torch.ones(2))] == [False, False, True]

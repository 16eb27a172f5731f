"""`refold.compile` follows the Python state that a call reads and writes."""

import builtins
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import io
import itertools
import logging
import math
import os
import queue
import random
import signal
import sys
import threading
import time
import types
import warnings
import weakref

import models
import numpy as np
import pytest
import torch
from compiling import Counting, Model, compiles, with_middle
from torch import nn
from torch.testing import assert_close

import refold
from refold._state import walk

X = torch.linspace(-1, 1, 4)
CALLS = 0
SEEN = []


def whole(function, **options):
    return refold.compile(function, **{"inner": "eager", "fullgraph": True, **options})


def reasons(records):
    return [it["recompile_reason"].partition(" (closest")[0] for it in records[1:]]


def counts_in_a_global():
    def function(x):
        global CALLS
        CALLS += 1
        return x * CALLS

    globals()["CALLS"] = 0
    return function


def counts_in_a_global_list():
    SEEN.clear()
    return lambda x: (SEEN.append(x + 1), sum(SEEN))[1]


def counts_in_a_closure():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * calls

    return function


def counts_in_a_class():
    class Counter:
        calls = 0

        def __call__(self, x):
            type(self).calls += 1
            return x * type(self).calls

    return Counter()


def counts_in_a_thread_local():
    box = threading.local()
    box.calls = 0

    def function(x):
        box.calls += 1
        return x * box.calls

    return function


def counts_under_a_lock():
    lock, box = threading.Lock(), [0]

    def function(x):
        with lock:
            box[0] += 1
        return x * box[0]

    return function


def counts_in_a_default():
    return lambda x, seen=[]: seen.append(1) or x * len(seen)


def counts_under_the_name_of_a_builtin():
    names = {"iter": 0}
    exec("def function(x):\n global iter\n iter += 1\n return x * iter", names)
    return names["function"]


@pytest.mark.parametrize("make", [it for name, it in globals().items() if "counts_" in name])
def test_python_state_changes_once_for_each_call(make):
    eager = make()
    want = [eager(X) for _ in range(4)]
    compiled = whole(make())
    assert_close([compiled(X) for _ in range(4)], want)


def test_what_is_not_read_is_free():
    model, x = Model().eval(), torch.randn(5, 8)
    model.steps, model.losses, model.dataset = 0, [], [None] * 10_000_000
    compiled = whole(model, recompile_limit=1)
    compiled(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(walk.Walk, "undo")
        for step in range(3):
            model.steps, model.other = step, object()
            model.losses.append(compiled(x).sum())


def test_a_footprint_past_the_limit_is_refused():
    data = [0] * (walk.MOST_PLACES + 1)
    with pytest.raises(refold.TraceError, match="more than 2000000 places .* as in data"):
        whole(lambda x: x * data[0])(X)


def test_a_chain_has_no_limit_of_depth():
    chain = last = types.SimpleNamespace(next=None, gain=2)
    for _ in range(5000):
        chain = types.SimpleNamespace(next=chain)

    def function(x):
        link = chain
        while link.next:
            link = link.next
        return x * link.gain

    compiled = whole(function)
    for last.gain in (2, 3):
        assert_close(compiled(X), X * last.gain)


def test_a_write_that_happens_once_compiles_nothing():
    def middle(self, hidden):
        if not hasattr(self, "ready"):
            self.ready = self.up.register_forward_hook(lambda *_: None)
        return hidden

    model, x = with_middle(middle).eval(), torch.randn(5, 8)
    compiled = whole(model, recompile_limit=1)
    with compiles() as records:
        assert_close([compiled(x) for _ in range(3)], [model(x)] * 3)
    assert len(records) == 1
    assert [len(layer.up._forward_hooks) for layer in model.layers] == [1, 1, 1]


def test_hooks_keep_their_activations():
    model, kept, last = Model().eval(), [], {}
    for layer in model.layers:
        layer.register_forward_hook(lambda _m, _i, output: kept.append(output))
        layer.up.register_forward_hook(lambda m, _i, output: last.update({m: output}))
    compiled = whole(model, inner="aot_eager", recompile_limit=1)
    for x in torch.randn(40, 5, 8).unbind():
        compiled(x.clone())
    ours = kept[-3:], list(last.values())
    model(x)
    assert len(kept) == 123 and ours[0][0].requires_grad
    assert_close(ours, (kept[-3:], list(last.values())))


def test_a_weight_that_is_given_other_data():
    class Clipped(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.clamp(-0.1, 0.1) * 0.9
            return super().forward(x)

    ours, theirs = Clipped(4, 4), Clipped(4, 4)
    theirs.load_state_dict(ours.state_dict())
    for run in (whole(ours, inner="aot_eager"), theirs):
        for _ in range(3):
            run(X).square().sum().backward()
    assert_close((ours.weight, ours.weight.grad), (theirs.weight, theirs.weight.grad))


def test_any_object_is_an_argument_or_a_result():
    @dataclasses.dataclass(slots=True)
    class Batch:
        rows: torch.Tensor
        seen: collections.deque

    def function(model, batch):
        batch.seen.append(len(batch.rows))
        result = Batch(model(batch.rows), batch.seen)
        result.rows.origin = batch
        return result, functools.partial(torch.add, result.rows)

    compiled = whole(function, recompile_limit=1)
    for _ in range(2):
        model, batch = nn.Linear(4, 2), Batch(torch.randn(3, 4), collections.deque())
        result, add = compiled(model, batch)
        assert_close(add(1), model(batch.rows) + 1)
        assert result.seen is batch.seen and result.rows.origin is batch and [*batch.seen] == [3]
    gone = weakref.ref(model), weakref.ref(batch.rows)
    del model, batch, result, add
    assert [it() for it in gone] == [None, None]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x / t,
        lambda x, t: (1 - t) * x.sum() + math.sqrt(t),
        lambda x, t: (x.long() * t).clamp(max=t) + (x > t / 4),
        lambda x, t: x.clone().mul_(t**2) + torch.tensor(t),
        lambda x, t: x * max(t, 1e-5) if t > 0 else x,
    ],
)
def test_a_float_that_changes_becomes_an_input(function):
    compiled = whole(function, inner="aot_eager", recompile_limit=2)
    for t in (0.5, 0.7, 1.9, 3.25):
        assert_close(compiled(X, t), function(X, t))


def test_a_float_in_control_flow_stays_a_guard():
    def function(x, t):
        return x * 2 if t > 1 else x

    compiled = whole(function)
    with compiles() as records:
        for t in (0.25, 0.5, 2.0, 0.75, 3.0):
            assert_close(compiled(X, t), function(X, t))
    line = function.__code__.co_firstlineno + 1
    assert reasons(records) == [
        f"t, whose value is needed at test_compile_state.py:{line}: was 0.5, now 2.0"
    ]


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_generate(kind, cache):
    sizes = {**models.SIZES, "num_hidden_layers": 3, "num_key_value_heads": 2, "eos_token_id": None}
    model = models.hf.AutoModelForCausalLM.from_config(
        models.hf.AutoConfig.for_model(kind, **sizes)
    )
    compiled, counts = whole(model.eval()), []
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    with compiles() as records:
        for length in (13, 11, 9, 5):
            ids = torch.randint(3, 30, (1, length))
            assert_close(compiled.generate(ids, **options), model.generate(ids, **options))
            counts.append(len(records))
    assert counts[0] <= 2 and counts[-1] <= 3


def test_output_happens_in_each_call_and_in_order(capsys):
    logger = logging.getLogger("a model")

    def function(x, step):
        print("step", step, x.shape, f"{x.sum():.1f} of {x.shape[0]}")
        logger.info("largest %s", x.max())
        warnings.warn(f"at {step}", stacklevel=1)
        return x + 1

    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(funcName)s:%(lineno)d %(message)s"))
    logger.addHandler(handler)
    outputs = []
    for run in (function, whole(function, recompile_limit=3)):
        with pytest.warns(UserWarning) as caught:
            for step in range(2, 8):
                logger.setLevel(logging.INFO if step < 6 else logging.ERROR)
                run(torch.arange(float(step)), step)
        outputs.append((capsys.readouterr().out, [(str(w.message), w.lineno) for w in caught]))
    logger.removeHandler(handler)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("cause", "source"),
    [
        ("clock", time.perf_counter),
        ("an iterator", itertools.count().__next__),
        ("a draw from", lambda: random.sample(range(9), 2)[0]),
        ("a draw from", lambda: np.random.rand()),
        ("module queue", queue.Queue().qsize),
        ("a file", io.StringIO("1").tell),
        ("posix.getpid", functools.partial(os.getpid)),
    ],
)
def test_what_cannot_be_guarded_is_an_obstacle(cause, source):
    def function(x):
        with contextlib.suppress(Exception):
            return x * source()
        return x

    with pytest.raises(refold.TraceError, match=cause):
        whole(function)(X)


@pytest.mark.parametrize("after_a_branch_on_data", [False, True])
def test_draws_are_those_of_eager_execution(after_a_branch_on_data):
    def function(x):
        if after_a_branch_on_data and x.sum() > 9:
            x = -x
        return x * random.sample(range(99), 1)[0]

    results = []
    with pytest.warns(UserWarning, match="refold"):
        for run in (function, refold.compile(function, inner="eager")):
            random.seed(1)
            results.append([run(X) for _ in range(4)])
    assert_close(*results)


@functools.singledispatch
def by_class(_value):
    return 1


by_class.register(int, lambda _value: 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * round(x.shape[0], -1),
        lambda x: x * by_class(x.shape[0]),
        lambda x: x * ((x.shape[0] > 9) is True),
        lambda x: x * x.shape[0].bit_length() * divmod(x.shape[0], 4)[1],
        lambda x: x * (x.__class__ is type(x + 1) is torch.Tensor),
        lambda x: max(x[0] * math.nan, x[1]) + min(x[1], x[0] * math.nan),
    ],
)
def test_a_stand_in_answers_as_the_real_value(function):
    compiled = whole(function)
    for size in (6, 14, 16, 25):
        x = torch.arange(float(size))
        assert_close(compiled(x), function(x), equal_nan=True)


def test_an_error_that_depends_on_data_is_not_compiled_away():
    def function(x):
        try:
            torch.linalg.cholesky(x)
        except RuntimeError:
            return -x
        return x

    compiled = refold.compile(function, inner="aot_eager")
    with pytest.warns(UserWarning, match="a try around aten.linalg_cholesky"):
        for x in (torch.eye(2), -torch.eye(2)):
            assert_close(compiled(x), function(x))


def test_a_wrapper_around_forward_applies_once():
    layer = nn.Linear(4, 4)
    want, compiled = layer(X) + 1, whole(layer)
    inner = compiled.forward
    compiled.forward = lambda x: inner(x) + 1
    assert_close([compiled(X), compiled.forward(X)], [want, want])


def test_a_memo_keeps_its_entries_and_is_asked_in_each_call():
    table = functools.cache(lambda size: torch.randn(size))
    before, compiled = table(3), whole(lambda x: x + table(len(x)), recompile_limit=1)
    assert_close(compiled(X), X + table(4))
    assert table(3) is before
    table.cache_clear()
    assert_close(compiled(X), X + table(4))


def test_what_others_write_during_a_trace_stays():
    shared, state, sent = [], types.SimpleNamespace(stop=False, calls=0), []
    begun, done = threading.Event(), threading.Event()

    def other():
        begun.wait()
        shared.append("theirs")
        done.set()

    @functools.cache
    def let_others_in():
        begun.set()
        done.wait()
        sent.append(signal.raise_signal(signal.SIGUSR1))

    def function(x):
        shared.append("first")
        state.calls += 1
        let_others_in()
        shared.append("last")
        return x + 1

    old = signal.signal(signal.SIGUSR1, lambda *_: setattr(state, "stop", True))
    threading.Thread(target=other).start()
    try:
        whole(function)(X)
    finally:
        signal.signal(signal.SIGUSR1, old)
    assert (shared, state.stop, state.calls) == (["theirs", "first", "last"], True, 1)


def test_tracing_leaves_no_mark():
    def marks():
        codes = nn.Module.__call__.__code__, logging.Logger._log.__code__
        tools = [sys.monitoring.get_tool(it) for it in range(6)]
        return dict(vars(builtins)), dict(globals()), dict(vars(nn.Module)), codes, tools

    def profiler(*_event):
        pass

    def function(x):
        return x * (builtins.max is real_max) * (sys.getprofile is not None)

    real_max, before = max, marks()
    sys.setprofile(profiler)
    try:
        assert_close(whole(function)(X), X)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert marks() == before


def test_a_reason_names_the_place_and_keeps_secrets(monkeypatch):
    model = types.SimpleNamespace(config=types.SimpleNamespace(name="a" * 999))

    def function(x):
        return x * len(os.environ["A_TOKEN"]) * len(model.config.name)

    monkeypatch.setenv("A_TOKEN", "first secret")
    compiled = whole(function)
    with compiles() as records:
        compiled(X)
        monkeypatch.setenv("ANOTHER", "1")
        monkeypatch.setenv("A_TOKEN", "the second secret")
        compiled(X)
        model.config.name = "the second secret"
        compiled(X)
    read = f"read at test_compile_state.py:{function.__code__.co_firstlineno + 1}"
    assert reasons(records) == [
        f"os.environ['A_TOKEN'], {read}: was a hidden value, now a hidden value",
        f"model.config.name, {read}: was '{'a' * 20}'... of length 999, now a hidden value",
    ]


def test_stances_act_as_on_torch_compile(monkeypatch):
    inner = Counting()
    compiled = refold.compile(lambda x: x + 1, inner=inner)
    for stance in ("force_eager", "eager_on_recompile"):
        with torch.compiler.set_stance(stance):
            compiled(X)
    with monkeypatch.context() as patch:
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        compiled(X)
    assert inner.graphs == []
    compiled(X)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(X)
        with pytest.raises(RuntimeError, match="fail_on_recompile.*rank"):
            compiled(X[None])


def test_a_call_that_hits_does_not_wait_for_a_compile():
    is_compiling, may_finish = threading.Event(), threading.Event()

    def inner(module, inputs):
        if inputs[0].dim() == 2:
            is_compiling.set()
            assert may_finish.wait(60)
        return module.forward

    compiled = whole(lambda x: x.sin(), inner=inner)
    compiled(X)
    (thread := threading.Thread(target=compiled, args=(X[None],))).start()
    assert is_compiling.wait(60)
    assert_close(compiled(X), X.sin())
    assert thread.is_alive()
    may_finish.set()
    thread.join()


class Plain:
    pass


class Mode(enum.Enum):
    ONLY = 1


class Rate(float):
    pass


def tallies_words(state, x):
    state.words.update(["a", "b"])
    state.totals["all"] += 1
    return x * state.words["a"] * state.totals["all"]


def with_a_memo_of_its_own(_state, x):
    power = functools.cache(lambda n: x if n == 0 else power(n - 1) * 2)
    return power(3)


def with_a_memo_under_autocast(state, x):
    with torch.autocast("cpu"):
        return x * state.product().dtype.itemsize


def records_by_name(state, x):
    state.records.setdefault("x", []).append(x + 1)
    return x


def compares_addresses(state, x):
    return x + (state.number is state.sentinel)


def reads_attributes_of_values(state, x):
    return x * state.mode.gain * state.rate.gain * state.rate * state.scheduled


def logs_a_shape(_state, x):
    logging.getLogger("quiet").debug(f"given {x.shape}")
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        *(tallies_words, with_a_memo_of_its_own, with_a_memo_under_autocast, records_by_name),
        *(compares_addresses, reads_attributes_of_values, logs_a_shape),
    ],
)
def test_many_calls_beside_an_idle_thread(function):
    def results(run):
        state = Plain()
        state.sentinel, state.mode, state.rate, state.records = -1, Mode.ONLY, Rate(2), {}
        state.words, state.totals = collections.Counter(), collections.defaultdict(int)
        state.product = functools.cache(lambda: torch.ones(2, 2) @ torch.ones(2, 2))
        for step in range(36):
            state.mode.gain = state.rate.gain = 2.0 + step
            state.number, state.scheduled = -(step % 3), np.float64(step + 0.5)
            size = 4 if function is compares_addresses else 2 + step
            yield run(state, torch.arange(float(size)))
        yield state.records

    (idle := threading.Thread(target=(stop := threading.Event()).wait)).start()
    try:
        assert_close(list(results(whole(function))), list(results(function)))
    finally:
        stop.set()
        idle.join()


def test_a_copy_of_a_model_with_a_compiled_forward_has_its_own_weights():
    model = nn.Linear(4, 4)
    model.forward = whole(model.forward)
    other = copy.deepcopy(model)
    nn.init.zeros_(other.weight)
    assert_close([model(X), other(X)], [model.weight @ X + model.bias, other.bias])


def test_what_is_written_before_an_error_stays():
    seen = []

    def function(x, index):
        seen.append(len(x))
        return x[index]

    compiled = whole(function)
    compiled(X, torch.tensor([0]))
    with pytest.raises(IndexError):
        compiled(X, torch.tensor([9]))
    with pytest.raises(IndexError):
        compiled(X, "no index")
    assert seen == [4, 4, 4]


def test_a_layer_that_the_first_call_makes():
    def function(model, x):
        if not hasattr(model, "layer"):
            model.layer = nn.Linear(4, 2)
        return model.layer(x)

    model, compiled = nn.Module(), whole(function)
    with compiles() as records:
        assert_close([compiled(model, X) for _ in range(2)], [model.layer(X)] * 2)
    assert len(records) == 1


@pytest.mark.parametrize("target", [lambda it: it, None])
def test_a_write_of_the_value_that_is_there_and_then_a_read(target):
    def function(state, x):
        if target is None:
            state.gain = 2
        else:
            target(state).gain = 2
        return x * state.gain

    compiled, state = whole(function), Plain()
    for state.gain in (3, 4, 2, 2, 5, 2, 6):
        assert_close((compiled(state, X), state.gain), (X * 2, 2))
    compiled = whole(function)
    for state.gain in (2, 3, 2, 2, 5):
        assert_close((compiled(state, X), state.gain), (X * 2, 2))

"""The table of hidden effects against real tensors, on every operator that OpInfo reaches, with a
rule or without. An operator may write, draw or check only if its schema, its tags or the table say
so, and the table may list nothing that does not happen."""

import collections
import contextlib
import functools
import random

import pytest
import rule_driver
import torch
from aten_calls import (
    REFUSALS,
    is_marked_written,
    name_of,
    observe,
    operator_named,
    parameters_of,
    tensors_in,
)
from derived_calls import calls_from_kin, stem
from opinfo_calls import is_composite, recorded_calls, related_calls, watching

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE = collections.defaultdict(list)
for listed in rule_driver.ask("--hidden-effects"):
    TABLE[listed["op"]].append(listed)
# What PyTorch's compilers keep although nothing uses a result.
CHECKS = {
    "aten._assert_async",
    "aten._assert_async.msg",
    "aten._assert_scalar",
    "aten._linalg_check_errors",
    "aten._print",
    "aten.sym_constrain_range",
    "aten.sym_constrain_range_for_size",
}
# One refuses dropout, and the other is a stub for other vendors. Their entries only switch their
# tag off.
NEVER_DRAW = {
    "aten._scaled_dot_product_flash_attention_for_cpu",
    "aten._scaled_dot_product_fused_attention_overrideable",
}


def dispatches_a_check(call):
    seen = set()
    with contextlib.suppress(*REFUSALS), watching(lambda op, *_: seen.add(name_of(op))):
        call.copy().run()
    return bool(seen & CHECKS)


def refuses_a_singular_matrix(call):
    """A kernel that checks on request does so out of a mode's sight."""
    singular = call.copy()
    singular.arguments[0].zero_()
    try:
        singular.run()
    except RuntimeError:
        return True
    return False


def real_effects(call, seen):
    """The parameters that were written, and "draws" and "checks"."""
    effects = {"draws"} if seen.draws else set()
    for parameter, value in zip(parameters_of(call.op), seen.request["arguments"], strict=True):
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, dict) and item.get("storage") in seen.changed for item in items):
            effects.add(parameter.name)
    if "check_errors" in call.named():
        checks = refuses_a_singular_matrix(call)
    else:
        checks = name_of(call.op) in CHECKS or (is_composite(call.op) and dispatches_a_check(call))
    return effects | ({"checks"} if checks else set())


def effects_of(entry):
    return {*entry["written"], *(kind for kind in ("draws", "checks") if entry[kind])}


def is_off(call, switch):
    value = call.named()[switch]
    return value is not None and not value


def declared_effects(call):
    entries = TABLE.get(name_of(call.op), [])
    effects = {p.name for p in parameters_of(call.op) if is_marked_written(p)}
    if torch.Tag.nondeterministic_seeded in call.op.tags and not any(e["draws"] for e in entries):
        effects.add("draws")
    for entry in entries:
        if not any(is_off(call, switch) for switch in entry["switches"]):
            effects |= effects_of(entry)
    return effects


def unshared(call):
    """A write shows in every argument that shares the storage."""
    tensors = tensors_in(call.arguments)
    return len({t.untyped_storage()._cdata for t in tensors}) == len(tensors)


def with_switches_flipped(calls):
    for call in calls:
        yield call
        for at, parameter in enumerate(parameters_of(call.op)):
            if parameter.name == "check_errors":
                flipped = call.copy()
                flipped.arguments[at] = not call.arguments[at]
                yield flipped


@functools.cache
def observed_calls():
    """For each operator, its calls with what was seen. Those of `out` overloads, and more for
    the operators of the table, are derived."""
    calls = dict(recorded_calls())
    for name, kin in recorded_calls().items():
        packet = operator_named(name).overloadpacket
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            is_wanted = name_of(op) not in calls and any(p.is_out for p in parameters_of(op))
            if is_wanted and (derived := calls_from_kin(op, kin[:12], 2, random.Random(name))):
                calls[name_of(op)] = derived
    for name in TABLE:
        derived = calls_from_kin(
            operator_named(name), related_calls()[stem(name)], 40, random.Random(name)
        )
        calls[name] = calls.get(name, []) + derived
    torch.manual_seed(0)
    return {
        name: [
            (call, seen)
            for call in with_switches_flipped(filter(unshared, of_operator))
            if (seen := observe(call.copy()))
        ]
        for name, of_operator in calls.items()
    }


def test_nothing_is_done_that_is_not_declared():
    observed = observed_calls()
    assert sum(map(bool, observed.values())) > 1700
    undeclared = {
        (name, effect)
        for name, calls in observed.items()
        for call, seen in calls
        for effect in real_effects(call, seen) - declared_effects(call)
    }
    assert not undeclared, f"hidden_effects.cpp lacks {sorted(undeclared)}"


def runs_on_the_cpu(op):
    keys = ("CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


@pytest.mark.parametrize("name", TABLE)
def test_entry_is_not_stale(name):
    op = operator_named(name)
    assert op is not None, "PyTorch has no such operator"
    parameters = {p.name: p for p in parameters_of(op)}
    for entry in TABLE[name]:
        assert {*entry["written"], *entry["switches"]} <= set(parameters)
        assert not any(is_marked_written(parameters[p]) for p in entry["written"]), (
            "the schema says so"
        )
    calls = observed_calls().get(name)
    if not calls and not runs_on_the_cpu(
        op.overloadpacket.default if name.endswith(".out") else op
    ):
        pytest.skip("a kernel of another device, which no sample reaches")
    if name in NEVER_DRAW:
        assert torch.Tag.nondeterministic_seeded in op.tags
        return
    real = {effect for call, seen in calls or [] for effect in real_effects(call, seen)}
    assert set().union(*map(effects_of, TABLE[name])) <= real


def test_operators_that_conjugate_or_negate_lazily_have_a_rule():
    """A file's record of a result lacks those bits, so it cannot stand in for them."""
    rules = {entry["op"] for entry in rule_driver.ask("--operators")}

    def is_lazy(values):
        return any(
            isinstance(v, dict) and (v.get("conjugate") or v.get("negative")) for v in values
        )

    lazy = {
        name
        for name, calls in observed_calls().items()
        for _, seen in calls
        if is_lazy(seen.results) and not is_lazy(seen.request["arguments"])
    }
    assert "aten.fft_ifft" in lazy
    assert not lazy - rules, f"these need a rule: {sorted(lazy - rules)}"

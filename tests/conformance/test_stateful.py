"""Generated programs with state give eager's results and leave eager's heap."""

import pytest
from stateful_programs import check, source_of

from refold._state import layouts, watch


@pytest.mark.parametrize("seed", range(60))
def test_a_program(seed):
    assert check(seed, inner="aot_eager" if seed % 20 == 0 else "eager") is None


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 2000, 100))
def test_many_programs(first):
    assert list(filter(None, map(check, range(first, first + 100)))) == []


def without_cells(monkeypatch):
    monkeypatch.delitem(watch._READERS, "LOAD_DEREF")


def without_slots(monkeypatch):
    slots_of = layouts.slots_of
    unread = lambda kind: tuple(it._replace(trigger="no name") for it in slots_of(kind))  # noqa: E731
    monkeypatch.setattr(layouts, "slots_of", unread)


@pytest.mark.parametrize(
    ("take_out", "word"), [(without_cells, "get_held"), (without_slots, "slots")]
)
def test_a_kind_of_guard_that_is_taken_out_is_missed(take_out, word, monkeypatch):
    seeds = [seed for seed in range(2000) if any(word in line for line in source_of(seed))]
    take_out(monkeypatch)
    assert any(map(check, seeds))

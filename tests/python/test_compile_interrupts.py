"""Ctrl-C at any moment of a trace leaves the process as it was."""

import itertools
import random
import signal
import sys

import pytest
import torch
from torch import nn

import refold
from refold._state import diversions

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="Dynamo traces")


@pytest.fixture(autouse=True)
def _as_on_a_terminal():
    """A background job ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt(function, is_due):
    """At the first call or return in the trace that is due. Says where the error came out."""
    outcome = []

    def profile(frame, *_event):
        if diversions.is_tracing() and is_due(frame):
            sys.setprofile(None)
            outcome.append("at once")
            # A real signal's handler would be given the frame of this function.
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
            outcome.append("later")

    sys.setprofile(profile)
    with pytest.raises(KeyboardInterrupt):
        function()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return outcome[-1]


def test_it_waits_outside_the_models_code_and_breaks_nothing():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2)
    wanted = model(x)

    def run():
        return refold.compile(model, inner="eager", fullgraph=True)(x)

    run()
    for events in random.Random(0).sample(range(4000), 60):
        count = itertools.count(events, -1)
        assert interrupt(run, lambda _, count=count: next(count) == 0) == "later"
        assert torch.equal(model(x), wanted)
    assert torch.equal(run(), wanted)


def test_it_stops_the_models_own_code_at_once():
    def model(x):
        return x + 1

    compiled = refold.compile(model, inner="eager")
    outcome = interrupt(lambda: compiled(torch.ones(2)), lambda it: it.f_code is model.__code__)
    assert outcome == "at once" and compiled(torch.ones(2)).sum() == 4

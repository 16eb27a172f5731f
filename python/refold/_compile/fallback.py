"""The one policy for a graph that cannot be shared: it is compiled whole, with a reason."""

import contextlib
import gc
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from refold import _core
from refold._compile.advice import advice_for_whole_graph
from refold._fx.symbols import Unsupported
from refold._report import logs, recording
from refold._torch import ambient, private

_Result = TypeVar("_Result")


class Failed(Unsupported):
    """Something raised that was not expected to."""


@contextlib.contextmanager
def unless_it_fails(step: str) -> Iterator[None]:
    """If the fault is the model's, compiling the whole graph then shows it as PyTorch would."""
    # A step that fails may stop inside a scope.
    with ambient.restored(), private.keeping_dispatch_keys():
        try:
            yield
            return
        except (Unsupported, private.RestartAnalysis):
            raise
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            reason = f"{step} failed with {type(error).__name__}: {first_line}"
            traceback.clear_frames(error.__traceback__)
        # An inference mode that was left open ends only when its object is freed.
        gc.collect()
    raise Failed(reason)


def shared_or_whole(share: Callable[[], _Result], whole: Callable[[], _Result]) -> _Result:
    """`share` gives up by raising `Unsupported`."""
    try:
        return share()
    except Unsupported as reason:
        _core.log(f"the graph is left whole: {reason}")
        _core.add_to_metric("left_whole", str(reason))
        explained = f"{str(reason).rstrip('.')}. {advice_for_whole_graph(str(reason))}"
        recording.note_fallback(f"the graph is left whole: {explained}")
        recording.note_plan(None)
        if isinstance(reason, Failed):
            logs.warn(f"refold shares nothing in this graph: {explained}")
    return whole()

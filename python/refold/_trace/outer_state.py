"""State outside a module that its code can change: random generators, globals and closures."""

import random
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch

from refold._trace import stacks
from refold._trace.containers import is_same
from refold._trace.module_state import ModuleState

_MAX_ITEMS = 64


def _is_at_work(thread: threading.Thread) -> bool:
    """For another thread, unless it is a daemon or a pool's worker that waits for a task."""
    frame = sys._current_frames().get(thread.ident or 0)
    is_waiting = frame is None or frame.f_globals.get("__name__") == "concurrent.futures.thread"
    return not (thread.daemon or is_waiting or thread is threading.current_thread())


def is_only_thread() -> bool:
    return not any(map(_is_at_work, threading.enumerate()))


class PythonGenerators:
    """The global generators of `random` and NumPy, as they are now."""

    def __init__(self) -> None:
        self._accessors = [(random.getstate, random.setstate)]
        if numpy_random := sys.modules.get("numpy.random"):
            self._accessors.append((numpy_random.get_state, numpy_random.set_state))
        self._states = [get() for get, _ in self._accessors]

    def have_advanced(self) -> bool:
        now = [get() for get, _ in self._accessors]
        return now[0] != self._states[0] or not is_same(now[1:], self._states[1:])

    def restore(self) -> None:
        # Another thread may be the one that drew, and would get its numbers again.
        if is_only_thread():
            for (_, put), state in zip(self._accessors, self._states, strict=True):
                put(state)


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell.cell_contents
    yield from ((n, function.__globals__[n]) for n in code.co_names if n in function.__globals__)


class OuterVariables:
    """The numbers and tensors in the classes, globals and closures of a module's own functions.

    They are the user's to change, so they are only watched.
    """

    def __init__(self, state: ModuleState) -> None:
        kinds = {type(module) for _, module in state.modules}
        functions = {*state.held.functions, *(getattr(kind, "forward", None) for kind in kinds)}
        self._functions = [
            it
            for it in functions
            if type(it) is types.FunctionType and stacks.is_users(it.__code__)
        ]
        self._kinds = [kind for kind in kinds if not kind.__module__.startswith("torch.")]
        self._before = self._read()

    def _read(self) -> dict[tuple, Any]:
        found: dict[tuple, Any] = {
            (f, name, None): value for f in self._functions for name, value in _variables(f)
        }
        found |= {(k, name, None): value for k in self._kinds for name, value in vars(k).items()}
        for (owner, name, _), value in list(found.items()):
            if type(value) in (list, dict) and len(value) <= _MAX_ITEMS:
                items = list(value.items() if isinstance(value, dict) else enumerate(value))
                found |= {(owner, name, key): item for key, item in items}
        return {k: v for k, v in found.items() if isinstance(v, int | float | torch.Tensor | None)}

    def changed(self) -> list[str]:
        now, before = self._read(), self._before
        return sorted({key[1] for key in now.keys() & before if not is_same(now[key], before[key])})

    def numbers(self) -> dict[tuple, Any]:
        """By a key that begins with the name."""
        return {(k[1], *k): v for k, v in self._read().items() if isinstance(v, int | float)}

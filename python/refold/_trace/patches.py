"""What a trace must intercept outside PyTorch's modes, which are local to a thread.

Each patch acts only in a thread that is tracing, and is gone when the last trace ends.
"""

import builtins
import contextlib
import functools
import math
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from refold._torch import private
from refold._trace import stacks
from refold._trace.tensors import TracedTensor

MISSING: Any = object()
_SIZES = (torch.SymInt, torch.SymFloat)
_TRACED = frozenset((*_SIZES, TracedTensor))


class _Thread(threading.local):
    session: Any = None

    def answer(self, question: str) -> bool:
        """To `is_compiling` or `is_exporting`. PyTorch's own code must act as in an export."""
        if _USUAL_ANSWERS[question]():
            return True
        if self.session is None:
            return False
        is_for_user = stacks.is_users(sys._getframe(2).f_code)
        return question == "is_compiling" or self.session.is_export or not is_for_user


thread = _Thread()
_lock = threading.RLock()
# For each patched attribute: its owner's own value before, and how many traces need the patch.
_installed: dict[tuple[int, str], list[Any]] = {}


@contextlib.contextmanager
def patched(owner: Any, name: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Sets `owner.name` to `replace(old value)`, once however many threads ask."""
    key = id(owner), name
    with _lock:
        if key not in _installed:
            old = getattr(owner, name) if name == "__code__" else vars(owner).get(name, MISSING)
            setattr(owner, name, replace(old))
            _installed[key] = [old, 0]
        _installed[key][1] += 1
    try:
        yield
    finally:
        with _lock:
            _installed[key][1] -= 1
            if _installed[key][1] == 0:
                old = _installed.pop(key)[0]
                delattr(owner, name) if old is MISSING else setattr(owner, name, old)


def _routed(method: str) -> Callable[[Any], Any]:
    """In a tracing thread, calls `session.method(original, ...)` in the original's place."""

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def route(*args: Any, **kwargs: Any) -> Any:
            if (session := thread.session) is None:
                return original(*args, **kwargs)
            return getattr(session, method)(original, *args, **kwargs)

        return route

    return replace


def _call_module(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (session := thread.session) is None:
            return original(module, *args, **kwargs)
        session.enter_module(module)
        try:
            return original(module, *args, **kwargs)
        finally:
            session.modules.leave()

    return call


def _extremum(
    of_tensors: Callable[..., Any], of_sizes: Callable[..., Any], bound: str
) -> Callable[[Any], Any]:
    """`min` or `max` that asks no question of a symbolic size or a tensor, as in `torch.export`."""

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        def of_two(a: Any, b: Any) -> Any:
            if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
                return of_tensors(a, b)
            tensor, other = (a, b) if isinstance(a, torch.Tensor) else (b, a)
            if isinstance(tensor, torch.Tensor):
                is_number = isinstance(other, int | float)
                return torch.clamp(tensor, **{bound: other}) if is_number else original(a, b)
            is_size = isinstance(a, _SIZES) or isinstance(b, _SIZES)
            return of_sizes(a, b) if is_size else original(a, b)

        def extremum(*args: Any, **kwargs: Any) -> Any:
            if thread.session is None or kwargs or not args:
                return original(*args, **kwargs)
            items = args if len(args) > 1 else list(args[0])
            if _TRACED.isdisjoint(map(type, items)):
                return original(items)
            return functools.reduce(of_two, items)

        return extremum

    return replace


def _power(original: Callable[..., Any]) -> Callable[..., Any]:
    """As in `torch.export`. For a compile, the result must be a float, as the original's is."""

    def power(x: Any, y: Any) -> Any:
        is_exported = thread.session is not None and thread.session.is_export
        is_traced = type(x) in _TRACED or type(y) in _TRACED
        return x**y if is_exported and is_traced else original(x, y)

    return power


# These two run with the globals of `torch.compiler`. Its flags may be the whole process's, and
# the functions are imported by name all over, so it is their code that is replaced.
_QUESTIONS = (torch.compiler.is_compiling, torch.compiler.is_exporting)
_USUAL_ANSWERS = {f.__name__: types.FunctionType(f.__code__, f.__globals__) for f in _QUESTIONS}
_ANSWER_CODE = {
    f: eval(compile(f"lambda: _refold_thread.answer({f.__name__!r})", __file__, "eval")).__code__
    for f in _QUESTIONS
}
vars(torch.compiler)["_refold_thread"] = thread

_GLOBAL_STATE = ("manual_seed", "seed", "set_rng_state")
_PATCHES: list[tuple[Any, str, Callable[[Any], Any]]] = [
    (torch.nn.Module, "__call__", _call_module),
    (private.higher_order_utils, "_hop_compile_and_call", _routed("call_control_flow")),
    (builtins, "min", _extremum(torch.minimum, torch.sym_min, "max")),
    (builtins, "max", _extremum(torch.maximum, torch.sym_max, "min")),
    (math, "pow", _power),
    *((o, n, _routed("change_global")) for o in (torch, torch.random) for n in _GLOBAL_STATE),
    (torch, "set_default_dtype", _routed("change_global")),
    *((f, "__code__", functools.partial(lambda new, _: new, c)) for f, c in _ANSWER_CODE.items()),
]


@contextlib.contextmanager
def intercepting(session: Any) -> Iterator[None]:
    """Sends this thread's calls to `session`."""
    outer = thread.session
    with contextlib.ExitStack() as stack:
        for owner, name, replace in _PATCHES:
            stack.enter_context(patched(owner, name, replace))
        thread.session = session
        try:
            yield
        finally:
            thread.session = outer

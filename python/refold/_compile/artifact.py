"""Compiles a captured call into what the compile cache keeps. It refers to no module or weight."""

import contextlib
from collections.abc import Callable
from operator import methodcaller
from typing import Any

from refold import _core
from refold._compile.capture import Call, Captured
from refold._compile.inner import ReportingInner
from refold._compile.lowering import lower
from refold._compile.progress import Progress


def _guard_sizes(request: _core.CompileRequest, call: Call, store: Any, more: list[str]) -> None:
    """Hands the cache each condition on sizes that the trace or the compiler has relied on."""
    hints = {name: hint for name, hint, _ in request.symbols()}
    conditions = [text for text, is_assert, *_ in store.guards() if not is_assert]
    if not call.symbols:
        conditions += [f"{name} == {hint}" for name, hint in hints.items()]
    for condition in conditions + more:
        with contextlib.suppress(_core.Error):
            if request.decide(condition):
                continue
        _core.log(f"the sizes are fixed, for want of the guard {condition}")
        for name, hint in hints.items():
            request.decide(f"{name} == {hint}")
        return


def _symbol_readers(call: Call) -> list[tuple[int, Callable[[Any], int]]]:
    """For each symbol, the position of an argument's value, and how to read the symbol from it."""
    readers: dict[Any, tuple[int, Callable[[Any], int]]] = {}
    for at, sizes in enumerate(call.sizes):
        if type(sizes) is not tuple:
            readers.setdefault(sizes, (at, int))
            continue
        for method, spelled in (("size", sizes[0]), ("stride", sizes[1])):
            for dimension, size in enumerate(spelled):
                readers.setdefault(size, (at, methodcaller(method, dimension)))
        readers.setdefault(sizes[2], (at, methodcaller("storage_offset")))
    return [readers[name] for name, _, _ in call.symbols]


def make_artifact(
    name: str,
    request: _core.CompileRequest,
    call: Call,
    captured: Captured,
    inner: ReportingInner,
    repeats_only: bool,
    progress: Progress,
) -> Callable[[tuple], Any]:
    """It takes `(weights, values of the arguments, modules)`, and returns the call's result."""
    weights = {
        name: call.weights[at].is_leaf
        for name, at in captured.operands.items()
        if at < len(call.weights)
    }
    symbols = [symbol for symbol, _, _ in call.symbols]
    lowered = lower(
        name, captured.program, captured.scopes, weights, symbols, inner, repeats_only, progress
    )
    _guard_sizes(request, call, captured.program.store, lowered.conditions)
    compiled, readers = lowered.run, _symbol_readers(call)
    positions = [captured.operands[it] for it in lowered.inputs]
    constants, result, buffers = captured.constants, captured.result, captured.buffers

    def run(given: tuple) -> Any:
        weights, values, modules = given
        operands = [*weights, *values, *[read(values[at]) for at, read in readers], *constants]
        outputs = compiled(*map(operands.__getitem__, positions))
        for at, attribute, value in buffers:
            setattr(modules[at][1], attribute, value(outputs))
        return result(outputs)

    return run

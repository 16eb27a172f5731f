"""Compiles a captured call into what the compile cache keeps. It refers to no module or weight."""

import contextlib
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any

import sympy
import torch
from torch import fx

from refold import _collector, _core, _private, _recording
from refold._compile import driver
from refold._compile.backend import Failed, unless_it_fails
from refold._compile.capture import Call, Captured
from refold._compile.flat_graph import FlatGraph
from refold._compile.inner import Inner
from refold._compile.progress import Progress
from refold._fx.describe import Description
from refold._fx.symbols import Unsupported
from refold._trace.fakes import Fakes
from refold._trace.session import CannotFollow

_MIN_NODES = 16


class ReportingInner(Inner):
    """`error` is what a compiler of the user's own has raised."""

    def __init__(
        self, name: str | Callable[..., Any], options: dict[str, Any], progress: Progress
    ) -> None:
        super().__init__(name, _private.lookup_backend(name), options)
        self._progress, self._count = progress, 0
        self.error: Exception | None = None

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **patches: Any) -> Any:
        self._count += 1
        self._progress.step = f"compiling part {self._count}"
        if self._inductor is not None:
            lower = _lowering_under(_core.current_compile_id())
            config = self._inductor.config | patches
            return _private.compile_fx(module, inputs, lower, config_patches=config)
        try:
            return super().__call__(module, inputs, **patches)
        except Exception as error:
            self.error = None if isinstance(self._name, str) else error
            raise

    def freezes(self) -> bool:
        return bool(self._setting("freezing")) and not torch.is_grad_enabled()


def _lowering_under(compile_id: str) -> Callable[..., Any]:
    """A backward graph is lowered when it is first run, under the id of its forward's compile."""

    def lower(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("is_backward") or _core.current_compile_id():
            return _private.compile_fx_inner(*args, **kwargs)

        def lower_backward() -> Any:
            _core.log("compiling the backward pass of a function")
            return _private.compile_fx_inner(*args, **kwargs)

        return _core.in_backward_compile(compile_id, lower_backward)

    return lower


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """AOTAutograd needs examples that count their versions."""
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
        yield


def _share(name: str, flat: FlatGraph, inner: ReportingInner, rest: Inner, step: Any) -> Any:
    target = _core.Target.functions(inner.traits(flat.examples, flat.trains))
    if target.obstacle:
        raise Unsupported(target.obstacle)
    with step("plan"), unless_it_fails("planning"), _collector.paused():
        described = Description(flat.module, trains=flat.trains)
        plan, _ = described.plan(name, target, _MIN_NODES, lifts_numbers=True)
    if plan.obstacle:
        raise Unsupported(plan.obstacle)
    with step("compile"), unless_it_fails("compiling a part of it alone"):
        return driver.compile_functions(described, plan, inner, rest)


def _compile_graph(
    name: str, flat: FlatGraph, fakes: Fakes, inner: ReportingInner, repeats_only: bool, step: Any
) -> Callable[..., Any]:
    rest = Inner("eager", _private.lookup_backend("eager"), {}) if repeats_only else inner
    try:
        return _share(name, flat, inner, rest, step)
    except Unsupported as reason:
        if inner.error is not None:
            raise inner.error from None
        _core.log(f"the graph is left whole: {reason}")
        _recording.note_fallback(f"the graph is left whole: {reason}")
        _core.add_to_metric("left_whole", str(reason))
    try:
        with (
            step("compile"),
            unless_it_fails("compiling the graph"),
            _private.own_tracing_context(fakes.mode),
        ):
            return rest.compile_whole(flat.module, flat.examples)
    except Failed as reason:
        raise inner.error or CannotFollow(f"refold cannot use its trace: {reason}") from None


def _guard_sizes(request: _core.CompileRequest, call: Call, store: Any, fakes: Fakes) -> None:
    """Hands the cache each condition on sizes that the trace or the compiler has relied on."""
    hints = {name: hint for name, hint, _ in request.symbols()}
    conditions = [text for text, is_assert, *_ in store.guards() if not is_assert]
    if not call.symbols:
        conditions += [f"{name} == {hint}" for name, hint in hints.items()]
    env = fakes.shape_env
    own = {_private.first_expression(fakes.symbols[n]): n for n in hints if n in fakes.symbols}
    renamed = {symbol: sympy.Symbol(name, integer=True) for symbol, name in own.items()}
    conditions += [sympy.srepr(guard.expr.xreplace(renamed)) for guard in env.guards]
    for symbol, name in own.items():
        known = env.var_to_range[symbol]
        bounds = ((">=", known.lower), ("<=", known.upper))
        conditions += [
            f"{name} {sign} {it}" for sign, it in bounds if it.is_Integer and -(2**62) < it < 2**62
        ]
    for condition in conditions:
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
    if inner.freezes():
        raise CannotFollow("refold cannot follow freezing, which makes constants of the weights")
    store = captured.program.store
    with _outside_inference_mode():
        with progress.phase("graph"), _collector.paused():
            sources = {symbol: _private.LocalSource(symbol) for symbol, _, _ in call.symbols}
            fakes = Fakes(store, sources)
            flat = FlatGraph(captured, fakes, call.weights)
        compiled = _compile_graph(name, flat, fakes, inner, repeats_only, progress.phase)
    _guard_sizes(request, call, store, fakes)
    readers, positions = _symbol_readers(call), flat.positions
    constants, result, buffers = captured.constants, captured.result, captured.buffers

    def run(given: tuple) -> Any:
        weights, values, modules = given
        operands = [*weights, *values, *[read(values[at]) for at, read in readers], *constants]
        outputs = compiled(*map(operands.__getitem__, positions))
        for at, attribute, value in buffers:
            setattr(modules[at][1], attribute, value(outputs))
        return result(outputs)

    return run

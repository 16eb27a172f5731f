"""From a traced program to compiled code. It refers to no module or weight."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from refold import _core
from refold._compile import driver
from refold._compile.backend import Failed, unless_it_fails
from refold._compile.flat_graph import FlatGraph
from refold._compile.inner import Inner, ReportingInner
from refold._compile.progress import Progress
from refold._fx.describe import Description
from refold._fx.symbols import Unsupported
from refold._report import recording
from refold._torch import collector, private
from refold._trace.fakes import Fakes
from refold._trace.scopes import Scope
from refold._trace.session import CannotFollow

_MIN_NODES = 16


@dataclass(frozen=True)
class Lowered:
    """`run` takes the program's inputs that `inputs` names, and returns its outputs."""

    run: Callable[..., Any]
    inputs: list[str]
    # What the compiler has relied on, in terms of the program's symbols.
    conditions: list[str]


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
    with step("plan"), unless_it_fails("planning"), collector.paused():
        described = Description(flat.module, trains=flat.trains)
        plan, _ = described.plan(name, target, _MIN_NODES, lifts_numbers=True)
    if plan.obstacle:
        raise Unsupported(plan.obstacle)
    with step("compile"), unless_it_fails("compiling a part of it alone"):
        return driver.compile_functions(described, plan, inner, rest)


def _compile_graph(
    name: str, flat: FlatGraph, fakes: Fakes, inner: ReportingInner, repeats_only: bool, step: Any
) -> Callable[..., Any]:
    rest = Inner("eager", private.lookup_backend("eager"), {}) if repeats_only else inner
    try:
        return _share(name, flat, inner, rest, step)
    except Unsupported as reason:
        if inner.error is not None:
            raise inner.error from None
        _core.log(f"the graph is left whole: {reason}")
        recording.note_fallback(f"the graph is left whole: {reason}")
        _core.add_to_metric("left_whole", str(reason))
    try:
        with (
            step("compile"),
            unless_it_fails("compiling the graph"),
            private.own_tracing_context(fakes.mode),
        ):
            return rest.compile_whole(flat.module, flat.examples)
    except Failed as reason:
        raise inner.error or CannotFollow(f"refold cannot use its trace: {reason}") from None


def _conditions(fakes: Fakes, symbols: list[str]) -> list[str]:
    env = fakes.shape_env
    own = {private.first_expression(fakes.symbols[n]): n for n in symbols if n in fakes.symbols}
    renamed = {symbol: sympy.Symbol(name, integer=True) for symbol, name in own.items()}
    conditions = [sympy.srepr(guard.expr.xreplace(renamed)) for guard in env.guards]
    for symbol, name in own.items():
        known = env.var_to_range[symbol]
        bounds = ((">=", known.lower), ("<=", known.upper))
        conditions += [
            f"{name} {sign} {it}" for sign, it in bounds if it.is_Integer and -(2**62) < it < 2**62
        ]
    return conditions


def lower(
    name: str,
    program: _core.TracedProgram,
    scopes: list[Scope],
    weights: dict[str, bool],
    symbols: list[str],
    inner: ReportingInner,
    repeats_only: bool,
    progress: Progress,
) -> Lowered:
    """`weights` names the inputs that stay from call to call, and says which are leaves."""
    if inner.freezes():
        raise CannotFollow("refold cannot follow freezing, which makes constants of the weights")
    with _outside_inference_mode():
        with progress.phase("graph"), collector.paused():
            fakes = Fakes(program.store, {it: private.LocalSource(it) for it in symbols})
            flat = FlatGraph(program, scopes, fakes, weights)
        compiled = _compile_graph(name, flat, fakes, inner, repeats_only, progress.phase)
    return Lowered(compiled, flat.inputs, _conditions(fakes, symbols))

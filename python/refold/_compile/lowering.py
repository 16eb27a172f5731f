"""From a traced program to compiled code. It refers to no module or weight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy

from refold import _core
from refold._compile import driver
from refold._compile.backward_boundary import BackwardBoundary
from refold._compile.boundary import keeping_apart, results_to_keep_apart
from refold._compile.fallback import Failed, shared_or_whole, unless_it_fails
from refold._compile.inner import Inner, ReportingInner
from refold._compile.progress import Progress
from refold._emit.traced_functions import TracedSource, input_names, whole_module
from refold._fx.symbols import Unsupported
from refold._report import recording
from refold._torch import ambient, collector, private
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
    rest = Inner("eager", private.lookup_backend("eager"), {}) if repeats_only else inner
    fakes = Fakes(program.store, {it: private.LocalSource(it) for it in symbols})

    def share() -> tuple[Callable[..., Any], list[str]]:
        metas = {value.meta for value in program.graph(program.root)[0] if value.meta >= 0}
        by_device = {fakes.meta(meta).device: meta for meta in metas}
        examples = [fakes.tensor(meta, 0, {}) for meta in by_device.values()]
        target = _core.Target.functions(inner.traits(examples, program.trains()))
        if target.obstacle:
            raise Unsupported(target.obstacle)
        with progress.phase("plan"), unless_it_fails("planning"), collector.paused():
            folded, report = program.fold(name, _MIN_NODES, True, 0.0, target)
            source = TracedSource(folded, scopes, fakes, weights)
        recording.note_plan(report)
        if source.folding.obstacle:
            raise Unsupported(source.folding.obstacle)
        try:
            with progress.phase("compile"), unless_it_fails("compiling a part of it alone"):
                module = driver.compile_functions(source, inner, rest)
        except Failed:
            if inner.error is not None:
                raise inner.error from None
            raise
        return module.forward, input_names(module)

    def whole() -> tuple[Callable[..., Any], list[str]]:
        try:
            with progress.phase("compile"), unless_it_fails("compiling the graph"):
                module = whole_module(program, scopes, fakes, weights)
                names, apart = input_names(module), results_to_keep_apart(module)
                examples = [it.meta["val"] for it in module.graph.find_nodes(op="placeholder")]
                backward = BackwardBoundary(module.graph, {})
                with private.own_tracing_context(fakes.mode):
                    compiled = backward.around(rest.compile_whole(module, examples))
        except Failed as reason:
            raise inner.error or CannotFollow(f"refold cannot use its trace: {reason}") from None
        return keeping_apart(compiled, apart if program.written() else []), names

    # AOTAutograd needs examples that count their versions.
    with ambient.outside_inference_mode():
        run, inputs = shared_or_whole(share, whole)
    return Lowered(run, inputs, _conditions(fakes, symbols))

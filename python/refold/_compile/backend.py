"""The `torch.compile` backend: plans the captured graph, and hands it to another backend."""

import contextlib
import gc
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import fx

from refold import _core
from refold._compile import driver, one_graph
from refold._compile.floats import without_symbolic_floats
from refold._compile.inner import Inner
from refold._fx.describe import Description
from refold._fx.examples import example
from refold._fx.symbols import Unsupported
from refold._report import logs, recording
from refold._torch import ambient, collector, moved, private
from refold._torch.versions import warn_if_untested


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


def _trains(module: fx.GraphModule) -> bool:
    values = (example(node) for node in module.graph.nodes if node.op.startswith("call_"))
    return any(
        isinstance(item, torch.Tensor) and item.requires_grad and not item.is_leaf
        for value in values
        for item in (value if isinstance(value, tuple | list) else [value])
    )


class Backend:
    def __init__(
        self, inner: str | Callable[..., Any], min_nodes: int, pure: Collection[str], split: bool
    ) -> None:
        if min_nodes < 1:
            raise _core.UsageError(f"min_nodes must be at least 1, but is {min_nodes}")
        self.__name__ = "refold"
        self._inner, self._min_nodes, self._pure, self._split = inner, min_nodes, pure, split
        self._compile = private.lookup_backend(inner)

    def _settings(self) -> tuple[Any, ...]:
        return (self._inner, self._min_nodes, frozenset(self._pure), self._split)

    # Dynamo compiles a function again for a backend that is not equal to the last.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and self._settings() == other._settings()

    def __hash__(self) -> int:
        return hash(self._settings()[1:])

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        warn_if_untested()
        logs.connect()
        name, recompile = private.frame_in_compile()
        with recording.graph(name):
            recording.note_module(module)
            if recompile:
                # A whole stack may follow the guard that failed.
                recording.note_recompile(" ".join(recompile.splitlines()[0].split()))
            return self._handle(module, inputs, Inner(self._inner, self._compile, options))

    def _handle(self, module: fx.GraphModule, inputs: list[Any], inner: Inner) -> Any:
        if self._split or len(module.graph.nodes) >= 2 * self._min_nodes:
            try:
                return moved.or_else(
                    lambda: self._share(module, inputs, inner),
                    lambda: inner.compile_whole(module, inputs),
                    "refold's backend compiles each graph whole",
                    *moved.uses_of_compile(self._inner),
                )
            except Unsupported as reason:
                _core.log(f"the graph is left whole: {reason}")
                recording.note_plan(None)
                recording.note_fallback(f"the graph is left whole: {reason}")
                if isinstance(reason, Failed):
                    logs.warn(f"refold shares nothing in this graph: {reason}")
        return inner.compile_whole(module, inputs)

    def _share(self, module: fx.GraphModule, inputs: list[Any], inner: Inner) -> Any:
        trains = _trains(module)
        compiler = inner.traits(inputs, trains)
        target = (_core.Target.functions if self._split else _core.Target.one_graph)(compiler)
        if target.obstacle:
            raise Unsupported(target.obstacle)
        if self._split:
            driver.require_plain_inputs(module, inputs)
        with recording.phase("planning"), unless_it_fails("planning"), collector.paused():
            described = Description(without_symbolic_floats(module), self._pure, trains=trains)
            plan, _ = described.plan("torch.compile", target, self._min_nodes, lifts_numbers=True)
        if plan.obstacle:
            recording.note_fallback(f"the graph is left whole: {plan.obstacle}")
        if self._split and not plan.obstacle:
            with unless_it_fails("compiling a part of it alone"):
                return driver.compile_functions(described, plan, inner)
        if plan.graphs[-1].calls:
            return one_graph.compile_one_graph(described, plan, inputs, inner, trains)
        return inner.compile_whole(module, inputs)


def default_backend(module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
    """What `torch.compile(backend="refold")` calls."""
    from refold import backend

    return backend()(module, inputs, **options)

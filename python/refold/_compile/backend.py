"""The `torch.compile` backend: plans the captured graph, and hands it to another backend."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from refold import _core
from refold._compile import driver, one_graph
from refold._compile.boundary import keeping_apart, results_to_keep_apart
from refold._compile.fallback import shared_or_whole, unless_it_fails
from refold._compile.floats import without_symbolic_floats
from refold._compile.inner import Inner
from refold._emit.copier import FxSource
from refold._fx.describe import DescribedProgram
from refold._fx.examples import example, is_plain_tensor
from refold._fx.symbols import Unsupported
from refold._report import logs, recording
from refold._report.naming import function_name
from refold._torch import collector, moved, private
from refold._torch.versions import warn_if_untested


def _require_plain(node: fx.Node, value: Any) -> None:
    """A function can only be given new examples of tensors and integers."""
    is_plain = is_plain_tensor(value) or isinstance(value, torch.SymInt | int)
    if not (is_plain or (private.is_wrapper_subclass(value) and not value.is_nested)):
        raise Unsupported(f"its input {node.name} is a {type(value).__name__}")


def _require_functions(described: DescribedProgram) -> None:
    root = described.root
    if any(call.node.op == "call_module" for call in root.calls):
        raise Unsupported("it calls a module that Dynamo has not traced")
    for number in root.inputs:
        _require_plain(root.values[number].node, root.values[number].example)


def _writes_input(module: fx.GraphModule) -> bool:
    examples = map(example, module.graph.find_nodes(op="placeholder"))
    return any(
        is_plain_tensor(it) and not it.is_inference() and private.version(it) for it in examples
    )


def _as_one_graph(module: fx.GraphModule, compile: Callable[[], Any]) -> Any:
    apart = results_to_keep_apart(module) if _writes_input(module) else []
    return keeping_apart(compile(), apart)


def _trains(module: fx.GraphModule) -> bool:
    values = (example(node) for node in module.graph.nodes if node.op.startswith("call_"))
    return any(
        isinstance(item, torch.Tensor) and item.requires_grad and not item.is_leaf
        for value in values
        for item in (value if isinstance(value, tuple | list) else [value])
    )


def _recompile_note(reason: str, count: int) -> str:
    """Dynamo does not call a backend at its limit, so the compile before has to mention it."""
    # A whole stack may follow the guard that failed.
    note, limit = " ".join(reason.splitlines()[0].split()), private.dynamo_config.recompile_limit
    if count < limit:
        return note
    return (
        f"{note}. Dynamo's recompile limit is {limit}, and past it new kinds of call run "
        "uncompiled. Keep that from changing, or raise recompile_limit in Dynamo's config"
    )


def _name_and_recompile() -> tuple[str, str | None]:
    if (frame := private.frame_in_compile()) is None:
        return "torch.compile", None
    code, variables, number, reason = frame
    name = f"{function_name(code, variables)} [{number}]"
    return name, reason and _recompile_note(reason, (number.frame_compile_id or 0) + 1)


MIN_NODES = 16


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
        name, recompile = _name_and_recompile()
        with recording.graph(name):
            recording.note_module(module)
            if recompile:
                recording.note_recompile(recompile)
            return self._handle(module, inputs, Inner(self._inner, self._compile, options))

    def _handle(self, module: fx.GraphModule, inputs: list[Any], inner: Inner) -> Any:
        def whole() -> Any:
            return _as_one_graph(module, lambda: inner.compile_whole(module, inputs))

        if not self._split and len(module.graph.nodes) < 2 * self._min_nodes:
            return whole()
        return shared_or_whole(
            lambda: moved.or_else(
                lambda: self._share(module, inputs, inner) or whole(),
                whole,
                "refold's backend compiles each graph whole",
                *moved.uses_of_compile(self._inner),
            ),
            whole,
        )

    def _share(self, module: fx.GraphModule, inputs: list[Any], inner: Inner) -> Any:
        """None if the one graph would have no calls."""
        trains = _trains(module)
        compiler = inner.traits(inputs, trains)
        target = (_core.Target.functions if self._split else _core.Target.one_graph)(compiler)
        if target.obstacle:
            raise Unsupported(target.obstacle)
        if self._split:
            # Dynamo's example is a plain tensor for a subclass that only has `__torch_function__`.
            for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
                _require_plain(node, given)
        with recording.phase("planning"), unless_it_fails("planning"), collector.paused():
            described = DescribedProgram(without_symbolic_floats(module), self._pure, trains=trains)
            described.fold("torch.compile", target, self._min_nodes, lifts_numbers=True)
        if described.folding.obstacle:
            raise Unsupported(described.folding.obstacle)
        if self._split:
            _require_functions(described)
            with unless_it_fails("compiling a part of it alone"):
                return driver.compile_functions(FxSource(described), inner).forward
        _, nodes, _ = described.program.graph(described.folding.root)
        if _core.BodyCall not in map(type, nodes):
            return None
        return _as_one_graph(
            module, lambda: one_graph.compile_one_graph(described, inputs, inner, trains)
        )


def default_backend(module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
    """What `torch.compile(backend="refold")` calls."""
    return Backend("inductor", MIN_NODES, (), split=True)(module, inputs, **options)

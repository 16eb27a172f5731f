"""Learns what a node writes, aliases and draws, by running its target on stand-ins.

Operands are named by their position in `node.all_input_nodes`, so that one run serves every node
with the same signature.
"""

import contextlib
import inspect
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from refold._core import Effects
from refold._fx.arguments import is_enum
from refold._fx.examples import NO_EXAMPLE, SYMBOLIC, example, extents, hint, is_plain_tensor
from refold._fx.stand_ins import StandIns
from refold._fx.watcher import AutogradWatcher, OperatorWatcher, leaves_reached, storages_within
from refold._torch import ambient, private


@dataclass
class Behaviour:
    effects: Effects = Effects.none
    # Why the effects are unknown, to follow the operator's name.
    doubt: str = ""
    written: list[int] = field(default_factory=list)
    # The operands through which no gradient flows.
    constant: list[int] = field(default_factory=list)
    # For each tensor among the results, by its position, the operand whose memory it shares.
    aliases: dict[int, int] = field(default_factory=dict)
    changes_metadata: bool = False
    has_sparse_gradient: bool = False
    # The one operator that it dispatched, if that took a tensor operand and then these numbers.
    with_number: tuple[Any, tuple[int | float, ...]] | None = None
    # The operators that it dispatched, with their arguments.
    trace: str = ""
    result: Any = None
    # It took and gave no tensor, so what it does may depend on more than its signature.
    is_stateful: bool = False
    # It runs a custom operator, which may be defined anew before another graph is compiled.
    is_local: bool = False


def unknown(doubt: str) -> Behaviour:
    return Behaviour(Effects.unknown, doubt, is_local=True)


def is_foreign(target: Any) -> bool:
    """Whether it is code of the user's, which may read state that no signature shows."""
    if isinstance(target, str | private.OpOverload | private.OpOverloadPacket):
        return False
    package = (getattr(target, "__module__", None) or "torch").partition(".")[0]
    return package not in ("torch", "_operator", "math", "builtins")


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in private.tree_leaves(value))


def _metadata(value: Any) -> Any:
    return (*extents(value), private.storage_key(value)) if is_plain_tensor(value) else None


def _would_show_gradient(value: Any) -> bool:
    """Of any other operand, a graph that does not lead to it proves nothing."""
    return is_plain_tensor(value) and value.requires_grad and value.is_leaf


def _dtype_and_rank(value: Any) -> Any:
    return (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else value


class Observer:
    def __init__(self) -> None:
        self._stand_ins = StandIns(hint)
        # What nodes gave that no stand-in can replace: a scope's token, or a tensor under vmap.
        self.live: dict[fx.Node, Any] = {}
        # The stand-ins for what transforms have taken from outside.
        self._entered: list[Any] = []

    def observe(self, node: fx.Node) -> Behaviour:
        nodes = node.all_input_nodes
        if any(used not in self.live and example(used) is NO_EXAMPLE for used in nodes):
            return unknown("has no example of its values; export or compile the module first")
        # A checkpoint around the call must not see what the stand-ins save.
        with warnings.catch_warnings(), private.without_hooks():
            warnings.simplefilter("ignore")
            # The target may raise anything. At first it may only be that it writes to a leaf.
            with contextlib.suppress(Exception):
                return self._run(node, are_leaves=True)
            try:
                return self._run(node, are_leaves=False)
            except Exception as error:
                if any(isinstance(example(used), SYMBOLIC) for used in nodes) and not _has_tensor(
                    [example(it) for it in (node, *nodes)]
                ):
                    # A check or a formula that the stand-in for a size does not satisfy.
                    return Behaviour(Effects.ordered)
                return unknown(f"could not be watched: it raised {type(error).__name__}")

    def _needs_live_value(self, node: fx.Node) -> bool:
        """A plain tensor that has left its transform is like any other."""
        return node in self.live and (
            private.transform_depth() > 0 or not is_plain_tensor(example(node))
        )

    def _run(self, node: fx.Node, are_leaves: bool) -> Behaviour:
        operands = {
            used: self.live[used]
            if self._needs_live_value(used)
            else self._stand_ins.of(example(used), are_leaves)
            for used in node.all_input_nodes
        }
        values = list(operands.values())
        before = [_metadata(value) for value in values]
        storages = [set(storages_within(value)) for value in values]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operands.__getitem__)
        takes_tensor = _has_tensor(values)
        operators, autograd = OperatorWatcher(), AutogradWatcher()
        with (
            self._stand_ins.mode,
            operators,
            autograd if takes_tensor else contextlib.nullcontext(),
        ):
            if isinstance(node.target, str):
                result = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                result = node.target(*args, **kwargs)

        # Inside a transform, the scope's own autograd graph is the one that is acted on.
        if autograd.has_acted and not private.transform_depth():
            return unknown("acts on autograd's graph")
        if not takes_tensor and not _has_tensor(result):
            return self._without_tensors(node, result, operators)
        if not private.transform_depth() and _has_tensor(result) != _has_tensor(example(node)):
            return unknown("gives another kind of result than its example")
        if result is None and not operators.calls and not private.transform_depth():
            return unknown("gives nothing and runs no operator, so it may do anything")

        seen = Behaviour(operators.effects, result=result)
        seen.has_sparse_gradient = operators.has_sparse_gradient
        seen.written = [at for at, own in enumerate(storages) if own & operators.written]
        seen.changes_metadata = before != [_metadata(value) for value in values]
        if self._writes_only_inside_transform(operands, operators):
            seen.written = [at for at in seen.written if is_plain_tensor(values[at])]
        if not all(is_plain_tensor(values[at]) for at in seen.written):
            return unknown("writes to something that is not a plain tensor")
        for position, item in enumerate(result if isinstance(result, tuple | list) else [result]):
            key = private.storage_key(item) if is_plain_tensor(item) else 0
            for at, own in enumerate(storages):
                if operators.aliases.get(key, key) not in own:
                    continue
                if private.is_wrapper_subclass(values[at]):
                    return unknown("gives a view of what a tensor subclass holds")
                seen.aliases[position] = at
        self._note_calls(node, values, operators, seen)
        # A transform or a tangent carries gradients in ways that autograd's graph does not show.
        if not (seen.written or private.transform_depth() or private.dual_level() >= 0):
            reached = leaves_reached(
                [it for it in private.tree_leaves(result) if torch.is_tensor(it)]
            )
            seen.constant = [
                at
                for at, value in enumerate(values)
                if _would_show_gradient(value) and id(value) not in reached
            ]
        return seen

    def _writes_only_inside_transform(
        self, operands: dict[fx.Node, Any], operators: OperatorWatcher
    ) -> bool:
        """Nothing outside can see a write to memory that was made in there, without a gradient."""
        if not private.transform_depth():
            return False
        self._entered += [value for used, value in operands.items() if used not in self.live]
        taken = private.tree_leaves([call[1:] for call in operators.calls])
        return operators.written.isdisjoint(storages_within(self._entered)) and not any(
            torch.is_tensor(value) and value.requires_grad for value in taken
        )

    @staticmethod
    def _note_calls(
        node: fx.Node, values: list[Any], operators: OperatorWatcher, seen: Behaviour
    ) -> None:
        seen.is_local = any(it.namespace not in ("aten", "prims") for it, _, _ in operators.calls)
        if is_foreign(node.target):
            seen.trace = repr(private.tree_map(_dtype_and_rank, operators.calls))
        # It may read the rest of the storage behind a view, which a boundary would not pass on.
        seen.changes_metadata |= any(
            operator.overloadpacket is torch.ops.aten.as_strided
            for operator, _, _ in operators.calls
        ) and any(
            is_plain_tensor(it) and private.is_view(it) for it in map(example, node.all_input_nodes)
        )
        if len(operators.calls) != 1 or inspect.isfunction(node.target) or is_foreign(node.target):
            return
        operator, args, kwargs = operators.calls[0]
        # The dispatcher leaves out an argument that equals its default.
        rest = private.schema(operator).arguments[len(args) :]
        numbers = (*args[1:], *(it.default_value for it in rest if not it.kwarg_only))
        is_on_operand = bool(args) and any(value is args[0] for value in values)
        if is_on_operand and numbers and not kwargs and {*map(type, numbers)} <= {int, float}:
            seen.with_number = (operator, numbers)

    @staticmethod
    def _without_tensors(node: fx.Node, result: Any, operators: OperatorWatcher) -> Behaviour:
        """Whether it changed the ambient state is for the caller to see."""
        seen = Behaviour(operators.effects, result=result, is_local=bool(operators.calls))
        takes_size = any(isinstance(example(used), SYMBOLIC) for used in node.all_input_nodes)
        # One that takes and gives nothing, such as a switch of streams, acts on the thread.
        is_by_schema = operators.calls and (
            node.all_input_nodes
            or result is not None
            or all(it.namespace == "aten" for it, _, _ in operators.calls)
        )
        if is_by_schema or (result is None and takes_size):
            seen.effects |= Effects.ordered
        seen.is_stateful = True
        gives_constant = is_enum(result) and not is_foreign(node.target)
        if not (
            takes_size or is_by_schema or gives_constant or node.target in ambient.fully_seen()
        ):
            seen.effects, seen.doubt = Effects.unknown, "may change state that refold cannot see"
        return seen

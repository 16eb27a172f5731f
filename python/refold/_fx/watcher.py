"""Watches what a callable does while it runs on fake tensors.

An operator's effects come from its schema and tags, as for PyTorch's own compilers, and from the
engine's table of those whose schemas are incomplete.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from refold import _core
from refold._core import Effects
from refold._fx.examples import inner_tensors, is_plain_tensor
from refold._torch import private


def storages_within(value: Any) -> Iterator[int]:
    """The keys of the memory behind a value, through containers, transforms and subclasses."""
    for leaf in private.tree_leaves(value):
        if is_plain_tensor(leaf):
            yield private.storage_key(leaf)
        elif private.is_wrapper_subclass(leaf):
            yield id(leaf)
            yield from storages_within(inner_tensors(leaf)[0])
        elif isinstance(leaf, torch.Tensor):
            is_wrapped = private.is_transformed(leaf)
            yield from storages_within(private.untransformed(leaf)) if is_wrapped else [id(leaf)]


@functools.cache
def operator_name(operator: Any) -> str:
    """As the engine names it."""
    return str(operator).removesuffix(".default")


def _is_off(switch: Any) -> bool:
    return isinstance(switch, int | float) and switch == 0


class OperatorWatcher(private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        self.effects = Effects.none
        self.written: set[int] = set()
        self.has_sparse_gradient = False
        # From a result's storage to the one that a schema says it may share.
        self.aliases: dict[int, int] = {}
        self._results: list[Any] = []

    def __torch_dispatch__(
        self, operator: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if operator.namespace != "prim":
            self.calls.append((operator, args, kwargs))
            # A key is only good while its storage lives.
            self._results.append(result)
            self._note(operator, args, kwargs, result)
        return result

    def _note(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        schema = private.schema(operator)
        given = {parameter.name: parameter.default_value for parameter in schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        self.has_sparse_gradient |= any(given.get(it) is True for it in ("sparse", "sparse_grad"))
        marks = {p.name: p.alias_info for p in schema.arguments if p.alias_info is not None}
        written = [name for name, mark in marks.items() if mark.is_write]
        draws = torch.Tag.nondeterministic_seeded in operator.tags
        for names, effects, switches in _core.hidden_effects(operator_name(operator)):
            draws = draws and Effects.random not in effects
            if not any(_is_off(given.get(switch)) for switch in switches):
                written += names
                self.effects |= effects
        if draws:
            self.effects |= Effects.random
        # An operator that gives and writes nothing is there for something else that it does.
        is_for_effect = operator.namespace != "aten" and not (schema.returns or written)
        if is_for_effect or private.effect_of(operator) is not None:
            self.effects |= Effects.ordered
        for storage in storages_within([given.get(name) for name in written]):
            self.written.add(self.aliases.get(storage, storage))

        results = [result] if len(schema.returns) == 1 else result or ()
        for returned, value in zip(schema.returns, results, strict=True):
            shared = returned.alias_info.before_set if returned.alias_info is not None else set()
            bases = [given[name] for name, mark in marks.items() if mark.before_set & shared]
            for base in storages_within(bases):
                self.aliases |= dict.fromkeys(storages_within(value), self.aliases.get(base, base))


class AutogradWatcher(TorchFunctionMode):
    """Sees the calls that act on autograd's graph, which dispatch nothing of their own."""

    def __init__(self) -> None:
        super().__init__()
        self.has_acted = False

    def __torch_function__(
        self, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.has_acted |= function in (
            torch.autograd.grad,
            torch.autograd.backward,
            torch.Tensor.backward,
            torch.Tensor.register_hook,
            torch.Tensor.register_post_accumulate_grad_hook,
            torch.Tensor.retain_grad,
            torch.Tensor.requires_grad_,
            torch.Tensor.detach_,
        )
        return function(*args, **(kwargs or {}))


def leaves_reached(tensors: list[torch.Tensor]) -> set[int]:
    """The ids of the leaves that these tensors send a gradient to."""
    reached = {id(tensor) for tensor in tensors if tensor.requires_grad}
    waiting, seen = [tensor.grad_fn for tensor in tensors], set()
    while waiting:
        step = waiting.pop()
        if step is not None and step not in seen:
            seen.add(step)
            reached.add(id(getattr(step, "variable", None)))
            waiting += [following for following, _ in step.next_functions]
    return reached

"""One call's arguments and settings, as the compile cache takes them."""

import enum
from typing import Any

import torch

from refold._compile.facts import PLAIN, Fact, Same
from refold._torch import ambient, private
from refold._trace import scopes, tensors

_INTEGERS = range(-(2**62), 2**63)
_EVERY_SIZE = 2**64 - 1
_LEAVES = PLAIN | {torch.Tensor}
_CPU = torch.device("cpu")


def why_not_plain(tensor: torch.Tensor) -> str:
    """Even a subclass that overrides nothing gives results of its own class."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind.__torch_function__ is not private.no_torch_function:
        return f"a tensor of the subclass {kind.__name__}"
    return tensors.why_not_plain(tensor)


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Without the marks that PyTorch's compiler leaves."""
    return {k: v for k, v in vars(tensor).items() if "dynamo" not in k and k != "_specialize_on"}


def tensor_row(name: str, tensor: torch.Tensor, dynamic: int | None) -> tuple:
    meta = tensors.meta_of(tensor)
    return name, meta, private.storage_id(tensor), tensor.is_inference(), dynamic


def why_intercepted() -> str:
    """What wants to see each operator of this thread, and would miss those of compiled code."""
    if private.transform_depth() or private.dual_level() >= 0:
        return "a call under a function transform"
    if private.is_jit_tracing():
        return "a call under torch.jit.trace"
    modes = private.function_modes() if private.is_function_mode_on() else ()
    if private.dispatch_mode_count() or any(type(m) is not private.DeviceContext for m in modes):
        return "a call under a mode that watches operators"
    return ""


def settings() -> tuple:
    device = torch.get_default_device() if private.is_function_mode_on() else _CPU
    told = scopes.current_settings(torch.is_grad_enabled())
    return *told, torch.is_inference_mode_enabled(), device


def setting_facts() -> tuple[Fact, ...]:
    """Those that the cache has no field for."""
    flags = ambient.kernel_flags() | ambient.thread_flags()
    return tuple([("settings", name, value) for name, value in flags.items()])


class Arguments:
    """`values` are the tensors and integers among the leaves, and each has one of `rows`."""

    def __init__(
        self, names: list[str], args: tuple, kwargs: dict[str, Any], is_dynamic: bool
    ) -> None:
        self.obstacle = ""
        self.values: list[Any] = []
        self.rows: list[tuple] = []
        self._count, self._keywords, self._is_dynamic = len(args), tuple(kwargs), is_dynamic
        self._facts: list[Fact] = [("arguments", "count and names", (len(args), *kwargs))]
        # For each argument, its structure or None, and its leaves.
        self._parts: list[tuple[Any, list[Any]]] = []
        for at, value in enumerate(args):
            self._add(names[at] if at < len(names) else f"args[{at}]", value)
        for name, value in kwargs.items():
            self._add(name, value)

    def _add(self, name: str, value: Any) -> None:
        if type(value) in _LEAVES:
            self._parts.append((None, [value]))
            self._add_leaf(name, value)
            return
        leaves, structure = private.pytree.tree_flatten(value)
        self._parts.append((structure, leaves))
        self._facts.append((name, "structure", structure))
        for at, leaf in enumerate(leaves):
            self._add_leaf(name if leaf is value else f"{name}[{at}]", leaf)

    @staticmethod
    def _has_row(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) or (type(leaf) is int and leaf in _INTEGERS)

    def _add_leaf(self, name: str, leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            self._add_tensor(name, leaf)
        elif self._has_row(leaf):
            self.values.append(leaf)
            self.rows.append((name, leaf, int(self._is_dynamic)))
        elif type(leaf) in PLAIN:
            self._facts.append((name, "value", repr(leaf)))
        elif isinstance(leaf, enum.Enum):
            self._facts.append((name, "value", (leaf.name, Same(leaf))))
        else:
            self.obstacle = f"the argument {name}, of type {type(leaf).__name__}"

    def _add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if reason := why_not_plain(tensor):
            self.obstacle = f"the argument {name}, which is {reason}"
            return
        dynamic = _EVERY_SIZE if self._is_dynamic else 0
        if vars(tensor):
            for marked in private.marked_dynamic(tensor):
                dynamic |= sum(1 << dimension for dimension in marked)
            for key, value in own_attributes(tensor).items():
                if type(value) in PLAIN and key.startswith("_"):
                    self._facts.append((name, key, repr(value)))
                else:
                    self.obstacle = f"the argument {name}, a tensor with the attribute {key}"
        self.values.append(tensor)
        self.rows.append(tensor_row(name, tensor, dynamic))

    def facts(self, weight_names: dict[int, str]) -> tuple[Fact, ...]:
        """With the tensors that are one object, which Python can tell."""
        names: dict[int, str] = {}
        twins = []
        for value, row in zip(self.values, self.rows, strict=True):
            if type(value) is not int:
                first = weight_names.get(id(value)) or names.setdefault(id(value), row[0])
                if first is not row[0]:
                    twins.append((row[0], "the same tensor as", first))
        return *self._facts, *twins

    def holding(self, values: list[Any]) -> tuple[tuple, dict[str, Any]]:
        """`(args, kwargs)` in new containers, with these in the place of `self.values`."""
        others, made = iter(values), []
        for structure, leaves in self._parts:
            own = [next(others) if self._has_row(leaf) else leaf for leaf in leaves]
            made.append(own[0] if structure is None else structure.unflatten(own))
        return tuple(made[: self._count]), dict(
            zip(self._keywords, made[self._count :], strict=True)
        )

"""The inputs of the program: weights, buffers, constants and the leaves of the arguments."""

import functools
import inspect
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.export.graph_signature import InputKind

from refold import _core
from refold._torch import private
from refold._trace import declarations, tensors

if TYPE_CHECKING:
    from refold._trace.session import Session

pytree = private.pytree

CONSTANT_TYPES = (type(None), bool, int, float, str)
_PREFIXES = {InputKind.PARAMETER: "p_", InputKind.BUFFER: "b_", InputKind.CONSTANT_TENSOR: "c_"}
_NOT_IN_NAMES = re.compile("[^a-zA-Z0-9]")


@dataclass(slots=True)
class Input:
    kind: InputKind
    # The placeholder's name, which is also that of the program's input if it has one.
    name: str
    # The user's tensor, or a leaf of the arguments.
    example: Any
    target: str | None = None
    is_persistent: bool | None = None
    is_literal: bool = False


def _key_of(entry: Any) -> Any:
    if isinstance(entry, pytree.SequenceKey):
        return entry.idx
    return entry.key if isinstance(entry, pytree.MappingKey) else entry.name


def _paths(module: torch.nn.Module, args: tuple, kwargs: dict) -> list[tuple]:
    """For each leaf, in the order of `(args, kwargs)`, the way to it from a parameter's name."""
    named = inspect.signature(module.forward).bind_partial(*args).arguments
    return [
        path for part in (named, kwargs) for path, _ in pytree.tree_leaves_with_path(dict(part))
    ]


def source_of(path: tuple) -> Any:
    source = private.LocalSource(path[0].key)
    for entry in path[1:]:
        kind = private.AttrSource if isinstance(entry, pytree.GetAttrKey) else private.GetItemSource
        source = kind(source, _key_of(entry))
    return source


class Inputs:
    def __init__(self, session: "Session") -> None:
        self._session, self._recorder = session, session.recorder
        self.all: list[Input] = []
        self.declarations = declarations.Declarations(self._recorder)
        self._names: set[str] = set()
        self._targets: dict[int, str] = {}
        self._literal_count = 0

    def name_of(self, tensor: torch.Tensor) -> str:
        return self._targets.get(id(tensor), "a tensor")

    def _unique(self, stem: str) -> str:
        name, number = stem, 0
        while name in self._names:
            number += 1
            name = f"{stem}_{number}"
        self._names.add(name)
        return name

    def add_tensor(
        self, name: str, tensor: torch.Tensor | None, meta: tuple, storage: int
    ) -> torch.Tensor:
        try:
            return self._recorder.add_tensor_input(name, tensor, meta, storage)
        except _core.FormatError as error:
            self._session.cannot_follow(f"{name}: {error}")

    def add_real(self, kind: InputKind, target: str, tensor: torch.Tensor) -> Input:
        if reason := tensors.why_not_plain(tensor):
            self._session.cannot_follow(f"{target}, which is {reason}")
        stem = _NOT_IN_NAMES.sub("_", target.removeprefix("self_")).lower()
        name = self._unique(_PREFIXES[kind] + stem)
        self.add_tensor(name, tensor, tensors.meta_of(tensor), private.storage_id(tensor))
        self._targets[id(tensor)] = target
        self.all.append(Input(kind, name, tensor, target))
        return self.all[-1]

    def add_weights(self, modules: list[tuple[str, torch.nn.Module]]) -> None:
        """A tied weight is an input under each of its names, and the last is the one in use."""
        for kind, table in (
            (InputKind.PARAMETER, private.parameters),
            (InputKind.BUFFER, private.buffers),
        ):
            for path, module in modules:
                for name, tensor in table(module).items():
                    if tensor is None:
                        continue
                    added = self.add_real(kind, f"{path}.{name}" if path else name, tensor)
                    if kind is InputKind.BUFFER:
                        added.is_persistent = name not in private.unsaved_buffers(module)

    @functools.cached_property
    def _attribute_names(self) -> dict[int, str]:
        return {
            id(value): f"{path}.{name}" if path else name
            for path, module in reversed(self._session.named_modules)
            for name, value in vars(module).items()
            if isinstance(value, torch.Tensor)
        }

    def add_constant(self, tensor: torch.Tensor, is_literal: bool) -> str:
        target = "" if is_literal else self._attribute_names.get(id(tensor), "")
        if not target:
            stem = f"lifted_tensor_{self._literal_count}"
            self._literal_count += 1
            # It belongs to the module that uses it, so that `unflatten` can put it there.
            target = ".".join(filter(None, (self._session.modules.path, stem)))
        self.add_real(InputKind.CONSTANT_TENSOR, target, tensor).is_literal = is_literal
        return target

    def add_arguments(
        self, module: torch.nn.Module, args: tuple, kwargs: dict, dynamic_shapes: Any
    ) -> tuple[tuple, dict]:
        """Returns the arguments to run the module on. Each leaf is an input of its own."""
        leaves, structure = pytree.tree_flatten((args, kwargs))
        declared = declarations.for_each_leaf(module, args, kwargs, dynamic_shapes)
        paths = _paths(module, args, kwargs)
        traced = []
        for leaf, spec, path in zip(leaves, declared, paths, strict=True):
            stem = "_".join(re.sub(r"\W", "_", str(_key_of(entry))) for entry in path).lower()
            added = Input(InputKind.USER_INPUT, self._unique(stem), leaf)
            self.all.append(added)
            traced.append(self._trace_leaf(added, spec, path))
        return pytree.tree_unflatten(traced, structure)

    def _trace_leaf(self, added: Input, spec: Any, path: tuple) -> Any:
        leaf, place = added.example, f"{path[0].key}{pytree.keystr(path[1:])}"
        if isinstance(leaf, torch.Tensor):
            if reason := tensors.why_not_plain(leaf):
                self._session.cannot_follow(f"the argument {place}, which is {reason}")
            meta = self._declare(tensors.meta_of(leaf), spec, place, source_of(path))
            return self.add_tensor(added.name, None, meta, -len(self.all))
        if type(leaf) not in CONSTANT_TYPES:
            self._session.cannot_follow(f"the argument {place}, of type {type(leaf).__name__}")
        if type(leaf) is int and spec is not None:
            value = self.declarations.size(leaf, spec, place, source_of(path), least=min(leaf, 0))
            if isinstance(value, str):
                return self._recorder.add_scalar_input(added.name, value)
        return leaf

    def again(self, args: tuple, kwargs: dict) -> tuple[tuple[tuple, dict], dict[str, str]]:
        """New inputs like the traced arguments, and for each one's name that of its original."""
        leaves, structure = pytree.tree_flatten((args, kwargs))
        twins = {}
        for at, original in enumerate(self.all[len(self.all) - len(leaves) :]):
            if isinstance(leaves[at], torch.Tensor):
                meta = self._recorder.store.meta_to_python(self._recorder.facts(leaves[at])[0])
                name = self._unique(original.name)
                self.all.append(Input(InputKind.USER_INPUT, name, original.example))
                leaves[at], twins[name] = (
                    self.add_tensor(name, None, meta, -len(self.all)),
                    original.name,
                )
        return pytree.tree_unflatten(leaves, structure), twins

    def _declare(self, meta: tensors.Meta, spec: Any, place: str, source: Any) -> tensors.Meta:
        if not spec:
            return meta
        rank = len(meta.sizes)
        by_position = spec if isinstance(spec, dict) else dict(enumerate(spec))
        by_position = {d % rank: declared for d, declared in by_position.items()}

        def part(which: Any, dimension: int) -> Any:
            return private.TensorPropertySource(source, which, dimension)

        size, stride = private.TensorProperty.SIZE, private.TensorProperty.STRIDE
        sizes = [
            self.declarations.size(hint, by_position.get(d), f"{place}.shape[{d}]", part(size, d))
            for d, hint in enumerate(meta.sizes)
        ]
        if all(isinstance(size, int) for size in sizes):
            return meta
        # A stride that steps over a whole inner dimension goes on doing so at other sizes.
        strides, extents = list(meta.strides), dict[int, Any]({0: 0, 1: 1})
        for d in sorted(range(rank), key=lambda d: (meta.strides[d], -d)):
            hint = meta.strides[d]
            if hint not in extents:
                where = f"{place}.stride({d})"
                symbol = declarations.Symbol("AUTO", hint, 2, 2**63 - 1, where, part(stride, d))
                extents[hint] = self.declarations.add_symbol(where, symbol)
            strides[d] = extents[hint]
            if hint and meta.sizes[d] > 1:
                extents[hint * meta.sizes[d]] = f"({strides[d]})*({sizes[d]})"
        return meta._replace(sizes=tuple(sizes), strides=tuple(strides))

"""The example values of a body's nodes in one of its calls."""

from collections.abc import Iterator
from typing import Any

import torch

from refold._torch import private
from refold._trace.fakes import MetaTensors
from refold._trace.tensors import meta_of

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _pairs(inner: Any, outer: Any) -> Iterator[tuple[Any, Any]]:
    """The scalars and sizes that are in the same place in two values."""
    if isinstance(inner, torch.Tensor) and isinstance(outer, torch.Tensor):
        yield from zip(inner.shape, outer.shape, strict=False)
    else:
        yield inner, outer


class CallValues:
    """Each call has tensors of its own, which alias as the body's do, and its own symbols."""

    def __init__(self, made: MetaTensors, boundary: list[tuple[Any, Any]]) -> None:
        """`boundary` pairs the values of the body's inputs and results with the caller's."""
        self._made = made
        self._bases: dict[int, torch.Tensor] = {}
        self._symbols: dict[Any, Any] = {}
        for inner, outer in boundary:
            if isinstance(inner, private.FakeTensor) and isinstance(outer, private.FakeTensor):
                self._bases.setdefault(private.storage_id(inner), outer)
            for a, b in _pairs(inner, outer):
                if isinstance(a, _SYMBOLIC) and isinstance(b, _SYMBOLIC):
                    own, theirs = a.node.expr, b.node.expr
                    if own.is_Symbol and own != theirs:
                        self._symbols.setdefault(own, theirs)

    def bindings(self, value: Any, bound: dict[Any, Any]) -> dict[Any, Any]:
        """A node's `unbacked_bindings`. What a call finds in its data, no other call shares."""
        leaf = next(leaf for leaf in private.pytree.tree_leaves(value) if leaf is not None)
        env = (leaf.fake_mode if isinstance(leaf, private.FakeTensor) else leaf.node).shape_env
        for symbol in bound.keys() - self._symbols.keys():
            with env.ignore_fresh_unbacked_symbols():
                new = (
                    env.create_unbacked_symint()
                    if symbol.is_integer
                    else env.create_unbacked_symfloat()
                )
            self._symbols[symbol] = new.node.expr
            env.var_to_range[new.node.expr] = env.var_to_range[symbol]
        return {self._symbols[symbol]: path for symbol, path in bound.items()}

    def copy(self, value: Any) -> Any:
        if isinstance(value, private.FakeTensor):
            return self._copy_tensor(value)
        if isinstance(value, tuple | list):
            return type(value)(map(self.copy, value))
        if not (self._symbols and isinstance(value, _SYMBOLIC)):
            return value
        node = value.node
        expression = node.expr.xreplace(self._symbols)
        return type(value)(type(node)(expression, node.shape_env, node.pytype, node.hint))

    def _copy_tensor(self, value: "private.FakeTensor") -> torch.Tensor:
        meta, mode, storage = meta_of(value), value.fake_mode, private.storage_id(value)
        if self._symbols:
            meta = meta._replace(
                sizes=self.copy(meta.sizes),
                strides=self.copy(meta.strides),
                offset=self.copy(meta.offset),
            )
        base = self._bases.get(storage)
        if base is not None and base.dtype is meta.dtype:
            with private.as_meta_tensors(mode):
                data = base.detach().as_strided(meta.sizes, meta.strides, meta.offset)
        else:
            data = self._made.new(None if self._symbols else id(value), meta)
        copied = private.FakeTensor(mode, data, meta.device)
        self._bases.setdefault(storage, copied)
        return copied

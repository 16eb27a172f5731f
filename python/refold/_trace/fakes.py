"""PyTorch's fake tensors and symbols for the values of a trace."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from refold import _core
from refold._torch import private
from refold._trace import expressions
from refold._trace.tensors import Meta

INT64_MAX = 2**63 - 1
_META = torch.device("meta")


def _bounds(low: int, high: int) -> tuple[Any, Any]:
    return (
        -private.int_oo if low <= -INT64_MAX else low,
        private.int_oo if high == INT64_MAX else high,
    )


def create_backed(env: ShapeEnv, hint: int, source: Any) -> Any:
    if hint > 1:
        symbol = env.create_symbol(hint, source, DimDynamic.DYNAMIC)
    else:
        symbol = env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=hint, source=source)


class MetaTensors:
    """Makes tensors on `meta`. One with symbolic sizes is much quicker to copy than to make."""

    def __init__(self) -> None:
        self._templates: dict[int, torch.Tensor] = {}

    def new(self, key: int | None, meta: Meta) -> torch.Tensor:
        """It has a storage of its own. Equal keys promise equal metadata."""
        if key in self._templates:
            return private.lazy_clone(self._templates[key])
        made = torch.empty_strided(meta.sizes, meta.strides, dtype=meta.dtype, device=_META)
        if type(meta.offset) is not int or meta.offset != 0:
            made = made.as_strided(meta.sizes, meta.strides, meta.offset)
        if meta.is_conjugate or meta.is_negative:
            private.set_conjugate(made, meta.is_conjugate)
            private.set_negative(made, meta.is_negative)
        elif key is not None and torch.SymInt in map(type, meta.sizes):
            self._templates[key] = made
        return made


class Fakes:
    """One fake mode. `sources` says where the value of each symbol of the inputs is found."""

    def __init__(self, store: _core.TraceStore, sources: dict[str, Any]) -> None:
        self.shape_env = ShapeEnv(tracked_fakes=[])
        self.mode = private.FakeTensorMode(
            shape_env=self.shape_env, allow_non_fake_inputs=True, export=True
        )
        self._store, self._sources = store, sources
        self._declared: dict[str, list[Any]] = {}
        self.symbols: dict[str, Any] = {}
        self.scalar = functools.cache(self._scalar)
        self._described = functools.cache(self._describe)
        self._made = MetaTensors()

    def symbol(self, name: str) -> Any:
        if name not in self.symbols:
            if name not in self._declared:
                self._declared = {name: rest for name, *rest in self._store.symbols()}
            self.symbols[name] = self._create_symbol(name, *self._declared[name])
        return self.symbols[name]

    def _create_symbol(
        self, name: str, hint: int | None, low: int, high: int, is_float: bool
    ) -> Any:
        env = self.shape_env
        if hint is None:
            with env.ignore_fresh_unbacked_symbols():
                value = env.create_unbacked_symfloat() if is_float else env.create_unbacked_symint()
        else:
            value = self.create_backed(
                hint, self._sources.get(name) or private.ConstantSource(name)
            )
        if low < high and not is_float:
            private.constrain_symbol(env, value.node.expr, *_bounds(low, high))
        return value

    def create_backed(self, hint: int, source: Any) -> torch.SymInt:
        return create_backed(self.shape_env, hint, source)

    def _scalar(self, text: str) -> Any:
        with self.shape_env.suppress_guards():
            return expressions.evaluate(text, self.symbol)

    def value(self, described: Any) -> Any:
        return self.scalar(described) if type(described) is str else described

    def _describe(self, number: int) -> Meta:
        meta = Meta(*self._store.meta_to_python(number))
        return meta._replace(
            sizes=tuple(map(self.value, meta.sizes)),
            strides=tuple(map(self.value, meta.strides)),
            offset=self.value(meta.offset),
        )

    def meta(self, number: int) -> Meta:
        return self._described(number)

    def tensor(self, number: int, storage: int, storages: dict[int, torch.Tensor]) -> torch.Tensor:
        """Tensors that are made with the same `storages` alias as their storages do."""
        meta, base = self._described(number), storages.get(storage)
        if base is not None and base.dtype is meta.dtype and base.is_conj() is meta.is_conjugate:
            data = base.as_strided(meta.sizes, meta.strides, meta.offset)
        else:
            data = self._made.new(number, meta)
            storages.setdefault(storage, data)
        return private.FakeTensor(self.mode, data, meta.device)

    def add_guard(self, text: str, symbol: Callable[[str], Any]) -> None:
        """Notes a guard that is known to hold. PyTorch's solver has nothing to add to it."""
        with self.shape_env.suppress_guards():
            condition = expressions.evaluate(text, symbol)
        if isinstance(condition, torch.SymBool) and condition.node.expr is not sympy.true:
            where = private.SLoc("refold", None)
            self.shape_env.guards.append(private.ShapeGuard(condition.node.expr, where, False))

"""The claim of each distinct operator call, that its results have the shapes that were traced."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from refold._api.small_sizes.input_sizes import InputSizes, Point, expression_of
from refold._torch import private
from refold._trace.size_steps import Claim

_META = torch.device("meta")


class _Tensor(NamedTuple):
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype


class _Describer:
    """Turns arguments into hashable values, and collects their symbols."""

    def __init__(self) -> None:
        self._by_node: dict[fx.Node, Any] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            if value not in self._by_node:
                self._by_node[value] = self(value.meta.get("val"))
            return self._by_node[value]
        if isinstance(value, torch.Tensor):
            is_strided = value.layout is torch.strided and not value.is_nested
            return (
                _Tensor(self(value.shape), self(value.stride()), value.dtype) if is_strided else ()
            )
        if isinstance(value, list | tuple):
            return tuple(map(self, value))
        return _META if isinstance(value, torch.device) else expression_of(value)


def _symbols_in(value: Any) -> frozenset[Any]:
    if isinstance(value, tuple):
        return frozenset().union(*map(_symbols_in, value))
    return frozenset(getattr(value, "free_symbols", ()))


def _claim(sizes: InputSizes, target: Any, args: Any, kwargs: Any, results: Any) -> Claim:
    def example(value: Any, point: Point) -> Any:
        if isinstance(value, _Tensor):
            shape = example(value.sizes, point)
            strides = [max(stride, 0) for stride in example(value.strides, point)]
            return torch.empty_strided(shape, strides, dtype=value.dtype, device=_META)
        if isinstance(value, tuple):
            return [example(item, point) for item in value]
        return sizes.value(value, point)

    def agrees(made: Any, traced: Any, point: Point) -> bool:
        if isinstance(traced, _Tensor):
            return bool(list(made.shape) == example(traced.sizes, point))
        if isinstance(traced, tuple):
            return all(agrees(a, b, point) for a, b in zip(made, traced, strict=True))
        return True

    def holds(point: Point) -> bool:
        with torch.no_grad(), _META:
            made = target(*example(args, point), **{k: example(v, point) for k, v in kwargs})
        return agrees(made, results, point)

    return Claim(_symbols_in((args, kwargs)), holds)


def claims_of_shapes(sizes: InputSizes) -> Iterator[Claim]:
    describe, seen = _Describer(), set()
    for module in sizes.program.graph_module.modules() if sizes.small else ():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            target = node.target
            # Broadcasting is the same at all sizes, once the guards hold.
            if not isinstance(target, private.OpOverload) or torch.Tag.pointwise in target.tags:
                continue
            call = target, describe(node.args), describe(tuple(node.kwargs.items()))
            if call in seen:
                continue
            seen.add(call)
            if isinstance(results := describe(node), tuple):
                yield _claim(sizes, *call, results)

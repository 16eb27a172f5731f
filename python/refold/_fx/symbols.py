"""Where a graph's inputs give the value of each of its size symbols."""

from typing import Any

import sympy
import torch

from refold._fx.examples import is_plain_tensor, sizes_within
from refold._torch import private


class Unsupported(Exception):
    """The graph must be compiled whole. The message says why."""


def symbols_in(examples: list[Any]) -> list[sympy.Symbol]:
    """In the order in which they first appear."""
    found: dict[sympy.Symbol, None] = {}
    for value in examples:
        for size in sizes_within(value):
            new = set() if type(size) is int else size.node.expr.free_symbols - found.keys()
            # In the order of their making, which corresponds from one layer to the next.
            made = (it for it in size.node.shape_env.var_to_range if it in new) if new else ()
            found |= dict.fromkeys(made)
    return list(found)


class Symbols:
    def __init__(self, examples: dict[Any, Any]) -> None:
        """`examples` has that of each input."""
        # The input, the dimension if that is a tensor, and the example.
        self._sources: dict[sympy.Symbol, tuple[Any, int | None, torch.SymInt]] = {}
        inputs = examples.items()
        sizes: list[tuple[Any, int | None, Any]] = [(key, None, value) for key, value in inputs]
        sizes += [
            (number, dimension, size)
            for number, value in inputs
            if isinstance(value, torch.Tensor)
            for dimension, size in enumerate(value.shape)
        ]
        for source in sizes:
            if isinstance(source[2], torch.SymInt):
                for expression in (private.first_expression(source[2]), source[2].node.expr):
                    self._sources.setdefault(expression, source)

    def source(self, symbol: sympy.Symbol) -> tuple[Any, int | None, torch.SymInt]:
        if symbol not in self._sources:
            raise Unsupported(f"no input gives the value of the size {symbol}")
        return self._sources[symbol]

    def hidden_in(self, examples: list[Any]) -> list[Any]:
        """The inputs that give the symbols which are no plain size or stride of an example."""
        plain = {
            size.node.expr
            for value in examples
            for size in ((*value.shape, *value.stride()) if is_plain_tensor(value) else (value,))
            if isinstance(size, torch.SymInt)
        }
        return [self.source(symbol)[0] for symbol in symbols_in(examples) if symbol not in plain]

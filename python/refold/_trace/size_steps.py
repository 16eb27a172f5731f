"""What Python code worked out from sizes while it was traced.

The tracer takes a dynamic size for 2 or more, so it answers `n > 1` and simplifies `max(n - 1, 1)`
without a guard. The steps are kept, so that they can be worked out again for smaller sizes.
"""

import os
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx.experimental import sym_node

from refold._trace import expressions, stacks

_OPERATORS = (torch.__file__, sym_node.__file__)
_LAYERS = os.path.dirname(torch.nn.__file__) + os.sep


def is_asked_by_model(caller: FrameType) -> bool:
    """But for its layers', PyTorch's own questions only choose among ways to compute the same."""
    if caller.f_code.co_filename not in _OPERATORS:
        return False
    while caller.f_back is not None and caller.f_code.co_filename in _OPERATORS:
        caller = caller.f_back
    return stacks.is_users(caller.f_code) or caller.f_code.co_filename.startswith(_LAYERS)


class Claim(NamedTuple):
    """Something that a trace took for true. `holds` tests it, given a value for each symbol."""

    symbols: frozenset[Any]
    holds: Callable[[Mapping[Any, int]], bool]


def claim_of(step: tuple[Any, ...], symbol: Callable[[str], Any]) -> Claim:
    """A step is a function, and the text of its operands and of its result."""
    function, *texts = step
    symbols = {name: symbol(name) for text in texts for name in expressions.symbols_in(text)}

    def holds(values: Mapping[Any, int]) -> bool:
        *operands, result = (expressions.evaluate(t, lambda n: values[symbols[n]]) for t in texts)
        return bool(function(*operands) == result)

    return Claim(frozenset(symbols.values()), holds)

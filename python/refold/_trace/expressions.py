"""Evaluates the text of a size or a condition on any kind of operand."""

import ast
import functools
import keyword
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: torch.sym_not,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "float": torch.sym_float,
    "abs": operator.abs,
    "round": round,
    "math.sqrt": torch.sym_sqrt,
}


# Not for a symbol of the inputs.
RESERVED = frozenset(("math", *keyword.kwlist, *(n for n in _FUNCTIONS if isinstance(n, str))))


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def symbols_in(text: str) -> list[str]:
    found: list[str] = []
    evaluate(text, found.append, lambda *_: None)
    return list(dict.fromkeys(found))


def evaluate(
    text: str,
    symbol: Callable[[str], Any],
    apply: Callable[..., Any] = lambda function, *operands: function(*operands),
) -> Any:
    """`symbol(name)` gives each symbol's value, and `apply(function, *operands)` each step's."""

    def chain(function: Callable[..., Any], operands: list[ast.expr]) -> Any:
        values = [visit(operand) for operand in operands]
        if len(values) == 1:
            return apply(function, *values)
        return functools.reduce(lambda left, right: apply(function, left, right), values)

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return symbol(name)
            case ast.Attribute(attr=name):
                return getattr(math, name)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
                return -value
            case ast.UnaryOp(sign, operand):
                return chain(_FUNCTIONS[type(sign)], [operand])
            # The printer's way to write the floor of a float.
            case ast.BinOp(left, ast.FloorDiv(), ast.Constant(1)):
                return chain(math.floor, [left])
            case ast.BinOp(ast.Constant(1), ast.Mult(), ast.Compare() | ast.BoolOp() as condition):
                return apply(torch.sym_ite, visit(condition), 1, 0)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return chain(_FUNCTIONS[type(sign)], [left, right])
            case ast.BoolOp(sign, operands):
                return chain(_FUNCTIONS[type(sign)], operands)
            case ast.Call(function, operands) if ast.unparse(function) in _FUNCTIONS:
                return chain(_FUNCTIONS[ast.unparse(function)], operands)
        raise NotImplementedError(f"{ast.unparse(node)} cannot be evaluated")

    return visit(_parse(text))


def compiled(text: str, name: str) -> Callable[[int], Any]:
    """The expression as a function of its one symbol."""
    return eval(f"lambda {name}: {text}", {"math": math})

"""The symbols of an exported program's inputs, and values at which to try them."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind

from refold._torch import private
from refold._trace.fakes import create_backed
from refold._trace.inputs import source_of
from refold._trace.size_steps import Claim

# Some symbols, each with a value below the least that the trace assumed.
Case = frozenset[tuple[Any, int]]
Point = Mapping[Any, int]

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FAR_BELOW = 2**20
_MOST_AT_ONCE = 3


def expression_of(value: Any) -> Any:
    return value.node.expr if isinstance(value, _SYMBOLIC) else value


class _Size(NamedTuple):
    """One of the arguments' sizes. `dimension` is None for an integer argument."""

    leaf: int
    dimension: int | None
    expression: Any


class InputSizes:
    def __init__(self, program: ExportedProgram, module: torch.nn.Module) -> None:
        self.program, self.module = program, module
        self._leaves, self._structure = private.pytree.tree_flatten(program.example_inputs)
        self._sizes = list(self._find_sizes())
        self._values: dict[Any, Any] = {}
        self._points: dict[Case, list[Point]] = {}
        # By symbol: the values that a caller can give, and the trace has not covered.
        self.small: dict[Any, list[int]] = {}
        if not self._sizes:
            return
        self.shape_env = private.shape_env_of(program.graph_module)
        symbols = sorted({s for size in self._sizes for s in size.expression.free_symbols}, key=str)
        self._hints = {symbol: self._at(symbol, {}) for symbol in symbols}
        guards = (guard.expr for guard in self.shape_env.guards)
        self._guards = [guard for guard in guards if guard.free_symbols <= set(symbols)]
        self.small = {s: values for s in symbols if (values := list(self._below(s)))}
        self._least = dict(self._hints)
        for symbol, hint in self._hints.items():
            lower = itertools.islice(range(self._lower(symbol), hint), 64)
            allowed = (n for n in lower if self._is_allowed(self._least | {symbol: n}))
            self._least[symbol] = next(allowed, hint)

    def _find_sizes(self) -> Iterator[_Size]:
        specs = self.program.graph_signature.input_specs
        nodes = zip(self.program.graph.find_nodes(op="placeholder"), specs, strict=True)
        given = [node.meta.get("val") for node, spec in nodes if spec.kind is InputKind.USER_INPUT]
        for leaf, value in enumerate(given):
            parts = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
            for dimension, size in parts:
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    yield _Size(leaf, dimension, size.node.expr)

    def _lower(self, symbol: Any) -> int:
        lower = self.shape_env.var_to_range[symbol].lower
        return int(lower) if lower.is_Integer else -_FAR_BELOW

    def _of(self, symbol: Any) -> list[_Size]:
        return [size for size in self._sizes if size.expression.free_symbols == {symbol}]

    def _is_integer_argument(self, symbol: Any) -> bool:
        return all(size.dimension is None for size in self._of(symbol))

    def _below(self, symbol: Any) -> Iterator[int]:
        def is_let_in(size: _Size, value: int) -> bool:
            declared = self.program.range_constraints.get(size.expression)
            # PyTorch checks no minimum below 3.
            if declared is not None and declared.lower > 2:
                return bool(value >= declared.lower)
            return value >= 0 or size.dimension is None

        lower, sizes = self._lower(symbol), self._of(symbol)
        for value in (lower - 1, lower - 2, lower - _FAR_BELOW) if sizes else ():
            if all(is_let_in(it, self.value(it.expression, {symbol: value})) for it in sizes):
                yield value

    def value(self, expression: Any, point: Point) -> Any:
        """A symbol that `point` lacks, such as a stride, has a value of its own choice."""
        if not isinstance(expression, sympy.Basic):
            return expression
        symbols = expression.free_symbols
        key = expression, *(point.get(symbol) for symbol in symbols)
        if key not in self._values:
            found = expression.xreplace({s: sympy.S(self._at(s, point)) for s in symbols})
            is_truth = found in (sympy.true, sympy.false) and not found.is_Number
            self._values[key] = (bool if is_truth else int if found.is_Integer else float)(found)
        return self._values[key]

    def _at(self, symbol: Any, point: Point) -> int:
        if symbol in point:
            return point[symbol]
        hint = private.hint_of(self.shape_env, symbol)
        known = self.shape_env.var_to_range[symbol]
        return int(max(known.lower, min(known.upper, 3))) if hint is None else hint

    def _is_allowed(self, point: Point) -> bool:
        try:
            return all(self.value(guard, point) for guard in self._guards)
        except (ArithmeticError, AssertionError, TypeError):
            return False

    def points_in(self, case: Case) -> list[Point]:
        """The other symbols have the example's values, and then their least."""
        if case not in self._points:
            points = [base | dict(case) for base in (self._hints, self._least)]
            distinct = points[:1] if points[0] == points[1] else points
            self._points[case] = [point for point in distinct if self._is_allowed(point)]
        return self._points[case]

    def _cases_of(self, symbols: frozenset[Any]) -> Iterator[Case]:
        own = [symbol for symbol in self.small if symbol in symbols]
        for count in range(1, min(len(own), _MOST_AT_ONCE) + 1):
            for chosen in itertools.combinations(own, count):
                for values in itertools.product(*(self.small[symbol] for symbol in chosen)):
                    yield frozenset(zip(chosen, values, strict=True))
        if len(own) > _MOST_AT_ONCE:
            yield frozenset((symbol, self.small[symbol][0]) for symbol in own)

    def _holds(self, claim: Claim, point: Point) -> bool:
        try:
            return claim.holds({symbol: self._at(symbol, point) for symbol in claim.symbols})
        except Exception:
            return False

    def cases_against(self, claims: Iterable[Claim], known: list[Case]) -> list[Case]:
        """Those in which a claim fails or cannot be tried, but for parts of the `known` ones."""
        found: list[Case] = []
        for claim in claims:
            for case in self._cases_of(claim.symbols):
                if any(other <= case for other in (*known, *found)):
                    continue
                points = self.points_in(case)
                if points and all(self._holds(claim, point) for point in points):
                    continue
                # One that fails for the example too, as an operator that needs data, says nothing.
                if not self._holds(claim, self._hints):
                    break
                found.append(case)
        return [case for case in found if not any(other < case for other in found)]

    def is_empty_in(self, case: Case) -> bool:
        return any(self.value(it.expression, dict(case)) == 0 for it in self._sizes)

    def inputs_in(self, case: Case) -> tuple[tuple[Any, ...], dict[str, Any], Any] | None:
        """Arguments and `dynamic_shapes` for a trace in which the case's symbols are fixed."""
        fixed = dict(case)
        leaves = [
            it.detach().requires_grad_(it.requires_grad) if isinstance(it, torch.Tensor) else it
            for it in self._leaves
        ]
        dims: dict[Any, Any] = {}
        declared: dict[int, dict[int, Any]] = {}
        for leaf, dimension, expression in self._sizes:
            if expression.free_symbols <= fixed.keys():
                leaves[leaf] = _resized(leaves[leaf], dimension, self.value(expression, fixed))
            elif dimension is None or (line := _line(expression)) is None:
                return None
            else:
                symbol, factor, addend = line
                dim = dims.setdefault(symbol, self._dim(symbol))
                dim = dim if factor == 1 else factor * dim
                declared.setdefault(leaf, {})[dimension] = dim + addend if addend else dim
        shapes = ShapesCollection()
        for leaf, spec in declared.items():
            shapes[leaves[leaf]] = spec
        args, kwargs = private.pytree.tree_unflatten(leaves, self._structure)
        return args, kwargs, shapes.dynamic_shapes(self.module, args, kwargs)

    def _dim(self, symbol: Any) -> Any:
        upper = self.shape_env.var_to_range[symbol].upper
        return Dim(
            str(symbol), min=self._lower(symbol), max=int(upper) if upper.is_Integer else None
        )

    def implies_guards_of(self, other: "InputSizes") -> bool:
        return set(private.guards_code(other.program)) <= set(private.guards_code(self.program))

    def translate(self, point: Iterable[tuple[Any, int]], other: "InputSizes") -> Case:
        """Values for these symbols, which give the sizes that `point` gives to `other`'s."""
        values, found = dict(point), {}
        theirs = {size[:2]: size.expression for size in other._sizes}
        for size in self._sizes:
            expression = theirs.get(size[:2])
            is_given = expression is not None and expression.free_symbols <= values.keys()
            if is_given and (line := _line(size.expression)):
                found[line[0]] = (other.value(expression, values) - line[2]) // line[1]
        return frozenset(found.items())

    def guard_against(self, case: Case) -> Any:
        """SymPy takes sizes for positive, and must not simplify it."""
        parts = []
        for symbol, value in sorted(case, key=str):
            size = self._of(symbol)[0]
            if self._is_integer_argument(symbol):
                # The lowest value that is tried stands for all those that are not.
                is_lowest = value == self.small[symbol][-1]
                relation, value = sympy.Gt, self.small[symbol][-2] - 1 if is_lowest else value
            else:
                relation = sympy.Ne
            bound = self.value(size.expression, {symbol: value})
            parts.append(relation(self._named(size), bound, evaluate=False))
        return parts[0] if len(parts) == 1 else sympy.Or(*parts, evaluate=False)

    def _named(self, size: _Size) -> Any:
        """A symbol that PyTorch prints as this size of this argument."""
        args, kwargs = self.program.example_inputs
        named = inspect.signature(self.module.forward).bind_partial(*args).arguments
        source = source_of(private.pytree.tree_leaves_with_path({**named, **kwargs})[size.leaf][0])
        if size.dimension is not None:
            source = private.TensorPropertySource(
                source, private.TensorProperty.SIZE, size.dimension
            )
        for symbol, sources in self.shape_env.var_to_sources.items():
            if sources and sources[0] == source:
                return symbol
        hint = self.value(size.expression, self._hints)
        return private.first_expression(create_backed(self.shape_env, hint, source))


def _line(expression: Any) -> tuple[Any, int, int] | None:
    """The symbol, factor and addend, if it has that form."""
    addend, term = expression.as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    is_line = symbol.is_Symbol and factor.is_Integer and factor > 0
    return (symbol, int(factor), int(addend)) if is_line else None


def _resized(leaf: Any, dimension: int | None, size: int) -> Any:
    if dimension is None:
        return size
    return leaf.detach().narrow(dimension, 0, size).clone().requires_grad_(leaf.requires_grad)

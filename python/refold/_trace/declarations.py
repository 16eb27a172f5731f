"""`dynamic_shapes`: the inputs' symbols, and whether the trace left them as free as declared."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection

from refold import _core
from refold._torch import private
from refold._trace import expressions
from refold._trace.fakes import INT64_MAX


def resolve(module: torch.nn.Module, args: tuple, kwargs: dict, dynamic_shapes: Any) -> Any:
    """The plain form of a declaration that is given as an object."""
    if isinstance(dynamic_shapes, AdditionalInputs | ShapesCollection):
        return dynamic_shapes.dynamic_shapes(module, args, kwargs)
    return dynamic_shapes


def _marks(tensor: torch.Tensor) -> dict[int, Any]:
    weak, strong = private.marked_dynamic(tensor)
    return dict.fromkeys(weak, Dim.AUTO) | dict.fromkeys(strong, Dim.DYNAMIC)


def for_each_leaf(module: torch.nn.Module, args: tuple, kwargs: dict, spec: Any) -> list[Any]:
    """What is declared of each leaf of the arguments. PyTorch checks the form."""
    if not spec:
        leaves = private.pytree.tree_leaves((args, kwargs))
        return [_marks(x) if isinstance(x, torch.Tensor) else None for x in leaves]
    named = private.combine_args(module, args, kwargs)
    # PyTorch 2.13 cannot put keywords in order, which most calls do not need.
    last = list(named.items())[max(len(named) - len(kwargs), 0) :]
    is_in_order = [(k, id(v)) for k, v in last] == [(k, id(v)) for k, v in kwargs.items()]
    if not is_in_order:
        spec = private.normalize_dynamic_shapes(spec, module, args, kwargs)
    wrapped = private.pytree.tree_map_only(int, private.IntWrapper, (args, kwargs))
    private.check_dynamic_shapes(private.combine_args(module, *wrapped), spec)
    if not is_in_order:
        named, spec = private.combine_args_in_order(module, args, kwargs, spec)
    in_order = named if isinstance(spec, dict) else type(spec)(named.values())
    return private.flatten_dynamic_shapes(in_order, spec)


@dataclass
class Symbol:
    """One symbol of the inputs. `kind` is `named`, `DYNAMIC` or `AUTO`."""

    kind: str
    hint: int
    low: int
    high: int
    # Where it first appears, as the user would write it.
    place: str
    # The size or integer that is this symbol itself, if there is one.
    source: Any = None
    # The minimum that was declared, which may be below the one that the trace assumes.
    promised: int = 0


@dataclass
class Tie:
    """A size that is declared to be `factor * root + addend`."""

    source: Any
    hint: int
    root: str
    factor: int
    addend: int


def _bound(value: Any) -> int:
    return INT64_MAX if value is None or value >= INT64_MAX else int(value)


class Declarations:
    def __init__(self, recorder: _core.Recorder) -> None:
        self._recorder = recorder
        self.symbols: dict[str, Symbol] = {}
        self.ties: list[Tie] = []
        # Each function that Python has applied to sizes, with its operands and its result.
        self.steps: dict[tuple[Any, ...], None] = {}
        self._names: dict[str, str] = {}
        self._problems: list[str] = []

    def freeze_steps(self) -> None:
        """Once all guards are known, and before the recorder closes."""
        self.steps = {(function, *map(str, rest)): None for function, *rest in self.steps}

    def add_symbol(self, stem: str, symbol: Symbol) -> str:
        stem = re.sub(r"\W+", "_", stem).strip("_")
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
        name = next(n for n in names if n not in self.symbols and n not in expressions.RESERVED)
        self._recorder.add_symbol(name, symbol.hint, symbol.low, symbol.high, False)
        self.symbols[name] = symbol
        return name

    def size(self, hint: int, declared: Any, place: str, source: Any, least: int = 2) -> int | str:
        """A size as it is traced. As in PyTorch, a dynamic one is taken to be 2 or more."""
        if isinstance(declared, Dim):
            return self._named(hint, declared, place, source)
        if isinstance(declared, int) and declared != hint:
            self._problems.append(
                f"{place} is {hint}, and is declared as {declared}. Declare {hint}"
            )
        if not isinstance(declared, private.DimHint) or declared.type.name == "STATIC":
            return hint
        kind, low, high = declared.type.name, declared.min or 0, _bound(declared.max)
        if not low <= hint <= high:
            self._outside(place, hint, f"Dim.{kind}(", low, high)
        elif hint < least and kind == "DYNAMIC":
            self._too_small(place, hint)
        elif hint >= least:
            return self.add_symbol(place, Symbol(kind, hint, max(low, least), high, place, source))
        return hint

    def _outside(self, place: str, hint: int, opening: str, low: int, high: int) -> None:
        limit = "" if high == INT64_MAX else f", max={max(high, hint)}"
        self._problems.append(
            f"{place} is {hint} in the example, which is outside its declared range. "
            f"Declare {opening}min={min(low, hint)}{limit})"
        )

    def _too_small(self, place: str, hint: int) -> None:
        self._problems.append(
            f"{place} is {hint} in the example, which fixes it. "
            "Give an example of 2 or more, or declare Dim.STATIC"
        )

    def _named(self, hint: int, dim: Any, place: str, source: Any) -> int | str:
        is_derived = isinstance(dim, private.DerivedDim)
        root, addend = (dim.root, dim.fn(0)) if is_derived else (dim, 0)
        factor = dim.fn(1) - addend if is_derived else 1
        value, remainder = divmod(hint - addend, factor)
        name, low, high = self._names.get(root.__name__), int(root.min), _bound(root.max)
        if remainder or (name and self.symbols[name].hint != value):
            other = f", while {self.symbols[name].place} makes" if name else ""
            other += f" {root.__name__} {self.symbols[name].hint}" if name else ""
            self._problems.append(
                f"{place} is {hint} in the example, which is not {dim.__name__}{other}. "
                "Declare a Dim of its own"
            )
            return hint
        if not low <= value <= high:
            self._outside(place, value, f'Dim("{root.__name__}", ', low, high)
            return hint
        if name is None:
            if hint < 2:
                self._too_small(place, hint)
                return hint
            least = max(low, -((addend - 2) // factor) if is_derived else 2)
            symbol = Symbol("named", value, least, high, place, promised=low)
            name = self._names[root.__name__] = self.add_symbol(root.__name__, symbol)
        if not is_derived and self.symbols[name].source is None:
            self.symbols[name].source = source
        else:
            self.ties.append(Tie(source, hint, name, factor, addend))
        return f"{factor}*{name} + {addend}" if is_derived else name

    def _can_fail(self, guard: str, name: str) -> bool:
        """A guard that holds on every size that is tried is one that the solver failed to prove."""
        symbol = self.symbols[name]
        low = max(symbol.low, 2)
        sizes = [*range(low, low + 1100), *(2**n + d for n in range(11, 41) for d in (-1, 0, 1))]
        sizes += [symbol.high - d for d in (0, 1) if symbol.high < INT64_MAX]
        sizes += [int(n) + d for n in re.findall(r"\b\d+\b", guard) for d in (-1, 0, 1)]
        holds = expressions.compiled(guard, name)
        return not all(holds(size) for size in sizes if low <= size <= symbol.high)

    def _is_violation(self, guard: str, name: str, kind: str) -> bool:
        symbol = self.symbols[name]
        if kind == "specialised":
            return symbol.kind != "AUTO"
        names = expressions.symbols_in(guard)
        if not all(n in self.symbols and self.symbols[n].kind == "named" for n in names):
            return False
        return self._can_fail(guard, names[0]) if len(names) == 1 else kind == "tied"

    def check(self, violations: Callable[[], list[tuple]] = list) -> None:
        """Raises one error for all that does not hold."""
        problems = list(self._problems)
        for name, kind, guard, op, source, declaration in violations():
            if name in self.symbols and self._is_violation(guard, name, kind):
                cause = " at ".join(filter(None, (op or "the code", source)))
                place = self.symbols[name].place
                problems.append(f"{place}: {cause} needs {guard}. Declare {declaration}")
        if problems:
            listed = "".join(f"\n  - {problem}" for problem in dict.fromkeys(problems))
            raise _core.UsageError(f"dynamic_shapes does not hold:{listed}")

"""One run of a graph as a function of its own.

A function takes the values of its size symbols, then its operands, then its lifted numbers. It
enters the scopes that its nodes lie in, and leaves them again, so the driver has no ambient state.
It is compiled for new examples with symbols of its own. So nothing that Dynamo knows of the first
call can leak into the code, and all that the code relies on is in its guards.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import DimDynamic

from refold import _core
from refold._fx.copier import Copier
from refold._fx.described import DescribedGraph
from refold._fx.examples import fingerprint, hint, is_plain_tensor
from refold._fx.stand_ins import StandIns
from refold._fx.symbols import symbols_in
from refold._torch import private


class Body:
    """What all the calls of one planned graph have in common."""

    def __init__(self, source: DescribedGraph, planned: _core.PlannedGraph) -> None:
        assert planned.run is not None
        self.source, self.planned, self.run = source, planned, planned.run
        begin, end = self.run.begin, self.run.end
        before = source.calls[begin].scopes
        after = source.calls[end].scopes if end < len(source.calls) else ()
        closers = [scope.closer for scope in reversed(after) if scope.closer is not None]
        self.positions = [*(scope.opener for scope in before), *range(begin, end), *closers]
        self.lifted = [place.node for place in planned.lifted]
        calls = [source.calls[position] for position in self.positions]
        self.is_local = any(call.is_local for call in calls)
        written = source.storages(number for call in calls for number in call.written)
        self.is_written = [source.values[at].storage in written for at in self.run.operands]
        results = [source.values[number].use for number in self.run.results]
        self.structure = (
            source.structure(self.positions, self.run.operands, results, self.lifted),
            tuple(planned.detached_results),
            tuple(planned.written_back),
        )


class Operands:
    """Those of one call. `key` is equal for calls that differ only in their symbols."""

    def __init__(self, body: Body, numbers: list[int]) -> None:
        values = [body.source.values[number] for number in numbers]
        self.examples = [value.example for value in values]
        self.symbols = symbols_in(self.examples)
        self.is_static = [private.is_static_input(value.node) for value in values]
        # Whether it is a leaf matters only to a write.
        self.is_leaf = [
            not is_written or value.example.is_leaf
            for value, is_written in zip(values, body.is_written, strict=True)
        ]
        names = {
            symbol: sympy.Symbol(f"s{at}", integer=True) for at, symbol in enumerate(self.symbols)
        }

        def spell(size: Any) -> object:
            expression = size if type(size) is int else size.node.expr.xreplace(names)
            return int(expression) if getattr(expression, "is_Integer", False) else expression

        prints = (fingerprint(value, spell) for value in self.examples)
        self.key = tuple(zip(prints, self.is_static, self.is_leaf, strict=True))
        # A size is passed only as the symbols that it is made of, or as itself if it has more.
        self.passed = [
            at
            for at, value in enumerate(self.examples)
            if isinstance(value, torch.Tensor)
            or (isinstance(value, torch.SymInt) and not value.node.expr.is_Atom)
        ]


@dataclass
class Function:
    """`guards` is a condition on the symbols' values, or None if any will do."""

    run: Callable[..., Any]
    guards: str | None


def relaid(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """A copy with these strides."""
    once = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    memory = torch.empty_strided(once.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return memory.copy_(once).expand(tensor.shape)


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    fits = not tensor.numel() or all(size == 1 or a == b for size, a, b in dimensions)
    return tensor if fits else relaid(tensor, strides)


def _keeping_strides(
    compiled: Callable[..., Any], results: list[Any], symbols: list[sympy.Symbol]
) -> Callable[..., Any]:
    """The next function is compiled for the strides of Dynamo's examples. A compiler may choose
    others for a result, as it is free to within one graph."""
    strides = {
        at: tuple(it if type(it) is int else it.node.expr for it in value.stride())
        for at, value in enumerate(results)
        if is_plain_tensor(value)
    }
    known = set(symbols)
    strides = {at: own for at, own in strides.items() if sympy.Tuple(*own).free_symbols <= known}
    strides_at, count = private.function_of(symbols, list(strides.values())), len(symbols)

    def function(*arguments: Any) -> Any:
        given = compiled(*arguments)
        for at, expected in zip(strides, strides_at(*arguments[:count]), strict=True):
            if given[at].stride() != expected:
                given = (*given[:at], _with_strides(given[at], expected), *given[at + 1 :])
        return given

    return function


class _Compilation:
    def __init__(self, body: Body, operands: Operands, sizes: list[torch.SymInt]) -> None:
        self._body, self._operands = body, operands
        self._stand_ins = StandIns(self._size)
        self._own = {
            symbol: self._new_symbol(at, size)
            for at, (symbol, size) in enumerate(zip(operands.symbols, sizes, strict=True))
        }

    def _new_symbol(self, position: int, outer: torch.SymInt) -> torch.SymInt:
        shapes, source = self._stand_ins.shapes, private.LocalSource(f"size{position}")
        create = shapes.create_symbol if hint(outer) >= 2 else shapes.create_unspecified_symbol
        symbol = create(hint(outer), source, DimDynamic.DYNAMIC)
        return shapes.create_symintnode(symbol, hint=hint(outer), source=source)

    def _size(self, outer: torch.SymInt) -> Any:
        names = {symbol: own.node.expr for symbol, own in self._own.items()}
        expression = outer.node.expr.xreplace(names)
        return self._stand_ins.shapes.create_symintnode(expression, hint=hint(outer))

    def _graph(self) -> tuple[fx.GraphModule, list[Any]]:
        body, operands = self._body, self._operands
        copier = Copier(
            body.source, ("unbacked_bindings", "grapharg", "eager_input_vals"), renames=True
        )
        inputs: list[Any] = []
        is_static: list[bool] = []

        def placeholder(example: Any, static: bool = False) -> fx.Node:
            inputs.append(example)
            is_static.append(static)
            node = copier.placeholder()
            node.meta["example_value"] = example
            return node

        symbols = {symbol: placeholder(own) for symbol, own in self._own.items()}
        for at, (number, value) in enumerate(
            zip(body.run.operands, operands.examples, strict=True)
        ):
            if at in operands.passed:
                example = self._stand_ins.of(value, operands.is_leaf[at])
                copier.env[number] = placeholder(example, operands.is_static[at])
            elif isinstance(value, torch.SymInt):
                copier.env[number] = symbols.get(value.node.expr) or hint(value)
            else:
                copier.env[number] = value
        with self._stand_ins.mode:
            numbers = {
                at: placeholder(torch.empty((), dtype=torch.float64, device="cpu"))
                for at in body.lifted
            }
        written = [body.run.operands[at] for at in body.planned.written_back]
        for number in written:
            given = [copier.env[number]]
            copier.env[number] = copier.add("call_function", torch.ops.aten.clone.default, given)
            copier.env[number].meta = dict(given[0].meta)
        for position in body.positions:
            copier.copy_call(position, numbers.get(position))
        results = [copier.result(number) for number in body.run.results]
        for at in body.planned.detached_results:
            results[at] = copier.add("call_function", torch.ops.aten.detach.default, [results[at]])
        copier.graph.output((*results, *(copier.env[number] for number in written)))
        module = copier.module()
        private.mark_static_inputs(module, is_static)
        return module, inputs

    def run(self, inner: Callable[..., Any], results: list[Any]) -> Function:
        module, inputs = self._graph()
        with private.own_tracing_context(self._stand_ins.mode):
            compiled = inner(module, inputs)
        guards = self._stand_ins.shapes.produce_guards_expression(list(self._own.values()))
        return Function(_keeping_strides(compiled, results, self._operands.symbols), guards)


def compile_body(
    body: Body,
    operands: Operands,
    sizes: list[torch.SymInt],
    results: list[Any],
    inner: Callable[..., Any],
) -> Function:
    """`sizes` are Dynamo's values of the operands' symbols, and `results` its examples."""
    return _Compilation(body, operands, sizes).run(inner, results)

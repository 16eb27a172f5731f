"""One graph of a folded program as a function of its own.

A function takes its integers, then its operands, then its lifted floats. The integers are the
values of its size symbols, the storage offsets that differ between its calls, and its lifted
indices. It is compiled for new examples with symbols of its own. So nothing that is known of the
first call can leak into the code, and all that the code relies on is in its guards.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from refold import _core
from refold._compile import inner_results
from refold._compile.backward_boundary import BackwardBoundary
from refold._compile.boundary import Contract, Promise
from refold._emit.emitter import Source
from refold._fx.examples import fingerprint, hint, is_plain_tensor
from refold._fx.stand_ins import StandIns
from refold._fx.symbols import symbols_in
from refold._torch import private

aten = torch.ops.aten


class Callee:
    """What all the calls of one graph have in common."""

    def __init__(self, source: Source, number: int) -> None:
        folding = source.folding
        planned = folding.planned(number)
        assert planned is not None
        self.source, self.planned, self.graph = source, planned, source.graph(number)
        self.repeats, self.written = folding.repeats(number), folding.written_operands(number)
        self.is_local = source.is_local(self.graph.nodes)
        protection = (planned.detached_results, planned.written_back, planned.separate_results)
        self.key = (
            folding.key(number),
            source.scope_key(self.graph.nodes),
            *map(tuple, protection),
        )


def storage_offset(example: Any) -> Hashable:
    if not is_plain_tensor(example):
        return None
    offset = example.storage_offset()
    return offset if type(offset) is int else offset.node.expr


class Operands:
    """Those of one call. `key` is equal for calls that differ only in their integers.

    `moving` has the positions of the operands whose storage offsets are among those.
    """

    def __init__(self, callee: Callee, call: _core.BodyCall, moving: list[int]) -> None:
        source, values = callee.source, call.operands
        self.call, self.moving = call, moving
        self.examples = [source.example(value) for value in values]
        self.symbols = symbols_in(self.examples)
        self.indices = [number for number in call.numbers if type(number) is int]
        self.is_static = [source.is_static(value) for value in values]
        # AOTAutograd detaches an operand that no gradient reaches, but only if it is no leaf.
        self.is_leaf = [
            at in callee.written and source.is_leaf(value) for at, value in enumerate(values)
        ]
        names = {
            symbol: sympy.Symbol(f"s{at}", integer=True) for at, symbol in enumerate(self.symbols)
        }

        def renamed(size: Any) -> object:
            expression = size if type(size) is int else size.node.expr.xreplace(names)
            return int(expression) if getattr(expression, "is_Integer", False) else expression

        prints = [fingerprint(value, renamed) for value in self.examples]
        for at in moving:
            prints[at] = (*prints[at][:-1], None)
        self.key = (len(names), *zip(prints, self.is_static, self.is_leaf, strict=True))
        # A size is passed only as the symbols that it is made of, or as itself if it has more.
        self.passed = [
            at
            for at, value in enumerate(self.examples)
            if isinstance(value, torch.Tensor)
            or (isinstance(value, torch.SymInt) and not value.node.expr.is_Atom)
        ]


@dataclass
class Function:
    """`guards` is a condition on its integers, or None if any will do."""

    run: Callable[..., Any]
    guards: str | None
    # The positions of the results that need a gradient, and that it goes on to use.
    inner_results: list[int]
    backward: BackwardBoundary | None

    def takes(self, integers: list[Any]) -> bool:
        """For a symbolic one, this installs the guards in its own environment."""
        return self.guards is None or bool(
            _evaluator().evaluate_guards_expression(self.guards, integers)
        )


_evaluator = functools.cache(ShapeEnv)


class _Compilation:
    def __init__(self, callee: Callee, operands: Operands, integers: list[Any]) -> None:
        self._callee, self._operands = callee, operands
        self._stand_ins = StandIns(self._size)
        self._integers = [self._new_symbol(at, value) for at, value in enumerate(integers)]
        self._emitter = callee.source.emitter(is_driver=False)
        self._inputs: list[Any] = []
        self._is_static: list[bool] = []
        self._inner_results: list[int] = []

    def _new_symbol(self, position: int, outer: Any) -> Any:
        shapes, source = self._stand_ins.shapes, private.LocalSource(f"size{position}")
        is_size = position < len(self._operands.symbols) and hint(outer) >= 2
        create = shapes.create_symbol if is_size else shapes.create_unspecified_symbol
        symbol = create(hint(outer), source, DimDynamic.DYNAMIC)
        if position >= len(self._operands.symbols):
            private.constrain_symbol(shapes, symbol, 0, private.int_oo)
        return shapes.create_symintnode(symbol, hint=hint(outer), source=source)

    def _size(self, outer: torch.SymInt) -> Any:
        own = (it.node.expr for it in self._integers)
        expression = outer.node.expr.xreplace(dict(zip(self._operands.symbols, own, strict=False)))
        return self._stand_ins.shapes.create_symintnode(expression, hint=hint(outer))

    def _placeholder(self, example: Any, is_static: bool = False) -> fx.Node:
        self._inputs.append(example)
        self._is_static.append(is_static)
        node = self._emitter.placeholder()
        node.meta["example_value"] = example
        return node

    def _add_inputs(self) -> None:
        operands, values = self._operands, self._emitter.values
        inputs, count = self._callee.graph.inputs, len(operands.symbols)
        integers = [self._placeholder(it) for it in self._integers]
        symbols = dict(zip(operands.symbols, integers, strict=False))
        offsets = dict(zip(operands.moving, self._integers[count:], strict=False))
        for at, (value, example) in enumerate(zip(inputs, operands.examples, strict=False)):
            if at in operands.passed:
                own = self._stand_ins.of(example, operands.is_leaf[at], offsets.get(at))
                values[value] = self._placeholder(own, operands.is_static[at])
            elif isinstance(example, torch.SymInt):
                values[value] = symbols.get(example.node.expr) or hint(example)
            else:
                values[value] = example
        indices = iter(integers[count + len(offsets) :])
        lifted = inputs[len(operands.examples) :]
        for value, number in zip(lifted, operands.call.numbers, strict=True):
            with self._stand_ins.mode:
                values[value] = (
                    next(indices)
                    if type(number) is int
                    else self._placeholder(torch.empty((), dtype=torch.float64, device="cpu"))
                )

    def _module(self) -> fx.GraphModule:
        emitter, graph, planned = self._emitter, self._callee.graph, self._callee.planned
        self._add_inputs()
        written = [graph.inputs[at] for at in planned.written_back]
        for value in written:
            given = emitter.values[value]
            emitter.values[value] = emitter.call(aten.clone.default, given)
            emitter.values[value].meta = dict(given.meta)
        emitter.add_in_scopes(graph.nodes)
        results = [emitter.value(value) for value in (*graph.outputs, *written)]
        for at in planned.detached_results:
            results[at] = emitter.call(aten.detach.default, results[at])
        trained = [at for at, it in self._promises.items() if it.requires_grad]
        self._inner_results = inner_results.find(results, trained)
        emitter.graph.output(tuple(results))
        module = emitter.module()
        private.mark_static_inputs(module, self._is_static)
        private.attach_hook_graphs(module)
        return module

    @functools.cached_property
    def _promises(self) -> dict[int, Promise]:
        source, planned, call = self._callee.source, self._callee.planned, self._operands.call
        written = [call.operands[at] for at in planned.written_back]
        outside = {*map(source.storage, call.operands)} - {*map(source.storage, written)}
        promises = {}
        for at, value in enumerate((*call.results, *written)):
            example, storage = source.example(value), source.storage(value)
            if is_plain_tensor(example):
                is_kept = at < len(call.results) and at not in planned.detached_results
                requires_grad = example.requires_grad if is_kept else None
                own = None if storage in outside else storage
                promises[at] = Promise.of(example, requires_grad, own)
        return promises

    def run(self, inner: Callable[..., Any]) -> Function:
        module, planned = self._module(), self._callee.planned
        uncompiled = _code_of(module)
        trains = any(it.requires_grad for it in self._promises.values())
        backward = BackwardBoundary(module.graph, self._emitter.storages()) if trains else None
        with private.own_tracing_context(self._stand_ins.mode):
            compiled = inner(module, self._inputs)
        guards = self._stand_ins.shapes.produce_guards_expression(self._integers)
        contract = Contract(
            planned.name,
            compiled,
            uncompiled,
            self._promises,
            self._operands.symbols,
            planned.separate_results,
            bool({*self._callee.written} - {*planned.written_back}),
        )
        return Function(contract.run, guards, self._inner_results, backward)


def _code_of(module: fx.GraphModule) -> Callable[..., Any]:
    """What it does now. A compiler may change its graph, but that gives it a new `forward`."""
    return functools.partial(type(module).forward, module)


def compile_body(
    callee: Callee, operands: Operands, integers: list[Any], inner: Callable[..., Any]
) -> Function:
    """`integers` are those of the call, with the program's own symbols."""
    return _Compilation(callee, operands, integers).run(inner)

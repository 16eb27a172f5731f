"""Compiles the functions of a folded program, and emits its root as the graph that calls them.

The driver is an FX graph that nothing compiles. Its code drops each value after its last use.
"""

import collections
from collections.abc import Hashable
from typing import Any

import sympy
import torch
from torch import fx

from refold import _core
from refold._compile import inner_results
from refold._compile.body import Callee, Function, Operands, compile_body, storage_offset
from refold._compile.boundary import copy_of
from refold._compile.inner import Inner
from refold._compile.table import TABLE
from refold._emit.emitter import Source
from refold._fx.examples import hint
from refold._fx.symbols import Symbols, Unsupported
from refold._report import recording
from refold._torch import private


def compile_functions(source: Source, inner: Inner, rest: Inner | None = None) -> fx.GraphModule:
    """`rest` takes the place of `inner` for what does not repeat."""
    with recording.phase("building"), inner.building_together():
        return _Driver(source, inner, rest or inner).build()


class _Driver:
    def __init__(self, source: Source, inner: Inner, rest: Inner) -> None:
        self._source, self._inner, self._rest = source, inner, rest
        self._root = source.graph(source.folding.root)
        self._emitter = source.emitter(is_driver=True)
        self._calls = [node for node in self._root.nodes if type(node) is _core.BodyCall]
        self._callees = {it: Callee(source, it) for it in {call.body for call in self._calls}}
        self._moving = self._find_moving_operands()
        self._symbols = Symbols({value: source.example(value) for value in self._root.inputs})
        self._input_storages = {*map(source.storage, self._root.inputs)} - {None}
        self._leaving = set(private.tree_leaves(self._root.outputs))
        self._seen_storages = {None, *self._input_storages} | {
            source.storage(it) for call in self._calls for it in call.results if it in self._leaving
        }
        self._sizes: dict[sympy.Symbol, fx.Node] = {}
        self._local: dict[Hashable, list[Function]] = {}
        self._parts: dict[int, recording.TimedPart] = {}
        self._compiled = 0

    def _find_moving_operands(self) -> dict[int, list[int]]:
        """For each body, the operands whose storage offset is not the same in all its calls."""
        offsets = collections.defaultdict(list)
        for call in self._calls:
            examples = map(self._source.example, call.operands)
            offsets[call.body].append(tuple(map(storage_offset, examples)))
        return {
            body: [at for at, own in enumerate(zip(*rows, strict=True)) if len({*own}) > 1]
            for body, rows in offsets.items()
        }

    def build(self) -> fx.GraphModule:
        emitter = self._emitter
        emitter.add_inputs(self._root.inputs)
        emitter.add_nodes(self._root.nodes, self._add_call)
        emitter.add_output(self._root.outputs)
        calls = len(self._calls)
        _core.log(f"{calls} calls of functions, of which {self._compiled} had to be compiled")
        # Reading a buffer of a module is slow, and the names of Dynamo's may hold dots.
        holder = torch.nn.Module()
        for position, node in enumerate(emitter.graph.find_nodes(op="get_attr")):
            stored, node.target = emitter.attributes[node.target], f"constant_{position}"
            setattr(holder, node.target, stored)
        return fx.GraphModule(holder, emitter.graph, "Driver")

    def _size(self, symbol: sympy.Symbol) -> fx.Node:
        if symbol not in self._sizes:
            value, dimension, _ = self._symbols.source(symbol)
            given = self._emitter.values[value]
            self._sizes[symbol] = (
                given
                if dimension is None
                else self._emitter.add(
                    "call_method", "size", (given, dimension), name="refold_size"
                )
            )
        return self._sizes[symbol]

    def _number(self, value: float) -> fx.Node:
        with private.without_fake_mode(), torch.inference_mode(False):
            tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
        return self._emitter.attribute(f"refold_number_{len(self._emitter.attributes)}", tensor)

    def _arguments(self, callee: Callee, operands: Operands) -> list[Any]:
        emitter, call = self._emitter, operands.call
        given = {at: emitter.values[call.operands[at]] for at in operands.passed}
        for at in callee.planned.copied_operands:
            given[at] = emitter.call(copy_of, given[at], name="refold_copy")
        offsets = [
            emitter.add("call_method", "storage_offset", [given[at]], name="refold_offset")
            for at in operands.moving
        ]
        floats = [self._number(it) for it in call.numbers if type(it) is float]
        sizes = map(self._size, operands.symbols)
        return [*sizes, *offsets, *operands.indices, *given.values(), *floats]

    def _internal(self, call: _core.BodyCall, arguments: list[Any]) -> int:
        """A bit for each argument whose memory neither enters nor leaves the program."""
        values, storage = self._emitter.values, self._source.storage
        own = {id(values[it]) for it in call.operands if storage(it) not in self._seen_storages}
        return sum(1 << at for at, argument in enumerate(arguments) if id(argument) in own)

    def _add_call(self, call: _core.BodyCall) -> None:
        emitter, callee = self._emitter, self._callees[call.body]
        operands = Operands(callee, call, self._moving[call.body])
        function = self._function(callee, operands)
        self._parts[id(function)].runs.append(call.run)
        arguments = self._arguments(callee, operands)
        made = emitter.call(function.run, *arguments, name="refold_call")
        if function.backward is not None:
            internal = self._internal(call, arguments)
            emitter.call(
                function.backward.add_hooks, made, internal, *arguments, name="refold_hook"
            )
        for at, value in enumerate(call.results):
            emitter.values[value] = emitter.item(made, at)
        inner = [call.results[at] for at in function.inner_results]
        if leaving := [emitter.values[it] for it in inner if it in self._leaving]:
            emitter.call(inner_results.refuse_questions, *leaving, name="refold_watch")
        for at, operand in enumerate(callee.planned.written_back, len(call.results)):
            value, new = call.operands[operand], emitter.item(made, at)
            if self._source.storage(value) in self._input_storages:
                emitter.add(
                    "call_method", "copy_", (emitter.values[value], new), name="refold_write"
                )
            else:
                emitter.values[value] = new

    def _function(self, callee: Callee, operands: Operands) -> Function:
        """One whose guards hold for this call. They are installed, so they hold for later ones."""
        inner, name = self._inner if callee.repeats else self._rest, callee.planned.name
        key = (callee.key, operands.key, inner.conditions)
        variants = self._local.setdefault(key, []) if callee.is_local else TABLE.variants(key)
        integers = [
            *(self._symbols.source(symbol)[2] for symbol in operands.symbols),
            *(operands.examples[at].storage_offset() for at in operands.moving),
            *operands.indices,
        ]
        hints = list(map(hint, integers))
        function = next((it for it in variants if it.takes(hints)), None)
        if function is None:
            if variants:
                recording.note_recompile(
                    f"{name}: the sizes {hints} fail the guard {variants[-1].guards}"
                )
            function = self._compile(callee, operands, integers, inner)
            variants.append(function)
        if id(function) not in self._parts:
            self._parts[id(function)] = recording.add_part(recording.TimedPart(name))
        if not function.takes(integers):
            raise Unsupported(
                f"a function's guards do not hold for its own call: {function.guards}"
            )
        return function

    def _compile(
        self, callee: Callee, operands: Operands, integers: list[Any], inner: Inner
    ) -> Function:
        part = recording.add_part(recording.TimedPart(callee.planned.name))

        def timed(module: fx.GraphModule, inputs: list[Any]) -> Any:
            with recording.compiling(part, module):
                return inner(module, inputs)

        function = compile_body(callee, operands, integers, timed)
        self._parts[id(function)] = part
        self._compiled += 1
        return function

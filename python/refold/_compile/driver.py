"""Compiles a plan as functions, and builds the graph that calls them.

The driver is an FX graph that nothing compiles. Its code drops each value after its last use.
"""

import operator
from collections.abc import Hashable
from typing import Any

import sympy
import torch
from torch import fx

from refold import _core
from refold._compile.body import Body, Function, Operands, compile_body, relaid
from refold._compile.inner import Inner
from refold._compile.table import TABLE
from refold._fx.copier import Copier
from refold._fx.describe import Description
from refold._fx.examples import hint, is_plain_tensor
from refold._fx.symbols import Symbols, Unsupported
from refold._report import recording
from refold._torch import private


def _require_plain(node: fx.Node, value: Any) -> None:
    """A function can only be given new examples of tensors and integers."""
    is_plain = is_plain_tensor(value) or isinstance(value, torch.SymInt | int)
    if not (is_plain or (private.is_wrapper_subclass(value) and not value.is_nested)):
        raise Unsupported(f"its input {node.name} is a {type(value).__name__}")


def require_plain_inputs(module: fx.GraphModule, inputs: list[Any]) -> None:
    """Dynamo's example is a plain tensor for a subclass that only has `__torch_function__`."""
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        _require_plain(node, given)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return relaid(tensor, tensor.stride())


def separated(results: Any, positions: list[int], *operands: Any) -> list[Any]:
    """The results, with a copy of each at `positions` that shares its memory with anything."""
    results = list(results)
    others = [it for at, it in enumerate(results) if at not in positions]
    taken = {private.storage_key(it) for it in (*operands, *others) if is_plain_tensor(it)}
    for at in positions:
        if private.storage_key(results[at]) in taken:
            results[at] = copy_of(results[at])
        taken.add(private.storage_key(results[at]))
    return results


def compile_functions(
    described: Description, plan: _core.Plan, inner: Inner, rest: Inner | None = None
) -> Any:
    """`rest` takes the place of `inner` for what does not repeat."""
    recording.note_module(described.root.module)
    with recording.phase("building"), inner.building_together():
        return _Driver(described, inner, rest or inner).build(plan).forward


class _Driver:
    def __init__(self, described: Description, inner: Inner, rest: Inner) -> None:
        self._source, self._inner, self._rest = described.root, inner, rest
        self._copier = Copier(self._source, ("example_value", "val", "grapharg"))
        self._symbols = Symbols(self._source)
        self._input_storages = self._source.storages(self._source.inputs)
        self._sizes: dict[sympy.Symbol, fx.Node] = {}
        self._local: dict[Hashable, list[Function]] = {}
        self._parts: dict[int, recording.Part] = {}
        self._compiled = self._calls = 0

    def build(self, plan: _core.Plan) -> fx.GraphModule:
        source, copier, graphs = self._source, self._copier, plan.graphs
        if any(call.node.op == "call_module" for call in source.calls):
            raise Unsupported("it calls a module that Dynamo has not traced")
        for value in (source.values[number] for number in source.inputs):
            _require_plain(value.node, value.example)
        copier.copy_inputs()
        bodies = [Body(source, planned) for planned in graphs[:-1]]
        self._repeated = set(bodies)
        steps: list[tuple[Any, Body | None, list[float]]] = [
            (call, bodies[call.body], call.numbers) for call in graphs[-1].calls
        ]
        for piece in plan.pieces:
            body = None if piece.runs_in_driver else Body(source, piece.graph)
            steps.append((piece.graph.run, body, []))
        for run, body, numbers in sorted(steps, key=lambda step: step[0].begin):
            if body is not None:
                self._add_call(run, body, numbers)
                continue
            for position in range(run.begin, run.end):
                if not source.calls[position].is_scope_marker:
                    copier.copy_call(position)
        copier.copy_output()
        _core.log(f"{self._calls} calls of functions, of which {self._compiled} had to be compiled")
        return self._module()

    def _module(self) -> fx.GraphModule:
        # Reading a buffer of a module is slow, and the names of Dynamo's may hold dots.
        holder = torch.nn.Module()
        for position, node in enumerate(self._copier.graph.find_nodes(op="get_attr")):
            stored, node.target = self._copier.attributes[node.target], f"constant_{position}"
            setattr(holder, node.target, stored)
        return fx.GraphModule(holder, self._copier.graph, "Driver")

    def _size(self, symbol: sympy.Symbol) -> fx.Node:
        if symbol not in self._sizes:
            number, dimension, _ = self._symbols.source(symbol)
            given = self._copier.env[number]
            self._sizes[symbol] = (
                given
                if dimension is None
                else self._copier.add("call_method", "size", (given, dimension), name="refold_size")
            )
        return self._sizes[symbol]

    def _number(self, value: float) -> fx.Node:
        with private.without_fake_mode(), torch.inference_mode(False):
            tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
        return self._copier.attribute(f"refold_number_{len(self._copier.attributes)}", tensor)

    def _add_call(self, run: _core.Run, body: Body, numbers: list[float]) -> None:
        copier, given = self._copier, run.operands
        operands = Operands(body, given)
        arguments = [self._size(symbol) for symbol in operands.symbols]
        for at in operands.passed:
            arguments.append(copier.env[given[at]])
            if at in body.planned.copied_operands:
                arguments[-1] = copier.add(
                    "call_function", copy_of, arguments[-1:], name="refold_copy"
                )
        arguments += map(self._number, numbers)
        function = self._function(
            body, operands, [*run.results, *(given[at] for at in body.planned.written_back)]
        )
        self._parts[id(function)].runs.append((run.begin, run.end))
        made = copier.add("call_function", function.run, arguments, name="refold_call")
        if body.planned.separate_results:
            checked = (made, body.planned.separate_results, *arguments)
            made = copier.add("call_function", separated, checked, name="refold_results")
        for at, number in enumerate(run.results):
            copier.env[number] = copier.add(
                "call_function", operator.getitem, (made, at), name="refold_item"
            )
        for at, operand in enumerate(body.planned.written_back, len(run.results)):
            new = copier.add("call_function", operator.getitem, (made, at), name="refold_item")
            if self._source.values[given[operand]].storage in self._input_storages:
                copier.add(
                    "call_method", "copy_", (copier.env[given[operand]], new), name="refold_write"
                )
            else:
                copier.env[given[operand]] = new
        self._calls += 1

    def _function(self, body: Body, operands: Operands, results: list[int]) -> Function:
        """One whose guards hold for this call. They are installed, so they hold for later ones."""
        examples = [self._source.values[number].example for number in results]
        inner = self._inner if body in self._repeated else self._rest
        key = (body.structure, operands.key, inner.conditions)
        variants = self._local.setdefault(key, []) if body.is_local else TABLE.variants(key)
        sizes = [self._symbols.source(symbol)[2] for symbol in operands.symbols]

        def holds(function: Function, values: list[Any]) -> bool:
            return function.guards is None or bool(
                sizes[0].node.shape_env.evaluate_guards_expression(function.guards, values)
            )

        hints = list(map(hint, sizes))
        function = next((it for it in variants if holds(it, hints)), None)
        if function is None:
            if variants:
                recording.note_recompile(
                    f"{body.planned.name}: the sizes {hints} fail the guard {variants[-1].guards}"
                )
            function = self._compile(body, operands, sizes, examples, inner)
            variants.append(function)
        if id(function) not in self._parts:
            self._parts[id(function)] = recording.add_part(recording.Part(body.planned.name))
        if not holds(function, sizes):
            raise Unsupported(
                f"a function's guards do not hold for its own call: {function.guards}"
            )
        return function

    def _compile(
        self,
        body: Body,
        operands: Operands,
        sizes: list[torch.SymInt],
        examples: list[Any],
        inner: Inner,
    ) -> Function:
        part = recording.add_part(recording.Part(body.planned.name))

        def timed(module: fx.GraphModule, inputs: list[Any]) -> Any:
            with recording.compiling(part, module):
                return inner(module, inputs)

        function = compile_body(body, operands, sizes, examples, timed)
        self._parts[id(function)] = part
        self._compiled += 1
        return function

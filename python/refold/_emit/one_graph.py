"""Applies a plan to an FX graph: each call becomes an `invoke_subgraph` node."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from refold import _core
from refold._emit import copies
from refold._fx.arguments import DERIVED, LABELS
from refold._fx.copier import Copier
from refold._fx.describe import Description
from refold._fx.described import DescribedGraph
from refold._fx.symbols import Symbols
from refold._torch import private

_NUMBER = {"dtype": torch.float64, "device": torch.device("cpu")}


def apply(
    described: Description, plan: _core.Plan, identifier: Callable[[], str], for_compiler: bool
) -> fx.GraphModule:
    """A new module that shares the weights of the described one. `identifier` names each body.

    A graph `for_compiler` is traced again at once. A stale `requires_grad` in a body's examples
    would break that, and each symbol of a body must be one of its operands.
    """
    return _Applier(described, plan.graphs, identifier, for_compiler).build(-1)


def _sites(graph: DescribedGraph, begin: int, end: int) -> list[copies.Site]:
    """Those of a run of calls, and of the graphs that they take."""
    sites = []
    for call in graph.calls[begin:end]:
        sites.append(copies.site_of(call.node))
        for inner in (graph.inner[n] for n in call.node.all_input_nodes if n in graph.inner):
            sites += _sites(inner, 0, len(inner.calls))
    return sites


class _Applier:
    def __init__(
        self,
        described: Description,
        graphs: list[_core.PlannedGraph],
        identifier: Callable[[], str],
        for_compiler: bool,
    ) -> None:
        self.described, self.graphs, self.identifier = described, graphs, identifier
        self.symbols = Symbols(described.root) if for_compiler else None

    def build(self, number: int) -> fx.GraphModule:
        planned = self.graphs[number]
        is_body = planned.run is not None
        dropped = DERIVED if is_body and self.symbols is not None else ()
        return _GraphBuilder(self, planned, dropped).build()

    def carriers(self, source: DescribedGraph, operands: list[int]) -> list[int]:
        """Inputs for the symbols that the operands have only inside larger expressions."""
        if self.symbols is None:
            return []
        return self.symbols.hidden_in([source.values[number].example for number in operands])


class _GraphBuilder:
    def __init__(
        self, applier: _Applier, planned: _core.PlannedGraph, dropped: Collection[str]
    ) -> None:
        self._applier, self._planned = applier, planned
        self._source = applier.described.graphs[planned.source]
        self._copier = Copier(self._source, dropped)
        # PyTorch cannot decompose a body with two parents, so each graph has its own.
        self._bodies: dict[int, tuple[str, fx.GraphModule]] = {}

    def build(self) -> fx.GraphModule:
        planned, source, copier = self._planned, self._source, self._copier
        run, numbers = planned.run, {}
        if run is None:
            copier.copy_inputs()
        else:
            for number in [*run.operands, *self._applier.carriers(source, run.operands)]:
                value = source.values[number]
                placeholder = self._input(copier.example_meta(value.node, value.example))
                copier.env.setdefault(number, placeholder)
            numbers = {
                place.node: self._input(self._number_meta(place.node)) for place in planned.lifted
            }
        calls = {call.begin: call for call in planned.calls}
        replaced: dict[int, list[int]] = {}
        for place, number in planned.replaced:
            replaced.setdefault(place.node, []).append(number)

        position, end = (0, len(source.calls)) if run is None else (run.begin, run.end)
        while position < end:
            if position in calls:
                self._add_call(calls[position])
                position = calls[position].end
                continue
            if position in replaced:
                self._copy_with_graphs(position, replaced[position])
            else:
                copier.copy_call(position, numbers.get(position))
            position += 1

        if run is not None:
            copier.graph.output(tuple(map(copier.result, run.results)))
            return copier.module()
        copier.copy_output()
        return private.with_graph(source.module, copier.graph, self._children())

    def _children(self) -> dict[str, Any]:
        """Those of the source, without the graphs that nothing calls any more, and the new ones."""
        used = self._copier.attributes
        graphs = {node.target for node in self._source.inner if isinstance(node, fx.Node)}
        kept = {
            name: child
            for name, child in private.children(self._source.module).items()
            if name not in graphs or name in used
        }
        return kept | dict(self._bodies.values())

    def _input(self, meta: dict[str, Any]) -> fx.Node:
        name = f"refold_operand_{len(self._copier.graph.nodes)}"
        placeholder = self._copier.add("placeholder", name, name=name)
        placeholder.meta = meta
        return placeholder

    def _number_meta(self, position: int) -> dict[str, Any]:
        call = self._source.calls[position]
        beside = self._source.values[call.results[0]].example
        with getattr(beside, "fake_mode", None) or private.FakeTensorMode():
            return self._copier.example_meta(call.node, torch.empty((), **_NUMBER))

    def _body(self, number: int) -> fx.Node:
        if number not in self._bodies:
            name = self._applier.identifier()
            while hasattr(self._source.module, name):
                name = self._applier.identifier()
            self._bodies[number] = (name, self._applier.build(number))
        return self._copier.attribute(*self._bodies[number])

    def _copy_with_graphs(self, position: int, numbers: list[int]) -> None:
        by_source = {self._applier.graphs[number].source: number for number in numbers}
        is_marked = self._applier.graphs[numbers[0]].is_marked

        def replacement(used: fx.Node) -> fx.Node | None:
            inner = self._source.inner.get(used)
            if inner is None or not (is_marked or inner.number in by_source):
                return None
            return self._body(numbers[0] if is_marked else by_source[inner.number])

        made = self._copier.copy_call(position, inner=replacement)
        if is_marked:
            made.update_arg(1, self._bodies[numbers[0]][0])

    def _add_call(self, call: _core.PlannedCall) -> None:
        source, copier, body = self._source, self._copier, self._applier.graphs[call.body]
        last = source.calls[call.end - 1].node
        labels = {key: last.meta[key] for key in (*LABELS, "custom") if key in last.meta}
        passed = [*call.operands, *self._applier.carriers(source, call.operands)]
        operands = [copier.env[number] for number in passed]
        for at in body.copied_operands:
            operands[at] = copier.add("call_method", "clone", [operands[at]], name="refold_copy")
        for number, place in zip(call.numbers, body.lifted, strict=True):
            made = copier.add(
                "call_function",
                torch.ops.aten.scalar_tensor.default,
                [number],
                _NUMBER,
                "refold_number",
            )
            made.meta = labels | self._number_meta(place.node)
            operands.append(made)

        called = self._body(call.body)
        args = (called, called.target, *operands)
        made = copier.add("call_function", private.invoke_subgraph, args, name="refold_call")
        values = [source.values[number] for number in call.results]
        examples = tuple(value.example for value in values)
        made.meta = labels | copier.example_meta(values[0].node, examples)
        if body.run and self._applier.symbols is None and "nn_module_stack" in labels:
            first = self._applier.described.graphs[body.source]
            sites = (
                _sites(first, body.run.begin, body.run.end),
                _sites(source, call.begin, call.end),
            )
            made.meta["custom"] = {**labels.get("custom", {}), copies.KEY: copies.record(*sites)}
        for at, (number, value) in enumerate(zip(call.results, values, strict=True)):
            name = "refold_item" if value.reader is None else value.reader.name
            item = copier.add("call_function", operator.getitem, (made, at), name=name)
            if value.reader is not None:
                item.name = name
            item.meta = labels | copier.example_meta(value.node, value.example)
            copier.env[number] = item

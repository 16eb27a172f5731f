"""One FX graph for a program that came from FX, in which each call is an `invoke_subgraph` node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from refold import _core
from refold._emit.copier import CopiedNode, Copier, read_folded
from refold._fx import copies
from refold._fx.arguments import DERIVED, LABELS
from refold._fx.describe import DescribedProgram
from refold._fx.described import DescribedGraph
from refold._fx.symbols import Symbols
from refold._torch import private

_NUMBER: dict[str, Any] = {"dtype": torch.float64, "device": torch.device("cpu")}


def folded_module(
    described: DescribedProgram, identifier: Callable[[], str], for_compiler: bool
) -> fx.GraphModule:
    """A new module that shares the weights of the described one. `identifier` names each body.

    A graph `for_compiler` is traced again at once. A stale `requires_grad` in a body's examples
    would break that, and each symbol of a body must be one of its operands.
    """
    root = described.root
    inputs = {number: root.values[number].example for number in root.inputs}
    symbols = Symbols(inputs) if for_compiler else None
    return _InvokingCopier(described, described.folding.root, identifier, symbols).build()


def _sites(graph: DescribedGraph, begin: int, end: int) -> list[copies.Site]:
    """Those of a run of calls, and of the graphs that they take."""
    sites = []
    for call in graph.calls[begin:end]:
        sites.append(copies.site_of(call.node))
        for inner in (graph.inner[n] for n in call.node.all_input_nodes if n in graph.inner):
            sites += _sites(inner, 0, len(inner.calls))
    return sites


class _InvokingCopier(Copier):
    def __init__(
        self,
        described: DescribedProgram,
        number: int,
        identifier: Callable[[], str],
        symbols: Symbols | None,
    ) -> None:
        self._described, self._identifier, self._symbols = described, identifier, symbols
        self._folded, self._planned = read_folded(described, number), self._plan_of(number)
        dropped = DERIVED if self._planned.run and symbols is not None else ()
        super().__init__(described.graphs[self._planned.source], dropped)
        # PyTorch cannot decompose a body with two parents, so each graph has its own.
        self._bodies: dict[int, tuple[str, fx.GraphModule]] = {}

    def _plan_of(self, number: int) -> _core.PlannedGraph:
        planned = self._described.folding.planned(number)
        assert planned is not None
        return planned

    def _with_carriers(self, operands: list[int]) -> list[int]:
        """With inputs for the symbols that the operands have only inside larger expressions."""
        if self._symbols is None:
            return operands
        return operands + self._symbols.hidden_in(
            [self.source.values[at].example for at in operands]
        )

    def build(self) -> fx.GraphModule:
        inputs, nodes, outputs = self._folded
        if self._planned.run is None:
            self.add_inputs(inputs)
            self.add_nodes(nodes, self._add_call)
            self.add_output(outputs)
            return private.with_graph(self.source.module, self.graph, self._children())
        for number in self._with_carriers([it for it in inputs if it >= 0]):
            value = self.source.values[number]
            self.values.setdefault(
                number, self._input(self.example_meta(value.node, value.example))
            )
        for node in nodes:
            if type(node) is CopiedNode and node.lifted is not None:
                self.values[node.lifted] = self._input(self._number_meta(node.call.results[0]))
        self.add_nodes(nodes, self._add_call)
        self.graph.output(tuple(map(self.value, outputs)))
        return self.module()

    def _children(self) -> dict[str, Any]:
        """Those of the source, without the graphs that nothing calls any more, and the new ones."""
        used = self.attributes
        graphs = {node.target for node in self.source.inner if isinstance(node, fx.Node)}
        kept = {
            name: child
            for name, child in private.children(self.source.module).items()
            if name not in graphs or name in used
        }
        return kept | dict(self._bodies.values())

    def _input(self, meta: dict[str, Any]) -> fx.Node:
        placeholder = self.placeholder(f"refold_operand_{len(self.graph.nodes)}")
        placeholder.meta = meta
        return placeholder

    def _number_meta(self, beside: int) -> dict[str, Any]:
        value = self.source.values[beside]
        with getattr(value.example, "fake_mode", None) or private.FakeTensorMode():
            return self.example_meta(value.node, torch.empty((), **_NUMBER))

    def _body(self, number: int) -> fx.Node:
        if number not in self._bodies:
            name = self._identifier()
            while hasattr(self.source.module, name):
                name = self._identifier()
            body = _InvokingCopier(self._described, number, self._identifier, self._symbols)
            self._bodies[number] = (name, body.build())
        return self.attribute(*self._bodies[number])

    def add_node(self, node: CopiedNode) -> None:
        planned = {at: it for at in node.graphs if (it := self._described.folding.planned(at))}
        by_source = {it.source: at for at, it in planned.items()}
        marked = next((at for at, it in planned.items() if it.is_marked), None)

        def replacement(used: fx.Node) -> fx.Node | None:
            if used not in self.source.inner:
                return None
            number = by_source.get(self.source.inner[used].number) if marked is None else marked
            return None if number is None else self._body(number)

        made = self.copy_call(node.call, node.lifted, replacement)
        if marked is not None:
            made.update_arg(1, self._bodies[marked][0])

    def _add_call(self, call: _core.BodyCall) -> None:
        source, body = self.source, self._plan_of(call.body)
        last = source.calls[call.run[1] - 1].node
        labels = {key: last.meta[key] for key in (*LABELS, "custom") if key in last.meta}
        operands = [self.values[number] for number in self._with_carriers(call.operands)]
        for at in body.copied_operands:
            operands[at] = self.add("call_method", "clone", [operands[at]], name="refold_copy")
        for number in call.numbers:
            scalar_tensor = torch.ops.aten.scalar_tensor.default
            operands.append(
                self.add("call_function", scalar_tensor, [number], _NUMBER, "refold_number")
            )
            operands[-1].meta = labels | self._number_meta(call.results[0])

        called = self._body(call.body)
        made = self.call(
            private.invoke_subgraph, called, called.target, *operands, name="refold_call"
        )
        values = [source.values[number] for number in call.results]
        examples = tuple(value.example for value in values)
        made.meta = labels | self.example_meta(values[0].node, examples)
        if body.run and self._symbols is None and "nn_module_stack" in labels:
            first = _sites(self._described.graphs[body.source], *body.run)
            record = copies.record(first, _sites(source, *call.run))
            made.meta["custom"] = {**labels.get("custom", {}), copies.KEY: record}
        for at, (number, value) in enumerate(zip(call.results, values, strict=True)):
            name = "refold_item" if value.reader is None else value.reader.name
            item = self.values[number] = self.item(made, at, name)
            if value.reader is not None:
                item.name = name
            item.meta = labels | self.example_meta(value.node, value.example)

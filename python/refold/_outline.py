"""Rewrites an FX graph in place, so that each region becomes an `invoke_subgraph` call."""

import operator
from collections.abc import Collection, Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph

from refold import _core
from refold._describe import Description, Value
from refold._values import expressions

_LABELS = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")
_EXAMPLES = ("val", "example_value")


def _holder(graph: fx.Graph, value: Value) -> fx.Node:
    """The node that holds the value now."""
    if not value.readers:
        with graph.inserting_after(value.node):
            value.readers.append(graph.call_function(operator.getitem, (value.node, value.index)))
        value.readers[0].meta = {key: value.example for key in _EXAMPLES if key in value.node.meta}
    return value.readers[0]


class Outliner:
    """With `keeps_examples`, bodies keep the recorded values that an `ExportedProgram` needs."""

    def __init__(
        self,
        module: fx.GraphModule,
        described: Description,
        names: Iterator[str],
        keeps_examples: bool,
    ) -> None:
        self._module, self._graph, self._described = module, module.graph, described
        self._names, self._keeps_examples = names, keeps_examples
        self._symbols = {
            value.example.node.expr: number
            for number, value in enumerate(described.values)
            if value.node.op == "placeholder" and isinstance(value.example, torch.SymInt)
        }

    def outline(self, calls: list[_core.Call], cloned: Collection[int] = ()) -> None:
        """`cloned` has the positions of the operands that are passed as copies."""
        carriers = self._symbol_carriers(calls[0])
        if carriers is None:
            first = self._described.nodes[calls[0].nodes[0]].name
            _core.log(f"the region from {first} stays unfolded: no input gives one of its symbols")
            return
        name = next(name for name in self._names if not hasattr(self._module, name))
        self._module.add_module(name, self._body(calls[0], carriers))
        for call in calls:
            self._replace(call, carriers, name, cloned)

    def _symbol_carriers(self, call: _core.Call) -> list[int] | None:
        """Inputs to pass for the symbols that the operands have only inside larger expressions."""
        if self._keeps_examples:
            return []
        examples = [self._described.values[number].example for number in call.operands]
        sizes = [size for value in examples for size in expressions(value)]
        offsets = {
            value.storage_offset().node.expr
            for value in examples
            if isinstance(value, torch.Tensor) and isinstance(value.storage_offset(), torch.SymInt)
        }
        plain = {size for size in sizes if isinstance(size, sympy.Symbol)} - offsets
        missing = sorted(
            {symbol for size in sizes for symbol in size.free_symbols} - plain, key=str
        )
        carriers = [self._symbols.get(symbol) for symbol in missing]
        return (
            None
            if None in carriers
            else [
                number for number in carriers if number is not None and number not in call.operands
            ]
        )

    def _moved_nodes(self, call: _core.Call) -> list[fx.Node]:
        moved = []
        for number in call.nodes:
            node = self._described.nodes[number]
            moved += [node] if node in self._described.numbers else [node, *node.users]
        return moved

    def _meta(self, node: fx.Node) -> dict[str, Any]:
        # A stale `requires_grad` in an example would break the backward pass.
        return (
            dict(node.meta)
            if self._keeps_examples
            else {key: node.meta[key] for key in _LABELS if key in node.meta}
        )

    def _body(self, call: _core.Call, carriers: list[int]) -> fx.GraphModule:
        values, body = self._described.values, fx.Graph()
        results = [_holder(self._graph, values[number]) for number in call.results]
        copies: dict[fx.Node, fx.Node] = {}
        for position, number in enumerate([*call.operands, *carriers]):
            placeholder = body.placeholder(f"arg{position}")
            if self._keeps_examples:
                placeholder.meta["val"] = values[number].example
            copies.update(dict.fromkeys(values[number].readers, placeholder))
        for node in self._moved_nodes(call):
            copies[node] = body.node_copy(node, copies.__getitem__)
            copies[node].meta = self._meta(node)
        body.output(tuple(copies[result] for result in results))
        return fx.GraphModule(torch.nn.Module(), body)

    def _replace(
        self, call: _core.Call, carriers: list[int], name: str, cloned: Collection[int]
    ) -> None:
        graph, values = self._graph, self._described.values
        moved = self._moved_nodes(call)
        last = self._described.nodes[call.nodes[-1]]
        keys = [key for key in _EXAMPLES if key in values[call.results[0]].node.meta]
        labels = {key: last.meta[key] for key in _LABELS if key in last.meta}
        operands = [min(values[number].readers) for number in [*call.operands, *carriers]]
        with graph.inserting_before(last):
            for position in sorted(cloned):
                operands[position] = graph.call_method("clone", (operands[position],))
            body = graph.get_attr(name)
            made = graph.call_function(invoke_subgraph, (body, name, *operands))
            items = [
                graph.call_function(operator.getitem, (made, i)) for i in range(len(call.results))
            ]
        made.meta = labels | dict.fromkeys(
            keys, tuple(values[number].example for number in call.results)
        )
        for item, number in zip(items, call.results, strict=True):
            item.meta = labels | dict.fromkeys(keys, values[number].example)
            for reader in values[number].readers:
                reader.replace_all_uses_with(item)
                # An export's signature names its outputs.
                item.name = reader.name
            values[number].readers = [item]
        for node in reversed(moved):
            graph.erase_node(node)

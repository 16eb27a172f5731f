"""Builds a new FX graph from nodes of a described one."""

import operator
from collections.abc import Callable, Collection
from typing import Any

from torch import fx

from refold._fx.described import DescribedGraph
from refold._torch import private


class Copier:
    """`env` has what stands for each of the source's values. Nodes lose the `dropped` keys of their
    `meta`. With `renames`, nothing in the new graph depends on the source's names."""

    def __init__(
        self, source: DescribedGraph, dropped: Collection[str] = (), renames: bool = False
    ) -> None:
        self.source, self.graph = source, fx.Graph()
        self.env: dict[int, Any] = {}
        self.attributes: dict[str, Any] = {}
        self._dropped, self._renames = dropped, renames
        self._shared: dict[fx.Node, fx.Node] = {}

    def add(
        self, op: str, target: Any, args: Any = (), kwargs: Any = None, name: str = "v"
    ) -> fx.Node:
        return self.graph.create_node(op, target, tuple(args), kwargs, name=name)

    def placeholder(self) -> fx.Node:
        name = f"arg{len(self.graph.nodes)}"
        return self.add("placeholder", name, name=name)

    def attribute(self, name: str, value: Any) -> fx.Node:
        self.attributes[name] = value
        return self.add("get_attr", name, name=name)

    def take_over(self, made: fx.Node, original: fx.Node) -> fx.Node:
        """Gives a new node the name and the `meta` of the one that it stands for."""
        made.meta = {key: it for key, it in original.meta.items() if key not in self._dropped}
        if not self._renames:
            # An export's signature knows it by this name, even if FX would have chosen another.
            made.name = original.name
        return made

    def like(
        self, original: fx.Node, op: str, target: Any, args: Any, kwargs: Any = None
    ) -> fx.Node:
        made = self.add(op, target, args, kwargs, "v" if self._renames else original.name)
        made.type = None if self._renames else original.type
        return self.take_over(made, original)

    def translate(self, node: fx.Node) -> Any:
        if node in self.source.numbers:
            return self.env[self.source.numbers[node]]
        # It gives a graph or a constant, so it is made wherever it is first needed.
        if node not in self._shared:
            self._shared[node] = self._copy(node, self.translate)
        return self._shared[node]

    def _copy(self, node: fx.Node, translate: Callable[[fx.Node], Any]) -> fx.Node:
        target = node.target
        if node.op in ("get_attr", "call_module"):
            stored = operator.attrgetter(target)(self.source.module)
            if self._renames:
                target = f"attribute_{len(self.attributes)}"
                if node in self.source.inner:
                    stored = self._renamed(self.source.inner[node])
            self.attributes[target] = stored
        return self.like(
            node, node.op, target, *fx.node.map_arg((node.args, node.kwargs), translate)
        )

    def _renamed(self, inner: DescribedGraph) -> fx.GraphModule:
        copier = Copier(inner, self._dropped, renames=True)
        for number in inner.inputs:
            copier.env[number] = copier.take_over(copier.placeholder(), inner.values[number].node)
        for position in range(len(inner.calls)):
            copier.copy_call(position)
        copier.copy_output()
        module = copier.module()
        module.meta.update(inner.module.meta)
        return module

    def copy_inputs(self) -> None:
        for number in self.source.inputs:
            node = self.source.values[number].node
            self.env[number] = self._copy(node, self.translate)
            private.copy_input_source(node, self.env[number])

    def copy_call(
        self,
        position: int,
        number: fx.Node | None = None,
        inner: Callable[[fx.Node], fx.Node | None] = lambda _: None,
    ) -> fx.Node:
        """`number` takes the place of the call's own, and `inner` may replace its graphs."""
        call = self.source.calls[position]
        if number is None:
            made = self._copy(call.node, lambda used: inner(used) or self.translate(used))
        else:
            assert call.with_number is not None
            aten, tensor = call.with_number
            made = self.like(call.node, "call_function", aten, (self.translate(tensor), number))
        for result in call.results:
            value = self.source.values[result]
            if value.index is None:
                self.env[result] = made
            elif value.reader is not None:
                args = (made, value.index)
                self.env[result] = self.like(value.reader, "call_function", operator.getitem, args)
            else:
                self._shared[call.node] = made
        return made

    def result(self, number: int) -> Any:
        """Also for an item of a tuple that only another copy of these nodes takes."""
        if number not in self.env:
            value = self.source.values[number]
            args = (self._shared[value.node], value.index)
            self.env[number] = self.add("call_function", operator.getitem, args, name="refold_item")
            self.env[number].meta = self.example_meta(value.node, value.example)
        return self.env[number]

    def example_meta(self, original: fx.Node, example: Any) -> dict[str, Any]:
        kept = (key for key in ("val", "example_value") if key not in self._dropped)
        return {key: example for key in kept if key in original.meta}

    def copy_output(self) -> None:
        node = self.source.module.graph.output_node()
        self.like(node, "output", "output", fx.node.map_arg(node.args, self.translate))

    def module(self) -> fx.GraphModule:
        return fx.GraphModule(self.attributes, self.graph)

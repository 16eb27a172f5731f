"""The emitter for a program that came from FX, whose nodes it copies."""

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from torch import fx

from refold._emit.emitter import FunctionEmitter, Graph, Source
from refold._fx.arguments import text_of
from refold._fx.describe import DescribedProgram
from refold._fx.described import DescribedCall, DescribedGraph
from refold._torch import private


class CopiedNode(NamedTuple):
    call: DescribedCall
    # The value that takes the place of its number.
    lifted: int | None = None
    graphs: Sequence[int] = ()


def read_folded(described: DescribedProgram, number: int) -> Graph:
    inputs, nodes, outputs = described.program.graph(number)
    own = (CopiedNode(described.calls[it[0]], *it[1:]) if type(it) is tuple else it for it in nodes)
    return Graph(inputs, list(own), outputs)


def _scope_markers(source: DescribedGraph, nodes: Sequence[CopiedNode]) -> tuple[list, list]:
    """The calls that open the scopes around a run, and those that close the scopes after it."""
    end = nodes[-1].call.position + 1
    after = source.calls[end].scopes if end < len(source.calls) else ()
    return (
        [source.calls[scope.opener] for scope in nodes[0].call.scopes],
        [source.calls[scope.closer] for scope in reversed(after) if scope.closer is not None],
    )


class Copier(FunctionEmitter):
    """Nodes lose the `dropped` keys of their `meta`. With `renames`, nothing in the new graph
    depends on the source's names."""

    def __init__(
        self, source: DescribedGraph, dropped: Collection[str] = (), renames: bool = False
    ) -> None:
        super().__init__()
        self.source, self._dropped, self._renames = source, dropped, renames
        self._shared: dict[fx.Node, fx.Node] = {}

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
            return self.values[self.source.numbers[node]]
        # It gives a graph or a constant, so it is made wherever it is first needed.
        if node not in self._shared:
            self._shared[node] = self._copy(node, self.translate)
        return self._shared[node]

    def _copy(self, node: fx.Node, translate: Callable[[fx.Node], Any]) -> fx.Node:
        target = node.target
        if node.op in ("get_attr", "call_module"):
            target = str(target)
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
            copier.values[number] = copier.take_over(
                copier.placeholder(), inner.values[number].node
            )
        for call in inner.calls:
            copier.copy_call(call)
        copier.add_output(inner.outputs)
        module = copier.module()
        module.meta.update(inner.module.meta)
        return module

    def add_inputs(self, inputs: list[int]) -> None:
        for number in inputs:
            node = self.source.values[number].node
            self.values[number] = self._copy(node, self.translate)
            private.copy_input_source(node, self.values[number])

    def add_node(self, node: CopiedNode) -> None:
        self.copy_call(node.call, node.lifted)

    def add_in_scopes(self, nodes: Sequence[CopiedNode]) -> None:
        openers, closers = _scope_markers(self.source, nodes)
        for node in (*map(CopiedNode, openers), *nodes, *map(CopiedNode, closers)):
            self.add_node(node)

    def copy_call(
        self,
        call: DescribedCall,
        lifted: int | None = None,
        inner: Callable[[fx.Node], fx.Node | None] = lambda _: None,
    ) -> fx.Node:
        """`inner` may replace its graphs."""
        if lifted is None:
            made = self._copy(call.node, lambda used: inner(used) or self.translate(used))
        else:
            assert call.with_number is not None
            aten, leading = call.with_number
            args = (*fx.node.map_arg(leading, self.translate), self.values[lifted])
            made = self.like(call.node, "call_function", *self.lifted_form(aten, args))
        for result in call.results:
            value = self.source.values[result]
            if value.index is None:
                self.values[result] = made
            elif value.reader is not None:
                args = (made, value.index)
                self.values[result] = self.like(
                    value.reader, "call_function", operator.getitem, args
                )
            else:
                self._shared[call.node] = made
        return made

    def value(self, number: Any) -> Any:
        """Also for an item of a tuple that only another copy of these nodes takes."""
        if number not in self.values:
            value = self.source.values[number]
            assert value.index is not None
            self.values[number] = self.item(self._shared[value.node], value.index)
            self.values[number].meta = self.example_meta(value.node, value.example)
        return self.values[number]

    def example_meta(self, original: fx.Node, example: Any) -> dict[str, Any]:
        kept = (key for key in ("val", "example_value") if key not in self._dropped)
        return {key: example for key in kept if key in original.meta}

    def add_output(self, outputs: list[Any]) -> None:
        """The source's node has them in their containers."""
        node = self.source.module.graph.output_node()
        self.like(node, "output", "output", fx.node.map_arg(node.args, self.translate))


class _DriverCopier(Copier):
    """The driver has no ambient state: each function enters its own scopes."""

    def add_node(self, node: CopiedNode) -> None:
        if not node.call.is_scope_marker:
            super().add_node(node)


class FxSource(Source):
    def __init__(self, described: DescribedProgram) -> None:
        self.folding, self._described, self._root = described.folding, described, described.root

    def graph(self, number: int) -> Graph:
        return read_folded(self._described, number)

    def emitter(self, is_driver: bool) -> Copier:
        if is_driver:
            return _DriverCopier(self._root, ("example_value", "val", "grapharg"))
        dropped = ("unbacked_bindings", "grapharg", "eager_input_vals")
        return Copier(self._root, dropped, renames=True)

    def example(self, value: int) -> Any:
        return self._root.values[value].example

    def storage(self, value: int) -> int | None:
        return self._root.values[value].storage

    def is_static(self, value: int) -> bool:
        return private.is_static_input(self._root.values[value].node)

    def is_leaf(self, value: int) -> bool:
        return self.example(value).is_leaf

    def is_local(self, nodes: Sequence[CopiedNode]) -> bool:
        openers, closers = _scope_markers(self._root, nodes)
        return any(call.is_local for call in (*openers, *closers, *(node.call for node in nodes)))

    def scope_key(self, nodes: Sequence[CopiedNode]) -> Hashable:
        """A closer follows from its opener, which takes only constants."""
        openers, _ = _scope_markers(self._root, nodes)
        return tuple((it.op, it.identity, *it.names, *map(text_of, it.arguments)) for it in openers)

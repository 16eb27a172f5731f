"""Whether two exported programs compute the same, by numbering each value by how it is computed."""

import operator
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from refold._api.small_sizes.input_sizes import Case, InputSizes, Point
from refold._torch import private

aten = torch.ops.aten

# Each returns its operand's elements in their places if it keeps the shape.
_RESHAPES = frozenset(
    (aten.alias, aten.expand, aten.expand_as, aten.reshape, aten.slice, aten.view, aten.view_as)
)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (int, float, *_SYMBOLIC)


class _Numbering:
    def __init__(self, table: dict[Any, int], sizes: InputSizes, points: list[Point]) -> None:
        self._table, self._sizes, self._points = table, sizes, points
        # Stands for all the writes and draws so far, since a later value may depend on them.
        self._effects = 0
        self._scalars: dict[Any, str | None] = {}
        self._identities: dict[fx.Node, bool] = {}
        self._has_effects: dict[Any, bool] = {}

    def _number(self, *key: Any) -> int:
        return self._table.setdefault(key, len(self._table) + 1)

    def _scalar(self, value: Any) -> str | None:
        """None unless it is a constant, or follows from the sizes of the inputs."""
        if not isinstance(value, _SYMBOLIC):
            return repr(value)
        if (expression := private.first_expression(value)) not in self._scalars:
            now, text = value.node.expr, None
            if now.free_symbols <= self._points[0].keys():
                values = [repr(self._sizes.value(now, point)) for point in self._points]
                text = values[0] if len(set(values)) == 1 else " or ".join(values)
            self._scalars[expression] = text
        return self._scalars[expression]

    def _known(self, node: fx.Node) -> str | None:
        value = node.meta.get("val")
        return self._scalar(value) if isinstance(value, _NUMBERS) else None

    def _argument(self, value: Any, numbers: dict[fx.Node, Any]) -> Any:
        if isinstance(value, fx.Node):
            return numbers[value]
        if isinstance(value, list | tuple):
            return tuple([self._argument(item, numbers) for item in value])
        return repr(value)

    def _is_identity(self, node: fx.Node) -> bool:
        if node not in self._identities:
            operand: Any = node.args[0]
            before, after = operand.meta["val"], node.meta["val"]
            self._identities[node] = (
                (before.dtype, before.dim()) == (after.dtype, after.dim())
                and None not in (sizes := list(map(self._scalar, before.shape)))
                and sizes == list(map(self._scalar, after.shape))
            )
        return self._identities[node]

    def _call(self, node: fx.Node, numbers: dict[fx.Node, Any]) -> Any:
        target = node.target
        if (known := self._known(node)) or target in (
            private.assert_scalar,
            private.assert_metadata,
        ):
            return known
        args = self._argument(node.args, numbers)
        if target is private.invoke_subgraph:
            return self.graph(args[0], args[2:])
        if target is operator.getitem and isinstance(args[0], tuple):
            return args[0][int(args[1])]
        if not isinstance(target, private.OpOverload):
            args = tuple(self._inner(it) if isinstance(it, fx.GraphModule) else it for it in args)
        elif target.overloadpacket in _RESHAPES and self._is_identity(node):
            return args[0]
        keywords = tuple([(key, self._argument(it, numbers)) for key, it in node.kwargs.items()])
        number = self._number(target, args, keywords, self._effects)
        if target not in self._has_effects:
            is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
            self._has_effects[target] = is_random or node.is_impure()
        if self._has_effects[target]:
            self._effects = number
        return number

    def _inner(self, module: fx.GraphModule) -> Any:
        count = len(module.graph.find_nodes(op="placeholder"))
        return self.graph(module, [self._number("operand", at) for at in range(count)])

    def graph(self, module: fx.GraphModule, operands: Any) -> Any:
        numbers = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                numbers[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                numbers[node] = self._call(node, numbers)
        return self._argument(module.graph.output_node().args[0], numbers)

    def _input(self, node: fx.Node, spec: Any) -> Any:
        if known := self._known(node):
            return known
        if spec.kind is not InputKind.CONSTANT_TENSOR:
            return self._number(spec.kind, spec.target or node.name)
        # A literal is made anew by each trace, and a name says nothing of its elements.
        tensor = self._sizes.program.constants[spec.target]
        if "lifted_tensor" in spec.target and not tensor.is_meta:
            return self._number(tensor.dtype, tensor.device, tensor.shape, repr(tensor.tolist()))
        return self._number(spec.target, tensor.dtype, tensor.shape)

    def program(self) -> Any:
        program = self._sizes.program
        nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature
        operands = [self._input(*pair) for pair in zip(nodes, specs.input_specs, strict=True)]
        return self.graph(program.graph_module, operands), self._effects, program.call_spec.out_spec


def compute_the_same(general: InputSizes, fixed: InputSizes, case: Case) -> bool:
    """`fixed` is that of a program that was traced for this case."""
    if not (points := general.points_in(case)):
        return False
    theirs: list[Point] = [dict(fixed.translate(point.items(), general)) for point in points]
    table: dict[Any, int] = {}
    first = _Numbering(table, general, points).program()
    return bool(first == _Numbering(table, fixed, theirs).program())

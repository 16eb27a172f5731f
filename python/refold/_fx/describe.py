"""Describes an FX graph to the engine, as a program with an example for each value.

In an export, a node whose operator has a rule follows that rule, as it does in a file. Any other
node is observed. Nodes that change the ambient state really run, in order, so that each later node
is observed under the state that it will have.
"""

import functools
import operator
import re
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import fx

from refold import _core
from refold._core import Effects
from refold._fx import arguments, naming
from refold._fx.behaviours import Behaviours
from refold._fx.described import DescribedCall, DescribedGraph, DescribedValue, OpenScope, items_of
from refold._fx.examples import NO_EXAMPLE, ExampleDescriber, example, is_plain_tensor
from refold._fx.numbers import NUMBER_POSITIONS, dropout_form
from refold._fx.observer import Behaviour
from refold._fx.watcher import operator_name
from refold._report import recording
from refold._report.naming import module_of
from refold._torch import ambient, private

_BY_RULE = _core.Observation(follows_rule=True)
_SCOPE_TOKEN = _core.Opaque("the scope's token")


class DescribedProgram:
    """The engine's program, and the way back from its numbers to FX."""

    def __init__(
        self,
        module: fx.GraphModule,
        pure: Collection[str] = (),
        trained: Collection[str] = (),
        named: Collection[str] = (),
        trains: bool = False,
    ) -> None:
        """`trained` are inputs that need a gradient although their examples do not say so, and
        `named` are nodes that something outside the graph refers to."""
        self.program = _core.Program()
        self.graphs: dict[int, DescribedGraph] = {}
        # Those of all graphs, in the order in which the engine has numbered them.
        self.calls: list[DescribedCall] = []
        self.trained, self.trains = trained, trains
        self.is_export = not any("example_value" in node.meta for node in module.graph.nodes)
        self.examples = ExampleDescriber(self.program)
        self.behaviours = Behaviours(pure)
        self.labels = functools.cache(naming.label)
        self.has_rule = functools.cache(_core.knows_operator)
        self.source_line = functools.cache(_core.user_source_line)
        self._by_module: dict[tuple[int, ambient.Ambient], DescribedGraph] = {}
        with ambient.restored() as self.entry:
            self.enter(self.entry)
            try:
                self.root = self.describe(module, named)
            finally:
                # Dropping its token ends an inference mode that the graph leaves on.
                self.behaviours.live.clear()

    def fold(
        self, name: str, target: _core.Target, min_nodes: int, lifts_numbers: bool
    ) -> _core.EngineReport:
        """Sets `folding`."""
        target.obstacle = target.obstacle or self.behaviours.obstacle
        self.folding, report = self.program.fold(name, target, min_nodes, lifts_numbers)
        recording.note_plan(report)
        return report

    def enter(self, state: ambient.Ambient) -> None:
        self.state, self.other_settings = state, state.beyond_settings(self.entry)
        state.tell(self.program)

    def describe(self, module: fx.GraphModule, named: Collection[str] = ()) -> DescribedGraph:
        key = (id(module), self.state)
        if key not in self._by_module:
            is_root, self._by_module[key] = not self._by_module, DescribedGraph(module)
            graph = self._by_module[key]
            _GraphDescriber(self, graph, is_root).run(named)
            self.graphs[graph.number] = graph
        return self._by_module[key]


class _GraphDescriber:
    def __init__(self, whole: DescribedProgram, graph: DescribedGraph, is_root: bool) -> None:
        self._whole, self._graph, self._is_root = whole, graph, is_root
        self._arguments = arguments.ArgumentFlattener(self._argument_for)
        self._constants: dict[fx.Node, object] = {}
        self._scopes: tuple[OpenScope, ...] = ()
        self._takes_token = False
        self._outer_states: list[ambient.Ambient] = []
        self._inference_storages: set[int] = set()

    def run(self, named: Collection[str]) -> None:
        graph, program, entry = self._graph, self._whole.program, self._whole.state
        program.begin_graph()
        for node in graph.module.graph.nodes:
            if node.op == "placeholder":
                self._add_input(node, example(node))
            elif node.op == "get_attr":
                self._add_attribute(node)
            elif node.op == "output":
                graph.outputs += map(self._output, private.tree_leaves(node.args))
            elif node not in graph.numbers:
                self._add_call(node)
        kept = [graph.values[at].use for node, at in graph.numbers.items() if node.name in named]
        if not self._is_root:
            graph.annotation = self._arguments.annotation(graph.module.meta)
            graph.is_local = self._arguments.identities_used > 0 or any(
                call.is_local for call in graph.calls
            )
            if self._scopes:
                graph.effects, graph.doubt = Effects.unknown, "leaves a scope open"
                entry.restore()
                self._whole.enter(entry)
        graph.number = program.end_graph([*graph.outputs, *kept])

    def _output(self, leaf: Any) -> object:
        flat = self._arguments.flatten(leaf, False)
        return _core.Opaque(repr(leaf)) if isinstance(flat, list) else flat

    def _argument_for(self, node: fx.Node) -> object:
        number = self._graph.numbers.get(node)
        if number is None:
            # An annotation may name a node of any graph.
            return self._constants.get(node) or _core.Opaque(f"the node at {id(node):#x}")
        is_token = self._scopes and node is self._graph.calls[self._scopes[-1].opener].node
        return _SCOPE_TOKEN if is_token and self._takes_token else self._graph.values[number].use

    def _add_value(self, node: fx.Node, index: int | None, value: Any, facts: object) -> None:
        values = self._graph.values
        reader = node if index is None else None
        values.append(DescribedValue(node, index, value, reader, facts, _core.Use(len(values))))

    def _add_input(self, node: fx.Node, value: Any) -> None:
        facts = self._whole.examples.describe(value, trained=node.name in self._whole.trained)
        self._graph.numbers[node] = self._whole.program.add_input(node.name, facts)
        self._graph.inputs.append(self._graph.numbers[node])
        self._add_value(node, None, value, facts)

    def _add_attribute(self, node: fx.Node) -> None:
        stored = operator.attrgetter(str(node.target))(self._graph.module)
        if isinstance(stored, fx.GraphModule):
            inner = self._whole.describe(stored)
            self._graph.inner[node] = self._graph.inner[inner.number] = inner
            self._constants[node] = _core.InnerGraph(inner.number)
        elif self._is_root:
            is_tensor = isinstance(stored, torch.Tensor) and "example_value" not in node.meta
            self._add_input(node, stored if is_tensor else example(node))
        else:
            # Nothing is passed for it, so it is compared by identity.
            flat = [self._arguments.flatten(stored, False)]
            self._append(
                DescribedCall(node, "get_attr", "attribute", flat, [], "", self._scopes),
                Behaviour(),
            )

    def _add_call(self, node: fx.Node) -> None:
        whole, identities_before = self._whole, self._arguments.identities_used
        op, identity = whole.labels(node.target)
        is_by_rule = self._follows_rule(node, op, identity)
        annotation = self._arguments.annotation(node.meta)
        inner = () if is_by_rule else map(self._graph.inner.get, node.all_input_nodes)
        parts = [annotation, whole.other_settings, *(it.annotation for it in inner if it)]
        annotation = " ".join(filter(None, parts))
        call = DescribedCall(node, op, identity, [], list(node.kwargs), annotation, self._scopes)
        self._flatten_arguments(call, is_by_rule)
        if node.target is torch.ops.aten._assert_scalar.default and isinstance(
            call.arguments[-1], str
        ):
            # The message names the symbols and nodes of its own copy.
            call.arguments[-1] = re.sub(r"(?<=\b[su])\d+\b| on node '\w+'", "", call.arguments[-1])
        call.is_local = self._arguments.identities_used > identities_before
        if not is_by_rule:
            return self._add_observed(call)
        call.identity = ""
        if node.target is private.invoke_subgraph:
            del call.arguments[1]
        elif node.args and isinstance(node.args[0], fx.Node):
            call.with_number = (node.target, node.args[:1])
        return self._append(call, None)

    def _flatten_arguments(self, call: DescribedCall, has_schema: bool) -> None:
        flatten, node = self._arguments.flatten, call.node
        call.arguments = [flatten(it, has_schema) for it in (*node.args, *node.kwargs.values())]

    def _follows_rule(self, node: fx.Node, op: str, identity: str) -> bool:
        whole = self._whole
        if not (whole.is_export and node.op == "call_function" and whole.has_rule(op)):
            return False
        if identity == "OpOverload":
            return not whole.other_settings and all(
                example(used) is not NO_EXAMPLE or used.op == "get_attr"
                for used in node.all_input_nodes
            )
        if isinstance(node.target, private.HigherOrderOperator):
            return not node.kwargs
        # Python's operators have rules for sizes only.
        takes_tensor = any(torch.is_tensor(example(used)) for used in node.all_input_nodes)
        return identity == "function" and (op.startswith("torch.") or not takes_tensor)

    def _add_observed(self, call: DescribedCall) -> None:
        seen = self._whole.behaviours.of(call, self._graph, self._whole.state)
        if seen.is_stateful:
            return self._add_stateful(call, seen)
        form = seen.with_number or dropout_form(call.node)
        if form is not None and len(call.node.all_input_nodes) == 1 and not seen.doubt:
            self._as_operator(call, *form)
        return self._append(call, seen)

    def _as_operator(self, call: DescribedCall, aten: Any, constants: tuple[Any, ...]) -> None:
        """`x * 2`, `2 * x` and `x.mul(2)` are one operator, whose number the engine may lift."""
        (tensor,), name = call.node.all_input_nodes, operator_name(aten)
        value = example(tensor)
        if not (is_plain_tensor(value) and self._whole.has_rule(name)):
            return
        if aten in NUMBER_POSITIONS or _core.can_lift_number(
            name, ambient.dtype_name(value.dtype), str(value.device), value.dim()
        ):
            call.op, call.identity, call.names = name, "", []
            call.arguments = [self._arguments.flatten(it, True) for it in (tensor, *constants)]
            call.with_number = (aten, (tensor, *constants)[: NUMBER_POSITIONS.get(aten, 1)])

    def _add_stateful(self, call: DescribedCall, seen: Behaviour) -> None:
        whole, node, position = self._whole, call.node, len(self._graph.calls)
        before, after = whole.state, ambient.Ambient.now()
        if example(node) is NO_EXAMPLE or after != before:
            whole.behaviours.live[node] = seen.result
        if after == before:
            if not (node.all_input_nodes or seen.effects or seen.result is None):
                self._constants[node] = self._arguments.flatten(seen.result, False)
                return
            self._append(call, seen)
            return
        call.is_scope_marker = True
        if self._outer_states and after == self._outer_states[-1]:
            self._takes_token = True
            self._flatten_arguments(call, False)
            self._takes_token = False
            self._append(call, Behaviour(Effects.closes_scope))
            self._scopes[-1].closer = position
            self._scopes = self._scopes[:-1]
            self._outer_states.pop()
        else:
            # A function can enter a scope again only if its opener needs no value.
            takes_value = any(used in self._graph.numbers for used in node.all_input_nodes)
            kind = _core.ScopeKind.transform if takes_value else after.kind_of_scope(before)
            self._append(call, Behaviour(Effects.opens_scope), kind)
            self._scopes += (OpenScope(position),)
            self._outer_states.append(before)
        whole.enter(after)

    def _observation(
        self, call: DescribedCall, seen: Behaviour, scope: _core.ScopeKind
    ) -> _core.Observation:
        graph, nodes = self._graph, call.node.all_input_nodes
        call.written = [graph.numbers[nodes[at]] for at in seen.written]
        constant = [graph.numbers[nodes[at]] for at in seen.constant]
        uses = [
            (position, operand.value)
            for position, operand in enumerate(arguments.operands(call.arguments))
            if type(operand) is _core.Use
        ]
        graph.effects |= seen.effects & (Effects.random | Effects.ordered | Effects.unknown)
        graph.doubt = graph.doubt or (seen.doubt and f"holds {call.op}, which {seen.doubt}")
        graph.has_sparse_gradient |= seen.has_sparse_gradient
        if seen.doubt:
            call.written = [number for _, number in uses]
        return _core.Observation(
            False,
            seen.effects,
            scope,
            seen.changes_metadata,
            self._whole.is_export,
            [position for position, number in uses if number in call.written],
            [position for position, number in uses if number in constant],
            seen.has_sparse_gradient,
        )

    def _result_facts(
        self, call: DescribedCall, seen: Behaviour, position: int, value: Any
    ) -> object:
        graph, whole, storage = self._graph, self._whole, None
        if position in seen.aliases:
            base = graph.values[graph.numbers[call.node.all_input_nodes[seen.aliases[position]]]]
            storage = base.storage
        # Dynamo's examples are never inference tensors. Only a backward pass minds which are.
        is_inference = (
            storage in self._inference_storages
            if storage is not None
            else whole.trains and whole.state.inference_mode and not whole.entry.inference_mode
        )
        facts = whole.examples.describe(value, storage, inference=is_inference)
        if is_inference and type(facts) is tuple:
            self._inference_storages.add(facts[1])
        return facts

    def _append(
        self,
        call: DescribedCall,
        seen: Behaviour | None,
        scope: _core.ScopeKind = _core.ScopeKind.settings,
    ) -> None:
        """Without `seen`, the node follows its rule."""
        whole, graph, node = self._whole, self._graph, call.node
        value = example(node)
        value = None if value is NO_EXAMPLE and not (node.users and seen) else value
        items = items_of(node, value)
        results = [value] if items is None else items
        if seen is None:
            facts = list(map(whole.examples.describe, results))
        else:
            facts = [self._result_facts(call, seen, *result) for result in enumerate(results)]
        first = whole.program.add_node(
            call.op,
            call.identity,
            call.arguments,
            call.names,
            facts,
            _BY_RULE if seen is None else self._observation(call, seen, scope),
            call.annotation,
            node.name,
            whole.source_line(node.meta.get("stack_trace") or ""),
            module_of(node),
            "" if seen is None else seen.doubt,
        )
        call.results = range(first, first + len(results))
        call.position = len(graph.calls)
        graph.calls.append(call)
        whole.calls.append(call)
        if items is None:
            self._add_value(node, None, value, facts[0])
            graph.numbers[node] = first
            return
        for index, item in enumerate(items):
            self._add_value(node, index, item, facts[index])
        for reader in node.users:
            graph.numbers[reader] = first + cast(int, reader.args[1]) % len(items)
            graph.values[graph.numbers[reader]].reader = reader

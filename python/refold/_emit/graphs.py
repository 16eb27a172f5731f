"""FX graphs for a traced program, flat or folded, in the form that `torch.export` gives them."""

import collections
import hashlib
import operator
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from refold import _core
from refold._emit.emitter import Emitter, Graph, append_node
from refold._emit.unbacked import bind_new_symbols
from refold._fx import copies
from refold._torch import private
from refold._trace.batching import MARKERS
from refold._trace.fakes import Fakes
from refold._trace.operators import Form, aten
from refold._trace.scopes import Scope

Value = _core.TracedValue
higher_order = torch.ops.higher_order

_READERS = (aten.sym_size.int, aten.sym_stride.int, aten.sym_storage_offset.default)
_DROPPED_IF_UNUSED = frozenset((aten.detach.default, aten.lift_fresh_copy.default))


class CallSite(NamedTuple):
    stack_trace: str | None
    module_stack: dict[str, Any]
    # The names of the function of `torch` that was running, and the number of its calls so far.
    function: tuple[str, str] | None
    calls: int


class TracedNode(NamedTuple):
    """A call of graphs has its operator's name as its target, and their numbers as its `kwargs`."""

    target: Any
    args: list[Any]
    kwargs: Any
    results: list[Value]
    form: int
    scope: int
    site: CallSite


def _values_used(node: TracedNode | _core.BodyCall) -> list[Any]:
    if isinstance(node, _core.BodyCall):
        return node.operands
    return [it for it in private.tree_leaves((node.args, node.kwargs)) if type(it) is Value]


class Shared:
    """What the graphs of one program have in common."""

    def __init__(self, program: _core.TracedProgram, scopes: list[Scope], fakes: Fakes) -> None:
        self.program, self.scopes, self.fakes = program, scopes, fakes
        self.has_unbacked = any(hint is None for _, hint, *_ in program.store.symbols())
        self.counts: collections.Counter[str] = collections.Counter()
        self.stems: dict[Any, str] = {}
        self.tensor_metas: dict[int, Any] = {}
        self._graphs: dict[int, Graph] = {}
        self._last_uses: dict[int, dict[Value, int]] = {}
        self._sites: list[copies.Site] | None = None

    def graph(self, number: int) -> Graph:
        if number not in self._graphs:
            inputs, nodes, outputs = self.program.graph(number)
            typed = [
                TracedNode._make((*it[:-1], CallSite(*it[-1]))) if type(it) is tuple else it
                for it in nodes
            ]
            self._graphs[number] = Graph(inputs, typed, outputs)
        return self._graphs[number]

    def last_uses(self, graph: Graph) -> dict[Value, int]:
        """The position of each value's last user. That of an output is past the end."""
        if id(graph) not in self._last_uses:
            uses = enumerate((*map(_values_used, graph.nodes), graph.outputs))
            self._last_uses[id(graph)] = {value: at for at, used in uses for value in used}
        return self._last_uses[id(graph)]

    def first_run(self, body: int) -> tuple[int, int] | None:
        """Where in the flat root a body that folding has made comes from, if it does."""
        folding = self.program.folding
        assert folding is not None
        planned, root = folding.planned(body), folding.planned(folding.root)
        return planned.run if planned and root and planned.source == root.source else None

    def sites(self, begin: int, end: int) -> list[copies.Site]:
        if self._sites is None:
            self._sites = self.program.sites()
        return self._sites[begin:end]

    def name(self, stem: str) -> str:
        count = self.counts[stem]
        self.counts[stem] = count + 1
        return f"{stem}_{count}" if count else stem

    def numbered(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}_{self.counts[stem] - 1}"


class GraphBuilder(Emitter):
    """One FX graph. That of a scope has an `outer` one, whose values it takes as it needs them."""

    # Each follows an assert of its operand's metadata.
    checked_casts = frozenset((aten.to.dtype, aten.to.device, aten.to.dtype_layout))

    def __init__(self, shared: Shared, scope: Scope, outer: "GraphBuilder | None" = None) -> None:
        super().__init__()
        self._shared, self._scope, self._outer = shared, scope, outer
        self._captured: dict[fx.Node, fx.Node] = {}
        self._storages: dict[int, torch.Tensor] = outer._storages if outer else {}
        self._scalars: dict[tuple, fx.Node] = {}
        self._droppable: list[fx.Node] = []
        self._bound: set[Any] = set()
        # By a body's number, its name and its identifier.
        self._bodies: dict[int, tuple[str, str]] = {}

    def _add(self, target: Any, args: tuple, kwargs: dict, meta: dict, stem: str = "") -> fx.Node:
        stems = self._shared.stems
        if not stem and not (stem := stems.get(target, "")):
            packet = getattr(target, "overloadpacket", target)
            stem = stems[target] = packet.__name__.removeprefix("__").removesuffix("__").lower()
        name = self._shared.name(stem)
        node = append_node(self.graph, "call_function", target, args, kwargs, name)
        node.meta = meta
        return node

    def _set_value(self, meta: dict, value: Value) -> dict:
        shared, number = self._shared, value.meta
        if number < 0:
            meta["val"] = shared.fakes.value(value.scalar)
            return meta
        meta["val"] = tensor = shared.fakes.tensor(number, value.storage, self._storages)
        if number not in shared.tensor_metas:
            shared.tensor_metas[number] = private.tensor_metadata(tensor)
        meta["tensor_meta"] = shared.tensor_metas[number]
        return meta

    def add_placeholder(self, name: str, meta: dict) -> fx.Node:
        node = append_node(self.graph, "placeholder", name, (), {}, name)
        node.meta = meta
        if self._shared.has_unbacked:
            bind_new_symbols(meta["val"], self._bound)
        return node

    def add_input(self, value: Value, name: str, is_root: bool = False) -> fx.Node:
        node = self.values[value] = self.add_placeholder(name, self._set_value({}, value))
        if is_root and value.meta >= 0 and self._shared.fakes.meta(value.meta).requires_grad:
            node.meta["val"].requires_grad = True
        return node

    def argument(self, argument: Any) -> Any:
        kind = type(argument)
        if kind is not Value:
            return [self.argument(item) for item in argument] if kind is list else argument
        if argument not in self.values:
            assert self._outer is not None
            self.values[argument] = self._capture(self._outer.argument(argument))
        return self.values[argument]

    def _capture(self, outer: Any) -> Any:
        if not isinstance(outer, fx.Node):
            return outer
        if outer not in self._captured:
            last = next(reversed(self._captured.values()), None)
            meta = {key: outer.meta[key] for key in ("val", "tensor_meta") if key in outer.meta}
            with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
                self._captured[outer] = self.add_placeholder(
                    private.unique_name(self.graph, outer.name), meta
                )
        return self._captured[outer]

    def add_graph(self, graph: Graph, start: int = 0, end: int | None = None) -> None:
        """Its nodes. Each run of them in another scope becomes a graph of its own."""
        scopes, at, end = self._shared.scopes, start, len(graph.nodes) if end is None else end
        while at < end:
            node = graph.nodes[at]
            if type(node) is TracedNode and scopes[node.scope] != self._scope:
                at = self._add_scope(graph, at, end)
                continue
            self.add_nodes([node], self._add_folded_call)
            at += 1

    def add_node(self, node: TracedNode) -> None:
        if type(node.target) is str:
            self._add_call_of_graphs(node)
        else:
            self._add_operator(node)

    @staticmethod
    def _meta(site: CallSite) -> dict:
        meta: dict[str, Any] = {"nn_module_stack": site.module_stack.copy()}
        meta["stack_trace"] = site.stack_trace
        if site.function:
            meta["torch_fn"] = f"{site.function[0]}_{site.calls}", site.function[1]
        return meta

    def _add_operator(self, node: TracedNode) -> None:
        target, kwargs, results, form = node.target, node.kwargs, node.results, node.form
        args = tuple([self.argument(argument) for argument in node.args])
        if kwargs:
            kwargs = {name: self.argument(argument) for name, argument in kwargs.items()}
        meta = self._meta(node.site)
        if target in _READERS or not (isinstance(target, private.OpOverload) or target in MARKERS):
            self.values[results[0]] = self._add_scalar(node, args, meta)
            return
        if target in self.checked_casts:
            source = args[0].meta["val"]
            expected = {"dtype": source.dtype, "device": source.device, "layout": source.layout}
            check = private.assert_metadata
            stem = "_assert_tensor_metadata_default"
            self._add(check, args[:1], expected, {**self._meta(node.site), "val": None}, stem)
        if form == Form.ONE:
            added = self._add(target, args, kwargs, self._set_value(meta, results[0]))
            self.values[results[0]] = added
            self._note_new_symbols(added)
            is_literal = target is aten.detach_.default and args[0] in self._droppable[-1:]
            if is_literal or target in _DROPPED_IF_UNUSED:
                self._droppable.append(added)
        elif form == Form.NOTHING:
            self._add(target, args, kwargs, {**meta, "val": None})
        else:
            self._unpack(self._add(target, args, kwargs, meta), results, form)

    def _add_scalar(self, node: TracedNode, args: tuple, meta: dict) -> Any:
        """Each is computed once, and one that has become a constant is not computed."""
        target = node.target
        key = target, *args, *map(type, args)
        if key not in self._scalars:
            values = [a.meta["val"] if isinstance(a, fx.Node) else a for a in args]
            if target in _READERS:
                reader = ("size", "stride", "storage_offset")[_READERS.index(target)]
                meta["val"] = getattr(values[0], reader)(*values[1:])
            else:
                meta["val"] = target(*values)
            if type(meta["val"]) in (int, bool, float):
                return meta["val"]
            stem = "sym_size_int" if target is aten.sym_size.int else ""
            self._scalars[key] = self._add(target, args, {}, meta, stem)
            self._droppable.append(self._scalars[key])
        return self._scalars[key]

    def _note_new_symbols(self, node: fx.Node) -> None:
        if self._shared.has_unbacked and (new := bind_new_symbols(node.meta["val"], self._bound)):
            node.meta["unbacked_bindings"] = new

    def _unpack(self, call: fx.Node, results: list[Value], form: int = Form.TUPLE) -> None:
        values = []
        for at, result in enumerate(results):
            meta = {**call.meta, "nn_module_stack": call.meta["nn_module_stack"].copy()}
            meta.pop("custom", None)
            values.append(self._set_value(meta, result)["val"])
            if result.meta >= 0 or type(result.scalar) is str:
                self.values[result] = self._add(operator.getitem, (call, at), {}, meta)
            else:
                self.values[result] = result.scalar
        call.meta["val"] = values if form == Form.LIST else tuple(values)
        self._note_new_symbols(call)

    def _refer_to(self, name: str, meta: dict) -> fx.Node:
        node = append_node(self.graph, "get_attr", name, (), {}, name)
        node.meta = {"nn_module_stack": meta["nn_module_stack"].copy()}
        return node

    def _add_scope(self, graph: Graph, start: int, end: int) -> int:
        """Wraps the run of nodes from `start` that are one step further in, and returns its end."""
        shared, own, nodes = self._shared, self._scope, graph.nodes
        wanted, depth = shared.scopes[nodes[start].scope], len(own.autocasts) + 1
        if wanted.grad_enabled != own.grad_enabled:
            target, leading = private.wrap_with_set_grad_enabled, (wanted.grad_enabled,)
            inner_scope = own._replace(grad_enabled=wanted.grad_enabled)
        else:
            target, leading = private.wrap_with_autocast, wanted.autocasts[depth - 1]
            inner_scope = own._replace(autocasts=wanted.autocasts[:depth])

        def is_inside(node: TracedNode | _core.BodyCall) -> bool:
            if isinstance(node, _core.BodyCall):
                return False
            scope = shared.scopes[node.scope]
            within = scope.autocasts[: len(inner_scope.autocasts)] == inner_scope.autocasts
            return scope.grad_enabled == inner_scope.grad_enabled and within

        stop = next((at for at in range(start, end) if not is_inside(nodes[at])), end)
        inner = GraphBuilder(shared, inner_scope, self)
        inner.add_graph(graph, start, stop)
        made = [result for node in nodes[start:stop] for result in node.results]
        live = [result for result in made if shared.last_uses(graph).get(result, -1) >= stop]
        self.values.update(
            {v: inner.values[v] for v in live if type(inner.values[v]) is not fx.Node}
        )
        results = [value for value in live if value not in self.values]
        # PyTorch's passes drop a call without results, though it may write to a tensor.
        results = results or [value for value in made if value.meta >= 0][-1:]
        outputs = [inner.argument(value) for value in results]
        name = shared.numbered("submod")
        self.attributes[name] = inner.finish_module(tuple(outputs))
        stack = copies.common_stack([node.site.module_stack for node in nodes[start:stop]])
        kind = f"{type(target).__name__}.{target.__name__}"
        meta = {"nn_module_stack": stack, "torch_fn": (target.__name__, kind)}
        call = self._add(target, (*leading, self._refer_to(name, meta), *inner._captured), {}, meta)
        call.meta["val"] = tuple(output.meta["val"] for output in outputs)
        self._note_new_symbols(call)
        for at, (value, output) in enumerate(zip(results, outputs, strict=True)):
            meta = {k: v for k, v in output.meta.items() if k != "unbacked_bindings"}
            self.values[value] = self._add(operator.getitem, (call, at), {}, meta)
        return stop

    def _body(self, number: int, name: str, is_single: bool = False) -> str:
        graph, body = self._shared.graph(number), GraphBuilder(self._shared, self._scope)
        for at, value in enumerate(graph.inputs):
            body.add_input(value, f"arg{at}_1")
        body.add_graph(graph)
        results = tuple(body.argument(graph.outputs))
        self.attributes[name] = body.finish_module(results[0] if is_single else results)
        return name

    def _add_call_of_graphs(self, node: TracedNode) -> None:
        kind, bodies = node.target, node.kwargs
        shared, args, meta = self._shared, self.argument(node.args), self._meta(node.site)
        if kind == "higher_order.invoke_subgraph":
            self._invoke(bodies[0], args, node.results, meta)
            return
        if kind == "higher_order.cond":
            stems, target = ("true_graph", "false_graph"), higher_order.cond
            leading, lists = args[:1], args[1:]
        else:
            stems = ("while_loop_cond_graph", "while_loop_body_graph")
            target, leading, lists = higher_order.while_loop, [], args
        names = [
            self._body(body, shared.numbered(stem), stem == "while_loop_cond_graph")
            for body, stem in zip(bodies, stems, strict=True)
        ]
        references = [self._refer_to(name, meta) for name in names]
        call = self._add(target, (*leading, *references, *map(tuple, lists)), {}, meta)
        self._unpack(call, node.results)

    def _named_body(self, number: int) -> tuple[str, str]:
        if number not in self._bodies:
            name = self._body(number, self._shared.numbered("repeated_subgraph"))
            self._bodies[number] = name, _identifier(name, self.attributes[name])
        return self._bodies[number]

    def _invoke(self, body: int, operands: list[Any], results: list[Value], meta: dict) -> None:
        name, identifier = self._named_body(body)
        arguments = self._refer_to(name, meta), identifier, *operands
        self._unpack(self._add(higher_order.invoke_subgraph, arguments, {}, meta), results)

    def _add_folded_call(self, call: _core.BodyCall) -> None:
        shared, (name, _) = self._shared, self._named_body(call.body)
        meta: dict[str, Any]
        if (first := shared.first_run(call.body)) is None:
            meta = {"nn_module_stack": copies.common_stack(_stacks_in(self.attributes[name]))}
        else:
            own = shared.sites(*call.run)
            meta = {
                "nn_module_stack": copies.common_stack(stack for stack, _ in own),
                "custom": {copies.KEY: copies.record(shared.sites(*first), own)},
            }
        self._invoke(call.body, self.argument(call.operands), call.results, meta)

    def finish(self, result: Any) -> None:
        self.graph.output(result)
        for node in reversed(self._droppable):
            if not node.users:
                self.graph.erase_node(node)

    def finish_module(self, result: Any) -> fx.GraphModule:
        self.finish(result)
        return self.module()


def _stacks_in(module: fx.GraphModule) -> list[dict]:
    return [n.meta["nn_module_stack"] for n in module.graph.nodes if "nn_module_stack" in n.meta]


def _identifier(name: str, body: fx.GraphModule) -> str:
    """PyTorch takes equal identifiers for equal bodies, even in programs that were folded apart."""
    digest = hashlib.sha256(name.encode())
    for module in body.modules():
        inputs = cast(fx.GraphModule, module).graph.find_nodes(op="placeholder")
        described = [(str(n.meta["val"]), str(n.meta.get("tensor_meta"))) for n in inputs]
        digest.update(f"{module.code}{described}".encode())
    return f"refold_{digest.hexdigest()[:20]}"

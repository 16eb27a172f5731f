"""`inline`: each `invoke_subgraph` call becomes its body's nodes, with that call's module names."""

import copy
import operator
import os
import re
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import fx
from torch.export import ExportedProgram

from refold._emit.emitter import append_node
from refold._emit.inlined_values import CallValues
from refold._fx import copies
from refold._torch import collector, private
from refold._trace.fakes import MetaTensors

Rename = Callable[[copies.Site], copies.Site]
# Changes the flat graph before its code is generated, which is slow.
Tidy = Callable[[fx.Graph], None] | None


def is_call(node: fx.Node) -> bool:
    return node.target is torch.ops.higher_order.invoke_subgraph


def _by_prefix(pairs: list[tuple[str, str]]) -> Rename:
    """For a call without a record. Pairs name a module or weight in the first call and here."""
    prefixes = {}
    for first, own in pairs:
        a, b = first.split("."), own.split(".")
        shared = len(os.path.commonprefix([a[::-1], b[::-1]]))
        if a != b and shared < min(len(a), len(b)):
            prefixes[".".join(a[: len(a) - shared])] = ".".join(b[: len(b) - shared])

    def rename(site: copies.Site) -> copies.Site:
        stack = {}
        for key, (path, kind) in site[0].items():
            old = max((p for p in prefixes if f"{path}.".startswith(f"{p}.")), key=len, default="")
            own = prefixes[old] + path[len(old) :] if old else path
            stack[key.replace(path, own) if path in key else f"{key}_{own}" if old else key] = (
                own,
                kind,
            )
        return stack, site[1]

    return rename


class _Inliner:
    """Builds one graph without calls."""

    def __init__(self, source: fx.GraphModule, weights: dict[str, str], made: MetaTensors) -> None:
        self.graph, self.attributes = fx.Graph(), dict[str, Any]()
        self.renamed: dict[str, str] = {}
        self._source, self._weights, self._made = source, weights, made
        self._taken = {node.name for node in source.graph.nodes}
        self._counts: dict[str, int] = {}
        self._first_calls: dict[fx.GraphModule, list[str]] = {}

    def _fresh(self, name: str) -> str:
        stem = re.sub(r"_\d+$", "", name)
        while name in self._taken or hasattr(self._source, name):
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def append(
        self,
        module: fx.GraphModule,
        operands: list[Any] | None,
        rename: Rename | None,
        values: CallValues | None,
    ) -> Any:
        """Copies the nodes, and returns the results. Without `operands`, it is the graph's own."""
        env: dict[fx.Node, Any] = {}
        given = iter(operands or ())
        for node in module.graph.nodes:
            if node.op == "placeholder" and operands is not None:
                env[node] = next(given)
            elif node.op == "get_attr" and any(
                is_call(it) and it.args[0] is node for it in node.users
            ):
                env[node] = operator.attrgetter(node.target)(module)
            elif is_call(node):
                env[node] = self._append_call(node, env, rename, values)
            elif node.target is operator.getitem and isinstance(env.get(node.args[0]), tuple):
                env[node] = env[node.args[0]][node.args[1]]
                if operands is None and isinstance(env[node], fx.Node):
                    self.renamed[node.name] = env[node].name
            else:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), env.__getitem__)
                if node.op == "output" and operands is not None:
                    return tuple(args[0])
                env[node] = self._copy(module, node, args, kwargs, rename, values)
        return None

    def _copy(
        self,
        module: fx.GraphModule,
        node: fx.Node,
        args: tuple,
        kwargs: dict,
        rename: Rename | None,
        values: CallValues | None,
    ) -> fx.Node:
        is_own, target, meta = (
            module is self._source,
            node.target,
            copies.without_record(node.meta).copy(),
        )
        name = node.name if is_own else self._fresh(node.name)
        if "nn_module_stack" in meta:
            stack, trace = rename(copies.site_of(node)) if rename else copies.site_of(node)
            meta.update(
                {"nn_module_stack": dict(stack)}, **({"stack_trace": trace} if trace else {})
            )
        if values is not None and "val" in meta:
            if bound := meta.get("unbacked_bindings"):
                meta["unbacked_bindings"] = values.bindings(meta["val"], bound)
            meta["val"] = values.copy(meta["val"])
        if node.op in ("get_attr", "call_module"):
            stored = operator.attrgetter(str(target))(module)
            target = str(target) if is_own else name
            if isinstance(stored, fx.GraphModule):
                inner = _Inliner(stored, self._weights, self._made)
                inner.append(stored, None, rename, values)
                stored = fx.GraphModule(inner.attributes, inner.graph)
            self.attributes[target] = stored
        made = append_node(self.graph, node.op, target, args, kwargs, name)
        made.meta, made.type = meta, node.type
        if is_own:
            made.name = name
        return made

    def _append_call(
        self,
        call: fx.Node,
        env: dict[fx.Node, Any],
        outer: Rename | None,
        values: CallValues | None,
    ) -> tuple:
        arguments: tuple[Any, ...] = fx.node.map_arg(call.args, env.__getitem__)
        body: fx.GraphModule = arguments[0]
        operands = list(arguments[2:])
        site = outer(copies.site_of(call)) if outer else copies.site_of(call)
        names = [next(reversed(site[0].values()), ("",))[0]]
        names += [self._weights.get(getattr(operand, "name", ""), "") for operand in operands]
        first = self._first_calls.setdefault(body, names)
        by_prefix = _by_prefix([(a, b) for a, b in zip(first, names, strict=True) if a and b])
        recorded = call.meta.get("custom", {}).get(copies.KEY, {})

        def rename(site: copies.Site) -> copies.Site:
            if (found := copies.look_up(recorded, site)) is None:
                return by_prefix(site)
            return outer(found) if outer else found

        def example(value: Any) -> Any:
            return value.meta.get("val") if isinstance(value, fx.Node) else value

        inputs = body.graph.find_nodes(op="placeholder")
        outputs = cast(tuple, body.graph.output_node().args[0])
        boundary = [(example(a), example(b)) for a, b in zip(inputs, operands, strict=True)]
        for item in call.users:
            if item.target is operator.getitem:
                result = values.copy(example(item)) if values else example(item)
                boundary.append((example(outputs[cast(int, item.args[1])]), result))
        return self.append(body, operands, rename, CallValues(self._made, boundary))


@collector.paused()
def inline_module(
    module: fx.GraphModule, weights: dict[str, str], tidy: Tidy
) -> tuple[fx.GraphModule, dict[str, str]]:
    """The flat module, and the new names of the values that calls gave."""
    inliner = _Inliner(module, weights, MetaTensors())
    with private.without_fake_mode(), torch.no_grad():
        inliner.append(module, None, None, None)
        if tidy:
            tidy(inliner.graph)
    called = {node.args[0].target for node in module.graph.nodes if is_call(node)}
    children = {name: it for name, it in private.children(module).items() if name not in called}
    graphs = {
        name: it for name, it in inliner.attributes.items() if isinstance(it, torch.nn.Module)
    }
    children.update({name: it for name, it in graphs.items() if "." not in name})
    flat = private.with_graph(module, inliner.graph, children)
    for name, value in inliner.attributes.items():
        if name not in graphs and "." not in name and not hasattr(flat, name):
            setattr(flat, name, value)
    return flat, inliner.renamed


def inline(program: Any, tidy: Tidy = None) -> Any:
    if isinstance(program, fx.GraphModule):
        return inline_module(program, {}, tidy)[0]
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"expected an ExportedProgram or an FX graph module, but got {type(program).__name__}"
        )
    signature, calls = copy.deepcopy((program.graph_signature, program.module_call_graph))
    weights = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    module, renamed = inline_module(program.graph_module, weights, tidy)
    named = [spec.arg for spec in signature.output_specs]
    named += [
        it for c in calls if c.signature for it in (*c.signature.inputs, *c.signature.outputs)
    ]
    for argument in {id(argument): argument for argument in named}.values():
        argument.name = renamed.get(argument.name, argument.name)
    ranges = dict(program.range_constraints)
    for node in module.graph.nodes:
        for symbol in (node.meta.get("unbacked_bindings") or {}).keys() - ranges.keys():
            ranges[symbol] = private.shape_env_of(module).var_to_range[symbol]
    # A copy keeps all else that a program carries, such as its input guards.
    flat = copy.copy(program)
    private.replace_parts(
        flat,
        graph_module=module,
        graph_signature=signature,
        module_call_graph=calls,
        range_constraints=ranges,
    )
    return flat

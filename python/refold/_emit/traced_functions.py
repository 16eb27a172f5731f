"""The emitter for a traced program that is compiled. Its graphs are as Dynamo would make them."""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn.attention import SDPBackend

from refold import _core
from refold._emit import backward_passes, flex_attention
from refold._emit.emitter import FunctionEmitter, Graph, Source, append_node
from refold._emit.graphs import GraphBuilder, Shared, TracedNode, Value, higher_order
from refold._fx.stand_ins import make_computed
from refold._torch import private
from refold._trace.custom_gradients import ATTACH, GRADIENT_OF
from refold._trace.fakes import Fakes
from refold._trace.flex_attention import FLEX, FLEX_ARGUMENT
from refold._trace.scopes import Checkpoint, Scope


def allow_attention_kernels(*names: str) -> None:
    private.choose_attention_kernels([getattr(SDPBackend, name) for name in names])


class FunctionBuilder(GraphBuilder, FunctionEmitter):
    """Scopes are nodes here, and not graphs."""

    checked_casts = frozenset()

    def __init__(self, shared: Shared, weights: dict[str, bool]) -> None:
        super().__init__(shared, shared.scopes[0])
        self._weights = weights
        # For each open scope, the one around it, and the node that has opened an autocast.
        self._open: list[tuple[Scope, fx.Node | None]] = []
        # The nodes of each checkpoint, and its policy.
        self._checkpoints: list[tuple[list[fx.Node], Any]] = []
        self._attention: tuple | None = None

    def value(self, key: Any) -> Any:
        return self.argument(key)

    def storages(self) -> dict[fx.Node, int]:
        pairs = self.values.items()
        return {it: key.storage for key, it in pairs if type(key) is Value and type(it) is fx.Node}

    def add_inputs(self, inputs: list[Value]) -> None:
        for value in inputs:
            if value.meta < 0 and type(size := self._shared.fakes.value(value.scalar)) is int:
                self.values[value] = size
            else:
                meta = self._input_meta(value) | {"input_name": value.name}
                self.values[value] = self.add_placeholder(self._shared.numbered("input"), meta)

    def _input_meta(self, value: Value) -> dict:
        meta = self._set_value({}, value)
        if value.meta >= 0 and self._shared.fakes.meta(value.meta).requires_grad:
            if self._weights.get(value.name) and value.storage in self._written:
                meta["val"].requires_grad = True
            else:
                make_computed(meta["val"])
        return meta

    @functools.cached_property
    def _written(self) -> set[int]:
        return {storage for _, storage in self._shared.program.written()}

    def add_in_scopes(self, nodes: Sequence[TracedNode]) -> None:
        scopes, runs = self._shared.scopes, list[tuple[Checkpoint | None, list[TracedNode]]]()
        for node in nodes:
            checkpoint = scopes[node.scope].checkpoint
            inside = checkpoint and checkpoint._replace(is_start=False)
            if not runs or inside != runs[-1][0] or checkpoint != inside:
                runs.append((inside, []))
            runs[-1][1].append(node)
        for checkpoint, run in runs:
            before = next(iter(reversed(self.graph.nodes)), None)
            self._add_run(run)
            if checkpoint is not None:
                added = itertools.takewhile(
                    functools.partial(operator.is_not, before), reversed(self.graph.nodes)
                )
                self._checkpoints.append((list(added)[::-1], checkpoint.policy))

    def _add_run(self, nodes: Sequence[TracedNode]) -> None:
        with self._shared.fakes.shape_env.suppress_guards():
            for node in nodes:
                self._move_to(self._shared.scopes[node.scope])
                self.add_node(node)
        self._move_to(self._shared.scopes[0])

    def module(self) -> fx.GraphModule:
        kept = set(self.graph.nodes) if self._checkpoints else set()
        for added, policy in self._checkpoints:
            if nodes := [node for node in added if node in kept]:
                backward_passes.outline(self.graph, self.attributes, nodes, policy)
        self._checkpoints.clear()
        return super().module()

    def _add_call_of_graphs(self, node: TracedNode) -> None:
        body = self._shared.graph(node.kwargs[0])
        last = getattr(body.nodes[-1], "target", None) if body.nodes else None
        if last is ATTACH:
            self._add_custom_gradient(node, body)
        elif last is FLEX:
            self._add_flex_attention(node, body)
        else:
            super()._add_call_of_graphs(node)

    def _add_flex_attention(self, node: TracedNode, body: Graph) -> None:
        *nodes, flex = body.nodes
        meta, captured = self._meta(node.site), self.argument(node.args[1])
        given = [it.results[0] for it in nodes if it.target is FLEX_ARGUMENT]
        functions, buffers = [], []
        for taken, answer in zip((given, given[1:]), flex.args[-1], strict=True):
            builder = _BodyBuilder(self._shared, {})
            for value in (*taken, *body.inputs, *given[: -len(taken)]):
                builder.values[value] = builder.placeholder()
                builder._set_value(builder.values[value].meta, value)
            for inner in nodes:
                if inner.target is not FLEX_ARGUMENT:
                    builder.add_node(inner)
            builder.graph.output(builder.argument(answer))
            kept = flex_attention.as_function(builder.graph, len(taken))
            name = self._shared.numbered("flex_function")
            self.attributes[name] = builder.module()
            functions.append(self._refer_to(name, meta))
            buffers.append(tuple(captured[at] for at in kept))

        def outer(value: Any) -> Any:
            return captured[body.inputs.index(value)] if type(value) is Value else value

        args = flex_attention.arguments(flex.args, outer, functions, buffers)
        self._unpack(self._add(higher_order.flex_attention, args, {}, meta), node.results)

    def _add_custom_gradient(self, node: TracedNode, body: Graph) -> None:
        name, meta = self._shared.numbered("backward"), self._meta(node.site)
        self.attributes[name] = self._backward_of(body)
        operands = self._refer_to(name, meta), *self.argument(node.args[1])
        self._unpack(self._add(backward_passes.attached, operands, {}, meta), node.results)

    def _backward_of(self, body: Graph) -> fx.GraphModule:
        """It takes the body's inputs and the outputs' gradients. See `_trace/custom_gradients`."""
        *nodes, attach = body.nodes
        outputs, inputs, gradients = attach.args
        given = [node.results[0] for node in nodes if node.target is GRADIENT_OF]
        builder = _BodyBuilder(self._shared, {})
        for value in (*body.inputs, *given):
            builder.values[value] = builder.placeholder()
            builder._set_value(builder.values[value].meta, value)
        builder._add_run([node for node in nodes if node.target is not GRADIENT_OF])
        builder.graph.output(tuple(builder.argument(gradients)))
        module = builder.module()
        module.meta["used"] = [at for at, it in enumerate(body.inputs) if builder.values[it].users]
        module.meta["outputs"] = [body.inputs.index(value) for value in outputs]
        module.meta["inputs"] = [body.inputs.index(value) for value in inputs]
        return module

    def add_output(self, outputs: list[Any]) -> None:
        self.finish(tuple(self.argument(outputs)))
        for node in self.graph.find_nodes(op="placeholder"):
            # A compiler may need a symbol that no node uses, for the size of another input.
            given = node.meta["val"]
            if not (node.users or (isinstance(given, torch.SymInt) and given.node.expr.is_Symbol)):
                self.graph.erase_node(node)

    def _add_scalar(self, node: TracedNode, args: tuple, meta: dict) -> Any:
        """It is computed even if it is known: other calls of the function may know less."""
        self._droppable.append(
            self._add(node.target, args, {}, self._set_value(meta, *node.results))
        )
        return self._droppable[-1]

    def _add_operator(self, node: TracedNode) -> None:
        given = (*node.args, *node.kwargs.values())
        lifted = next((it for it in given if type(it) is Value and it.is_lifted), None)
        is_detach = node.target is torch.ops.aten.detach_.default
        if is_detach and not self._shared.fakes.meta(node.args[0].meta).requires_grad:
            self.values[node.results[0]] = self.argument(node.args[0])
        elif lifted is None:
            super()._add_operator(node)
        else:
            leading = given[: 2 if node.target is torch.ops.aten.select.int else 1]
            target, args = self.lifted_form(node.target, tuple(self.argument([*leading, lifted])))
            super()._add_operator(node._replace(target=target, args=list(args), kwargs={}))

    def _marker(self, function: Any, *args: Any) -> fx.Node:
        name = self._shared.name(function.__name__)
        return append_node(self.graph, "call_function", function, args, {}, name)

    def _move_to(self, wanted: Scope) -> None:
        """Scopes nest, so one that must end first ends those inside it."""
        if wanted.attention != self._attention:
            names = wanted.attention or private.attention_kernels()
            self._marker(allow_attention_kernels, *(it.name for it in names))
            self._attention = wanted.attention
        while self._open:
            own = self._scope
            has_grad_scope = any(opener is None for _, opener in self._open)
            if own.autocasts == wanted.autocasts[: len(own.autocasts)] and not (
                has_grad_scope and own.grad_enabled != wanted.grad_enabled
            ):
                break
            self._scope, opener = self._open.pop()
            if opener is None:
                self._marker(private.set_grad_enabled, self._scope.grad_enabled)
            else:
                self._marker(private.exit_autocast, opener)
        if self._scope.grad_enabled != wanted.grad_enabled:
            self._marker(private.set_grad_enabled, wanted.grad_enabled)
            self._open.append((self._scope, None))
            self._scope = self._scope._replace(grad_enabled=wanted.grad_enabled)
        for arguments in wanted.autocasts[len(self._scope.autocasts) :]:
            self._open.append((self._scope, self._marker(private.enter_autocast, *arguments)))
            self._scope = self._scope._replace(autocasts=(*self._scope.autocasts, arguments))


class _BodyBuilder(FunctionBuilder):
    """A function is compiled with symbols of its own, so it binds none of the program's."""

    def _note_new_symbols(self, node: fx.Node) -> None:
        pass


class _DriverBuilder(FunctionBuilder):
    """Nothing compiles the driver, so it needs no fake tensors."""

    def _set_value(self, meta: dict, value: Value) -> dict:
        meta["val"] = None if value.meta >= 0 else self._shared.fakes.value(value.scalar)
        return meta

    def _input_meta(self, value: Value) -> dict:
        return self._set_value({}, value)


def input_names(module: fx.GraphModule) -> list[str]:
    """The program's inputs that a driver, or a whole graph, takes."""
    return [node.meta["input_name"] for node in module.graph.find_nodes(op="placeholder")]


def whole_module(
    program: _core.TracedProgram, scopes: list[Scope], fakes: Fakes, weights: dict[str, bool]
) -> fx.GraphModule:
    """The flat program. Each placeholder has its example as its `val`."""
    shared = Shared(program, scopes, fakes)
    builder, root = FunctionBuilder(shared, weights), shared.graph(program.root)
    with fakes.shape_env.suppress_guards():
        builder.add_inputs(root.inputs)
    builder.add_in_scopes(root.nodes)
    builder.add_output(root.outputs)
    module = builder.module()
    private.mark_static_inputs(module, [name in weights for name in input_names(module)])
    private.attach_hook_graphs(module)
    return module


class TracedSource(Source):
    """`weights` names the inputs that stay from call to call, and says which are leaves."""

    def __init__(
        self,
        folded: _core.TracedProgram,
        scopes: list[Scope],
        fakes: Fakes,
        weights: dict[str, bool],
    ) -> None:
        assert folded.folding is not None
        self.folding, self._weights = folded.folding, weights
        self._shared = Shared(folded, scopes, fakes)
        self._tensor = functools.cache(self._new_tensor)

    def graph(self, number: int) -> Graph:
        return self._shared.graph(number)

    def emitter(self, is_driver: bool) -> FunctionBuilder:
        shared = self._shared
        # Names count from zero in each function, so that PyTorch's disk caches find it again.
        own = Shared(shared.program, shared.scopes, shared.fakes)
        return (_DriverBuilder if is_driver else _BodyBuilder)(own, self._weights)

    def _new_tensor(self, meta: int) -> torch.Tensor:
        fakes = self._shared.fakes
        with fakes.shape_env.suppress_guards():
            return fakes.tensor(meta, 0, {}).requires_grad_(fakes.meta(meta).requires_grad)

    def example(self, value: Value) -> Any:
        return (
            self._shared.fakes.value(value.scalar) if value.meta < 0 else self._tensor(value.meta)
        )

    def storage(self, value: Value) -> int | None:
        return None if value.meta < 0 else value.storage

    def is_static(self, value: Value) -> bool:
        return value.name in self._weights

    def is_leaf(self, value: Value) -> bool:
        return self._weights.get(value.name, False) or not self.example(value).requires_grad

    def is_local(self, nodes: Sequence[TracedNode]) -> bool:
        return any(
            any(self.is_local(self.graph(body).nodes) for body in node.kwargs)
            if type(node.target) is str
            else getattr(node.target, "namespace", "aten") not in ("aten", "prims")
            for node in nodes
        )

    def scope_key(self, nodes: Sequence[TracedNode]) -> Hashable:
        """The engine knows a scope only by its number."""
        return tuple(self._shared.scopes)

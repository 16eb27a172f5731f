"""The FX graph of a captured call, in the form that Dynamo gives a backend."""

from typing import Any

import torch
from torch import fx

from refold import _core
from refold._emit.graphs import GraphBuilder, Shared, Value, append_node
from refold._torch import private
from refold._trace.fakes import Fakes
from refold._trace.scopes import Scope


class _Computed(torch.autograd.Function):
    """Makes a tensor one that needs a gradient and is no leaf, so that it may be written."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, _leaf: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor


class FlatGraph(GraphBuilder):
    """`inputs` names the program's inputs that it takes."""

    checked_casts = frozenset()

    def __init__(
        self,
        program: _core.TracedProgram,
        scopes: list[Scope],
        fakes: Fakes,
        weights: dict[str, bool],
    ) -> None:
        super().__init__(Shared(program, scopes, fakes), scopes[0])
        self._written = {storage for _, storage in program.written()}
        # For each open scope, the one around it, and the node that has opened an autocast.
        self._open: list[tuple[Scope, fx.Node | None]] = []
        self.trains = False
        values, nodes, outputs = self._shared.graph(program.root)
        inputs = {}
        with fakes.shape_env.suppress_guards():
            for value in values:
                if value.meta < 0 and type(size := fakes.value(value.scalar)) is int:
                    self._nodes[value] = size
                    continue
                is_weight = value.name in weights
                meta = self._set_value({}, value, is_weight and weights[value.name])
                node = self._nodes[value] = self.add_placeholder(value.name, meta)
                inputs[node] = value.name, is_weight, value.scalar == value.name
            self.trains = False
            self.add_nodes(nodes, 0, len(nodes), None)
        self._move_to(scopes[0])
        self.finish(tuple(self.argument(outputs)))
        for node, (_, _, is_symbol) in list(inputs.items()):
            if not (node.users or is_symbol):
                self.graph.erase_node(node)
                del inputs[node]
        self.inputs = [name for name, _, _ in inputs.values()]
        self.examples = [node.meta["val"] for node in inputs]
        # Its Python code is generated only if the graph is compiled whole.
        self.module = private.LazyGraphModule(self.attributes, self.graph)
        private.mark_static_inputs(self.module, [is_weight for _, is_weight, _ in inputs.values()])

    def _set_value(self, meta: dict, value: Value, is_leaf: bool = False) -> dict:
        fakes = self._shared.fakes
        if value.meta < 0:
            meta["val"] = fakes.value(value.scalar)
            return meta
        meta["val"] = tensor = fakes.tensor(value.meta, value.storage, self._storages)
        if fakes.meta(value.meta).requires_grad:
            self.trains |= self._scope.grad_enabled
            if is_leaf or value.storage not in self._written:
                tensor.requires_grad = True
            else:
                with torch.enable_grad():
                    _Computed.apply(tensor, torch.empty((), requires_grad=True))
        return meta

    def _add_scalar(self, target: Any, args: tuple, meta: dict) -> Any:
        """Each layer computes its own, or the first would differ from the others."""
        self._scalars.clear()
        return super()._add_scalar(target, args, meta)

    def _add_operator(self, node: tuple) -> None:
        target, args, _, results, *_ = node
        is_detach = target is torch.ops.aten.detach_.default
        if is_detach and not self._shared.fakes.meta(args[0].meta).requires_grad:
            self._nodes[results[0]] = self.argument(args[0])
        else:
            super()._add_operator(node)

    def _add_scope(
        self, nodes: list[tuple], start: int, end: int, flat: int | None
    ) -> tuple[int, int | None]:
        self._move_to(self._shared.scopes[nodes[start][5]])
        return start, flat

    def _marker(self, function: Any, *args: Any) -> fx.Node:
        name = self._shared.name(function.__name__)
        return append_node(self.graph, "call_function", function, args, {}, name)

    def _move_to(self, wanted: Scope) -> None:
        """Scopes nest, so one that must end first ends those inside it."""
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

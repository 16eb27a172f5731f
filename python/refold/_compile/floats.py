"""Takes the symbolic floats out of a graph, since no call can pass one.

Dynamo passes a dynamic float as a float64 tensor, and reads it with `item`. Where the tensor can
stand for the number, it is used as it is. Otherwise the graph is guarded on the value, as PyTorch's
own compilers do.
"""

from typing import Any

import torch
from torch import fx

from refold import _core
from refold._compile.table import TABLE
from refold._fx.examples import example
from refold._fx.observer import Observer
from refold._fx.symbols import Unsupported
from refold._fx.watcher import operator_name
from refold._torch import private
from refold._torch.ambient import dtype_name


def _is_read_float(node: fx.Node) -> bool:
    value = example(node)
    return (
        isinstance(value, torch.SymFloat)
        and value.node.has_hint()
        and [used.op for used in node.all_input_nodes] == ["placeholder"]
        and torch.is_tensor(example(node.all_input_nodes[0]))
    )


class _Uses:
    """Finds the calls that are one liftable operator, once for each target."""

    def __init__(self) -> None:
        self._observer = Observer()
        self._operators: dict[Any, Any] = {}

    def with_tensor(self, user: fx.Node, number: fx.Node) -> tuple[Any, fx.Node] | None:
        if user.kwargs or len(user.args) != 2 or len(user.all_input_nodes) != 2:
            return None
        tensor = next(used for used in user.all_input_nodes if used is not number)
        value = example(tensor)
        if not torch.is_tensor(value):
            return None
        key = (user.target, user.args[0] is tensor)
        if key not in self._operators:
            self._operators[key] = self._observer.observe(user).with_number
        if self._operators[key] is None:
            return None
        aten = self._operators[key][0]
        facts = (dtype_name(value.dtype), str(value.device), value.dim())
        return (aten, tensor) if _core.can_lift_number(operator_name(aten), *facts) else None


def _fixed(node: fx.Node) -> float:
    value, name = example(node), node.all_input_nodes[0].name
    frame = getattr(private.CompileContext.current_compile_id(), "frame_id", None)
    if TABLE.fixed_floats.setdefault((frame, name), value.node.hint) != value.node.hint:
        raise Unsupported(f"the float {name} changes between calls")
    return float(value)


def without_symbolic_floats(module: fx.GraphModule) -> fx.GraphModule:
    """The module itself, if it has none."""
    floats = [node for node in module.graph.nodes if _is_read_float(node)]
    if not floats:
        return module
    uses = _Uses()
    env: dict[fx.Node, Any] = {}
    on_tensors: dict[fx.Node, tuple[Any, fx.Node, fx.Node]] = {}
    for node in floats:
        forms = {user: uses.with_tensor(user, node) for user in node.users}
        env[node] = None if all(forms.values()) else _fixed(node)
        if env[node] is None:
            on_tensors |= {
                user: (*form, node.all_input_nodes[0]) for user, form in forms.items() if form
            }

    graph = fx.Graph()
    for node in module.graph.nodes:
        if node in on_tensors:
            aten, *operands = on_tensors[node]
            env[node] = graph.create_node(
                "call_function", aten, tuple(env[it] for it in operands), name=node.name
            )
            env[node].meta = dict(node.meta)
        elif node not in env:
            value = example(node)
            if (
                isinstance(value, torch.SymFloat)
                and value.node.expr.is_number
                and node.op != "placeholder"
            ):
                # It follows from those that were fixed.
                env[node] = float(value)
                continue
            env[node] = graph.node_copy(node, env.__getitem__)
            private.copy_input_source(node, env[node])
    return private.with_graph(module, graph, private.children(module))

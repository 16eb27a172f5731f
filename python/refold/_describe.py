"""Describes an FX graph to the engine, which answers with the regions that can share a body.

A node that returns a tuple and the `getitem` nodes that take it apart count as one node.
"""

import operator
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from refold import _core
from refold._targets import Behaviour, behaviour
from refold._values import (
    NO_EXAMPLE,
    Incomparable,
    ValueDescriber,
    constant,
    example,
    expressions,
    is_plain_tensor,
    storage_key,
)

_OPENS_SCOPE = re.compile(r"_enter|increment_nesting|_disable$")
_CLOSES_SCOPE = re.compile(r"_exit|decrement_nesting|_enable$")


@dataclass
class Value:
    """A result of `node`, or with `index` an item of it. `readers` are the nodes that hold it."""

    node: fx.Node
    index: int | None
    example: Any
    readers: list[fx.Node] = field(default_factory=list)


@dataclass
class Settings:
    min_nodes: int
    pure: Collection[str]
    grad_enabled: bool = True
    # Whether a size in a region may depend on data.
    allows_data_dependence: bool = True
    # The inputs that need a gradient although their examples do not say so.
    trained: Collection[str] = ()
    # The nodes that something outside the graph refers to by name.
    named: Collection[str] = ()


def _items(node: fx.Node) -> list[Any] | None:
    """The items of a tuple that is only ever taken apart."""
    value = example(node)
    if not isinstance(value, tuple | list) or any(isinstance(item, tuple | list) for item in value):
        return None
    is_taken_apart = all(
        user.target is operator.getitem and type(user.args[1]) is int for user in node.users
    )
    return list(value) if is_taken_apart else None


def _module_path(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack")
    path = (
        re.sub(r"^L\['\w+'\]|\._modules|\]|'", "", next(reversed(stack.values()))[0])
        if stack
        else ""
    )
    return path.replace("[", ".").lstrip(".")


class Description:
    """`nodes` and `values` are indexed by the numbers in the engine's answer."""

    def __init__(self, module: fx.GraphModule, settings: Settings) -> None:
        self.nodes: list[fx.Node] = []
        self.values: list[Value] = []
        self.numbers: dict[fx.Node, int] = {}
        self._module, self._settings = module, settings
        self._graph = _core.Graph()
        self._describer = ValueDescriber(self._graph)
        self._grad_enabled = settings.grad_enabled
        self._open_scopes = 0
        self._state_changes = 0
        self._lines: dict[str, str] = {}
        calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
        self.behaviours = {node: behaviour(node, settings.pure) for node in calls}
        self._written_unseen = self._find_unexplained_writes()
        for node in module.graph.nodes:
            self._add(node)
            if node.name in settings.named and node in self.numbers:
                self._graph.add_output(self.numbers[node])

    def find_regions(
        self, name: str, check: Callable[[list[int], list[int]], int | None] | None = None
    ) -> tuple[_core.Report, list[list[_core.Call]]]:
        return self._graph.find_regions(name, self._settings.min_nodes, check)

    def _find_unexplained_writes(self) -> set[int]:
        """Storages whose versions moved in Dynamo's run, with no node known to write them."""

        def tensors(nodes: Any) -> list[torch.Tensor]:
            found: list[Any] = []
            fx.node.map_arg(nodes, lambda node: found.append(node.meta.get("example_value")))
            return [value for value in found if is_plain_tensor(value) and not value.is_inference()]

        made = {
            storage_key(tensor) for tensor in tensors(list(self.behaviours)) if tensor._version > 0
        }
        explained = [
            known.written if not known.refusal else node.args
            for node, known in self.behaviours.items()
        ]
        return made - {storage_key(tensor) for tensor in tensors(explained)}

    def _add(self, node: fx.Node) -> None:
        if node in self.numbers:
            return
        if node.op == "output":
            for used in node.all_input_nodes:
                self._graph.add_output(self.numbers[used])
        elif node.op in ("placeholder", "get_attr"):
            value = example(node)
            if node.op == "get_attr" and "example_value" not in node.meta:
                stored = operator.attrgetter(node.target)(self._module)
                value = stored if isinstance(stored, torch.Tensor) else value
            described = self._describer.describe(value, node.name in self._settings.trained)
            self.numbers[node] = self._graph.add_input(described, node.name)
            self.values.append(Value(node, None, value, [node]))
        else:
            self._add_call(node)

    def _flatten(self, argument: Any, items: list[object]) -> None:
        if isinstance(argument, fx.Node):
            items.append(_core.Use(self.numbers[argument]))
        elif isinstance(argument, tuple | list | slice):
            parts = (
                (argument.start, argument.stop, argument.step)
                if isinstance(argument, slice)
                else argument
            )
            items.append(_core.Spelled(f"{type(argument).__name__} of {len(parts)}"))
            for part in parts:
                self._flatten(part, items)
        else:
            items.append(constant(argument))

    def _argument(self, argument: Any, has_schema: bool) -> object:
        items: list[object] = []
        self._flatten(argument, items)
        if not isinstance(argument, tuple | list | slice):
            return items[0]
        # A schema makes no difference between a tuple and a list, but indexing does.
        is_flat = not isinstance(argument, slice) and len(items) == len(argument) + 1
        return items[1:] if has_schema and is_flat else items

    def _track_state(self, node: fx.Node, known: Behaviour) -> None:
        if node.target is torch._C._set_grad_enabled and isinstance(node.args[0], bool):
            self._grad_enabled = node.args[0]
        elif _OPENS_SCOPE.search(known.name):
            self._open_scopes += 1
        elif _CLOSES_SCOPE.search(known.name) and self._open_scopes > 0:
            self._open_scopes -= 1
        elif (
            not known.has_rule
            and (example(node) is None or example(node) is NO_EXAMPLE)
            and not self._open_scopes
        ):
            self._state_changes += "assert" not in known.name and "_check" not in known.name

    def _caution(self, node: fx.Node, known: Behaviour, results: list[Any]) -> str:
        """Why even a trusted function must stay in the caller here."""
        touched = results + [
            self.values[self.numbers[used]].example for used in node.all_input_nodes
        ]
        tensors = [value for value in touched if isinstance(value, torch.Tensor)]
        if self._open_scopes:
            return "runs in a scope, such as autocast or vmap, that the graph opens"
        needs_example = not known.has_rule and node.target is not operator.setitem
        if needs_example and any(value is NO_EXAMPLE for value in touched):
            return "has no example of its values; export or compile the module first"
        if not all(map(is_plain_tensor, tensors)):
            return "uses a tensor that is not a plain strided one"
        if self._written_unseen and any(
            storage_key(tensor) in self._written_unseen for tensor in tensors
        ):
            return "uses a tensor that something writes to"
        if not self._settings.allows_data_dependence and any(
            symbol.name.startswith("u")
            for value in touched
            for size in expressions(value)
            for symbol in size.free_symbols
        ):
            return "has a size that depends on data"
        return ""

    def _add_call(self, node: fx.Node) -> None:
        known, items = self.behaviours[node], _items(node)
        results = [example(node)] if items is None else items
        call = _core.Node()
        call.op = known.name
        call.state_changes = self._state_changes
        caution = self._caution(node, known, results)
        try:
            call.arguments = [
                self._argument(a, known.has_rule) for a in (*node.args, *node.kwargs.values())
            ]
            call.names = [""] * len(node.args) + list(node.kwargs)
        except Incomparable as error:
            call.arguments = [_core.Use(self.numbers[used]) for used in node.all_input_nodes]
            caution = str(error)
        call.refusal = (caution or known.refusal) if known.has_rule else (known.refusal or caution)
        # A rule also tells the aliasing, which a loaded program does not record.
        call.uses_rule = not caution and known.has_rule
        call.results = [self._describer.describe(result) for result in results]
        writes: list[int] = []
        fx.node.map_arg(known.written, lambda written: writes.append(self.numbers[written]))
        call.writes, call.is_random, call.grad_enabled = writes, known.is_random, self._grad_enabled
        stack = node.meta.get("stack_trace") or ""
        if stack not in self._lines:
            self._lines[stack] = _core.user_source_line(stack)
        call.name, call.source, call.module = node.name, self._lines[stack], _module_path(node)

        first = self._graph.add_node(call)
        self.nodes.append(node)
        self.values += [
            Value(node, None if items is None else i, result) for i, result in enumerate(results)
        ]
        for reader in [node] if items is None else node.users:
            self.numbers[reader] = first + (0 if items is None else reader.args[1] % len(items))
            self.values[self.numbers[reader]].readers.append(reader)
        if known.refusal:
            self._track_state(node, known)

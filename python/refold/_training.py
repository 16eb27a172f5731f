"""What a call must respect when PyTorch differentiates it as a whole.

Its backward pass takes a missing gradient for zero, which turns into NaN behind a `sqrt` or a
`log`, and fails on a lazily conjugated one. It also saves every operand, needed or not.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from refold import _core
from refold._describe import Description
from refold._values import is_plain_tensor, storage_key


def _needs_gradient(value: Any) -> bool:
    return is_plain_tensor(value) and value.requires_grad


class Training:
    def __init__(self, module: fx.GraphModule, described: Description) -> None:
        self._described = described
        # By storage: a bit for each output of the graph that its gradient comes from.
        self._reaches: dict[int, int] = defaultdict(int)
        self._last_writer: dict[int, fx.Node] = {}
        results = defaultdict(list)
        for value in described.values:
            results[value.node].append(value.example)
        for position, output in enumerate(self._examples(module.graph.output_node().args)):
            if _needs_gradient(output):
                self._reaches[storage_key(output)] |= 1 << position
        for node in reversed(described.nodes):
            self._trace_back(node, results[node])

    def _examples(self, arguments: Any) -> list[Any]:
        numbers: list[int] = []
        fx.node.map_arg(arguments, lambda node: numbers.append(self._described.numbers[node]))
        return [self._described.values[number].example for number in numbers]

    def _trace_back(self, node: fx.Node, results: list[Any]) -> None:
        known = self._described.behaviours[node]
        written = [value for value in self._examples(known.written) if is_plain_tensor(value)]
        may_write = (
            self._examples(node.all_input_nodes)
            if known.refusal and not known.has_rule
            else written
        )
        for value in filter(is_plain_tensor, may_write):
            self._last_writer.setdefault(storage_key(value), node)
        reach = 0
        for value in filter(_needs_gradient, results + written):
            reach |= self._reaches[storage_key(value)]
        # `expand_as`, `to` and their kin only look at their second tensor.
        only_looks = known.name.endswith(("_as", ".to"))
        for value in filter(
            _needs_gradient, self._examples(node.args[:1] if only_looks else node.all_input_nodes)
        ):
            self._reaches[storage_key(value)] |= reach

    def find_partial_gradient(self, operands: list[int], results: list[int]) -> int | None:
        """The position of a result that may get no gradient when another does, or a complex one."""
        values = self._described.values
        if not any(_needs_gradient(values[number].example) for number in operands):
            return None
        reaches = {}
        for position, number in enumerate(results):
            result: torch.Tensor = values[number].example
            if result.is_complex():
                return position
            if result.requires_grad:
                reaches[position] = self._reaches[storage_key(result)]
            elif result.is_floating_point():
                return position
        usual = max(reaches.values(), key=int.bit_count, default=0)
        return next((position for position, reach in reaches.items() if reach != usual), None)

    def operands_to_clone(self, calls: list[_core.Call]) -> set[int]:
        """The positions at which some call's operand is written later. All calls clone those."""
        positions = set()
        for call in calls:
            for position, number in enumerate(call.operands):
                value = self._described.values[number].example
                writer = (
                    self._last_writer.get(storage_key(value)) if is_plain_tensor(value) else None
                )
                if writer is not None and writer > self._described.nodes[call.nodes[-1]]:
                    positions.add(position)
        return positions

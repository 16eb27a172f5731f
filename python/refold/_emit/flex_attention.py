"""The call of flex attention that a trace has recorded. See `_trace/flex_attention.py`."""

import json
from collections.abc import Callable
from typing import Any

from torch import fx

from refold._trace.flex_attention import SIZE, TENSOR


def as_function(graph: fx.Graph, argument_count: int) -> list[int]:
    """Drops what the result does not need. Returns the positions of the captured values that stay,
    among those that follow the arguments."""
    graph.eliminate_dead_code()
    captured = graph.find_nodes(op="placeholder")[argument_count:]
    kept = [at for at, node in enumerate(captured) if node.users]
    for node in captured:
        if not node.users:
            graph.erase_node(node)
    return kept


def arguments(
    recorded: list[Any],
    outer: Callable[[Any], Any],
    functions: list[fx.Node],
    buffers: list[tuple[Any, ...]],
) -> tuple[Any, ...]:
    """Those of PyTorch's operator. `outer` gives what stands for a value of the recorded body."""
    operands, block_tensors, block_sizes, text, _ = recorded
    form, scale, options = json.loads(text)
    parts = {TENSOR: map(outer, block_tensors), SIZE: map(outer, block_sizes)}
    block_mask = [next(parts[it]) if it in (TENSOR, SIZE) else it for it in form]
    score_mod, mask_mod = functions
    return *map(outer, operands), score_mod, (*block_mask, mask_mod), scale, options, *buffers

"""What a function's graph calls to shape its backward pass: checkpoints and custom gradients."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from refold._torch import private


def recomputed(module: fx.GraphModule, *operands: Any) -> Any:
    """A compiler that traces it gets tags, and keeps the draws by itself. The tags alone do not."""
    if private.dispatch_mode_count():
        return private.tag_checkpoint(module, *operands, use_reentrant=False)
    contexts = module.meta.get(private.CHECKPOINT_CONTEXTS, noop_context_fn)
    return checkpoint(module.forward, *operands, use_reentrant=False, context_fn=contexts)


def outline(
    graph: fx.Graph,
    attributes: dict[str, Any],
    nodes: list[fx.Node],
    policy: Callable[[], Any] | None,
) -> None:
    """`nodes` follow each other in `graph`."""
    inside, body, copies = set(nodes), fx.Graph(), dict[fx.Node, fx.Node]()
    operands = [it for node in nodes for it in node.all_input_nodes if it not in inside]
    operands = list(dict.fromkeys(operands))
    for at, operand in enumerate(operands):
        copies[operand] = body.placeholder(f"operand_{at}")
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
    results = [node for node in nodes if not inside.issuperset(node.users)]
    body.output(tuple(copies[node] for node in results))
    name = f"checkpoint_{len(attributes)}"
    attributes[name] = module = fx.GraphModule(attributes, body)
    if policy is not None:
        module.meta[private.CHECKPOINT_CONTEXTS] = policy
    with graph.inserting_before(nodes[0]):
        call = graph.call_function(recomputed, (graph.create_node("get_attr", name), *operands))
        for at, node in enumerate(results):
            item = graph.call_function(operator.getitem, (call, at))
            item.meta = dict(node.meta)
            node.replace_all_uses_with(item, lambda user: user not in inside)
    for node in reversed(nodes):
        graph.erase_node(node)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, backward: fx.GraphModule, *operands: Any) -> Any:
        context.backward_graph = backward
        context.operands = [None if torch.is_tensor(it) else it for it in operands]
        context.saved_at = [at for at in backward.meta["used"] if torch.is_tensor(operands[at])]
        context.save_for_backward(*(operands[at] for at in context.saved_at))
        outputs = tuple(operands[at].clone() for at in backward.meta["outputs"])
        context.layouts = [it.stride() for it in outputs]
        return outputs

    @staticmethod
    def backward(context: Any, *given: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "refold has no gradient of a custom backward pass, as create_graph needs"
            )
        backward, operands = context.backward_graph, list(context.operands)
        for at, tensor in zip(context.saved_at, context.saved_tensors, strict=True):
            operands[at] = tensor
        # The trace has taken each to be laid out as its output is.
        laid_out = [
            it.new_empty_strided(it.shape, strides).copy_(it)
            for it, strides in zip(given, context.layouts, strict=True)
        ]
        with torch.no_grad():
            found = backward(*operands, *laid_out)
        gradients: list[Any] = [None] * len(operands)
        for at, gradient in zip(backward.meta["inputs"], found, strict=False):
            gradients[at] = gradient if gradients[at] is None else gradients[at] + gradient
        return None, *gradients


def attached(backward: fx.GraphModule, *operands: Any) -> Any:
    """The operands at `meta["outputs"]`, whose gradients `backward` takes to `meta["inputs"]`."""
    return _Attached.apply(backward, *operands)

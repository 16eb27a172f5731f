"""Custom operators whose backward pass cannot be traced, as when it loops over data.

A compiler gets one operator of refold's in that place, which runs the pass on real tensors.
"""

import ast
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refold._torch import private

# In the text of a call, it stands for the next tensor.
_TENSOR = b"tensor"
_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")


class _Replay(private.TorchDispatchMode):
    """Beneath autograd, it answers for the operator with results that are known."""

    def __init__(self, operator: Any, results: Any) -> None:
        super().__init__()
        self._operator, self._results, self.count = operator, results, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not self._operator:
            return func(*args, **(kwargs or {}))
        self.count += 1
        return self._results


def _bind(call: str, tensors: Sequence[Tensor]) -> tuple[Any, tuple, dict[str, Any]]:
    name, arguments = ast.literal_eval(call)
    given = iter(tensors)
    args, kwargs = private.pytree.tree_map(
        lambda it: next(given) if it == _TENSOR else it, arguments
    )
    return functools.reduce(getattr, name.split("."), torch.ops), args, kwargs


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """A kernel runs without it."""
    excluded = private.excluded_keys()
    for name in _AUTOGRAD_KEYS:
        excluded = excluded.remove(getattr(torch.DispatchKey, name))
    with private.ForceKeys(private.included_keys(), excluded), torch.enable_grad():
        yield


def _gradients(
    call: str,
    operands: list[Tensor],
    wanted: list[bool],
    results: list[Tensor],
    given: list[Tensor],
    autocast: torch.dtype | None,
) -> list[Tensor]:
    """Of the operands that are wanted. Each is new memory, laid out like its operand."""
    with _with_autograd():
        leaves = [
            it.detach().requires_grad_(wants) for it, wants in zip(operands, wanted, strict=True)
        ]
        operator, args, kwargs = _bind(call, leaves)
        known = tuple(it.detach() for it in results)
        with (
            torch.autocast(results[0].device.type, autocast, autocast is not None, False),
            _Replay(operator, known if len(known) > 1 else known[0]),
        ):
            outputs = private.tree_leaves(operator(*args, **kwargs))
        pairs = [pair for pair in zip(outputs, given, strict=True) if pair[0].requires_grad]
        leaves = [it for it in leaves if it.requires_grad]
        found = torch.autograd.grad(
            [it for it, _ in pairs], leaves, [it for _, it in pairs], materialize_grads=True
        )
    taken, gradients = {*map(private.storage_id, (*operands, *results, *given))}, []
    for leaf, gradient in zip(leaves, found, strict=True):
        layout = torch.empty_like(leaf, device="meta").stride(), 0
        is_own = not gradient.is_sparse and private.storage_id(gradient) not in taken
        if not (is_own and (gradient.stride(), gradient.storage_offset()) == layout):
            gradient = torch.empty_like(leaf).copy_(gradient)
        taken.add(private.storage_id(gradient))
        gradients.append(gradient.detach())
    return gradients


_library = torch.library.Library("refold", "FRAGMENT")
_library.define(
    "gradients(str call, Tensor[] operands, bool[] wanted, Tensor[] results, Tensor[] given, "
    "ScalarType? autocast) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("gradients", _gradients, "CompositeExplicitAutograd")


@functools.cache
def _register_fake() -> None:
    def fake(_call: str, operands: list[Tensor], wanted: list[bool], *_: Any) -> list[Tensor]:
        return [torch.empty_like(it) for it, wants in zip(operands, wanted, strict=True) if wants]

    torch.library.register_fake("refold::gradients", fake)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: str, *operands: Tensor) -> Any:
        operator, args, kwargs = _bind(call, operands)
        made = operator(*args, **kwargs)
        results = private.tree_leaves(made)
        device = results[0].device.type
        context.call = call
        context.autocast = torch.get_autocast_dtype(device)
        if not torch.is_autocast_enabled(device):
            context.autocast = None
        context.save_for_backward(*operands, *results)
        return made

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *given: Tensor) -> Any:
        saved, wanted = context.saved_tensors, context.needs_input_grad[1:]
        operands, results = saved[: len(wanted)], saved[len(wanted) :]
        found = iter(
            torch.ops.refold.gradients(
                context.call, operands, wanted, results, given, context.autocast
            )
        )
        return None, *(next(found) if wants else None for wants in wanted)


def with_untraced_backward(call: str, *operands: Tensor) -> Any:
    return _Call.apply(call, *operands)


def _needs_real_tensors(call: str, examples: list[Any]) -> bool:
    """It tries the backward pass on fake tensors of its own, and so adds no guard."""

    def own(example: Any) -> Tensor:
        sizes = [it if type(it) is int else it.node.hint or 2 for it in example.shape]
        wants = example.is_floating_point() or example.is_complex()
        return torch.empty(sizes, dtype=example.dtype, device=example.device, requires_grad=wants)

    has_reached_backward = False
    with (
        contextlib.suppress(Exception),
        private.without_fake_mode(),
        private.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True),
        torch.enable_grad(),
        # A checkpoint around the call must not see what this saves.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        leaves = list(map(own, examples))
        operator, args, kwargs = _bind(call, leaves)
        with torch.no_grad():
            replay = _Replay(operator, operator(*args, **kwargs))
        with replay:
            outputs = [it for it in private.tree_leaves(operator(*args, **kwargs)) if it.grad_fn]
        # One that is made of other operators would be computed again, and might draw again.
        has_reached_backward = replay.count == 1 and bool(outputs)
        leaves = [it for it in leaves if it.requires_grad]
        torch.autograd.grad(outputs, leaves, [*map(torch.empty_like, outputs)], allow_unused=True)
        return False
    return has_reached_backward


def redirect(node: fx.Node) -> None:
    """For a call of a custom operator that needs a gradient. Most are left as they are."""
    operator = node.target
    schema = private.schema(operator)
    if schema.is_mutable or any(it.alias_info or str(it.type) != "Tensor" for it in schema.returns):
        return
    operands: list[fx.Node] = []

    def plain(value: Any) -> Any:
        if isinstance(value, fx.Node):
            operands.append(value)
            return _TENSOR
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [*map(plain, value)] if isinstance(value, list | tuple) else value

    call = repr((str(operator), plain([node.args, node.kwargs])))
    examples = [it.meta.get("val", it.meta.get("example_value")) for it in operands]
    if all(map(torch.is_tensor, examples)) and _needs_real_tensors(call, examples):
        _register_fake()
        node.target, node.args, node.kwargs = with_untraced_backward, (call, *operands), {}

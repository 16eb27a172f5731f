"""Flex attention, in a compile's trace.

Its two functions must stay in one piece. So, like a custom backward pass, they are the first body
of a `cond` that is never run as one: it starts from `flex_argument` nodes and ends in `flex`.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as public

from refold._trace import size_objects, tensors
from refold._trace.operators import aten

if TYPE_CHECKING:
    from refold._trace.strict import StrictSession

torch.library.define("refold::flex_argument", "(Tensor score, int position) -> Tensor")
torch.library.define(
    "refold::flex",
    "(Tensor[] operands, Tensor[] block_tensors, SymInt[] block_sizes, str form, Tensor[] answers)"
    " -> Tensor[]",
)
FLEX_ARGUMENT, FLEX = torch.ops.refold.flex_argument.default, torch.ops.refold.flex.default
# In the `form` of a block mask, what takes the next of its tensors or of its sizes.
TENSOR, SIZE = "tensor", "size"

_PUBLIC_CODE = public.flex_attention.__code__
_BATCH_HEAD_QUERY_KEY = 4


def takes_compiled_path(_original: object) -> bool:
    """For `is_dynamo_compiling`. Otherwise `flex_attention` would warn, and start Dynamo."""
    return sys._getframe(2).f_code is _PUBLIC_CODE


def _as_autocast_does(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    is_cast = torch.is_autocast_enabled(device) and tensor.dtype is not torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if is_cast else tensor


def _hint(size: Any) -> int:
    return size if type(size) is int else size.node.hint


class FlexAttention:
    def __init__(self, session: "StrictSession") -> None:
        self._session, self._recorder = session, session.recorder
        self._is_in_function = False
        self._index_as_usual = session.handlers[Tensor.__getitem__]
        session.handlers[Tensor.__getitem__] = self._index
        session.handlers[torch.ops.higher_order.flex_attention] = self._call

    def _index(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """In the two functions, a tensor of rank 0 stands for all positions."""
        tensor, index = args
        items = list(index) if isinstance(index, tuple) else [index]
        if not (self._is_in_function and any(isinstance(it, Tensor) for it in items)):
            return self._index_as_usual(function, args, kwargs)
        if not all(isinstance(it, Tensor) or type(it) is int for it in items):
            self._session.cannot_follow("a slice beside a position, in flex attention")
        if tensor.requires_grad and torch.is_grad_enabled():
            self._session.cannot_follow("a table of flex attention that is trained")
        like = next(it for it in items if isinstance(it, Tensor))
        return aten.index.Tensor(
            tensor, [like.new_full((), it) if type(it) is int else it for it in items]
        )

    @contextlib.contextmanager
    def _in_function(self) -> Iterator[None]:
        self._is_in_function = True
        try:
            yield
        finally:
            self._is_in_function = False

    def _result(self, like: Tensor, requires_grad: bool) -> tuple:
        meta = tensors.Meta(*self._recorder.store.meta_to_python(self._recorder.facts(like)[0]))
        return meta._replace(requires_grad=requires_grad), -1

    def _results(self, query: Tensor, value: Tensor, trains: bool) -> list[tuple]:
        """The output has the query's order of dimensions. Then come two figures for each row."""
        order = sorted(range(3), key=lambda at: -_hint(query.stride(at)))
        sizes = *query.shape[:3], value.size(3)
        output = torch.empty_permuted(sizes, (*order, 3), dtype=query.dtype, device=query.device)
        rows = query.new_empty(sizes[:3], dtype=torch.float32)
        return [self._result(*it) for it in ((output, trains), (rows, trains), (rows, False))]

    def _call(self, _op: object, args: tuple, kwargs: dict) -> tuple[Tensor, ...]:
        session = self._session
        if kwargs or any(map(len, args[7:])) or session.batching.levels or self._is_in_function:
            session.cannot_follow("flex attention with buffers of its own, or under a transform")
        with session.following_functions():
            return tuple(self._record(*args[:7]))

    def _record(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Callable[..., Any],
        block_mask: tuple,
        scale: Any,
        options: dict[str, Any],
    ) -> list[Tensor]:
        session, assume = self._session, self._recorder.assume
        operands = [session.shown(_as_autocast_does(it)) for it in (query, key, value)]
        # The kernels are written for one number and size of heads.
        for size in (it.size(at) for it in operands for at in (1, 3)):
            if type(size) is not int:
                size_objects.value_of(size)
        *blocks, mask_mod = block_mask
        blocks = [session.found.as_size(it) if session.is_varying(it) else it for it in blocks]
        form = [
            TENSOR if isinstance(it, Tensor) else SIZE if issubclass(type(it), torch.SymInt) else it
            for it in blocks
        ]
        parts = (
            operands,
            [session.shown(it) for it, kind in zip(blocks, form, strict=True) if kind == TENSOR],
            [it for it, kind in zip(blocks, form, strict=True) if kind == SIZE],
            json.dumps([form, float(scale), options], default=session.as_plain),
        )
        query = operands[0]
        trains = torch.is_grad_enabled() and any(it.requires_grad for it in operands)
        results = self._results(query, operands[2], trains)
        score, position = query.new_empty(()), query.new_empty((), dtype=torch.int32)
        examples = [self._result(it, False) for it in (score, *[position] * _BATCH_HEAD_QUERY_KEY)]

        def with_functions() -> list[Tensor]:
            given = [assume(FLEX_ARGUMENT, (score, at), {}, [it]) for at, it in enumerate(examples)]
            with self._in_function():
                answers = score_mod(*given), (mask_mod or public.noop_mask)(*given[1:])
            if any(not isinstance(it, Tensor) or it.requires_grad for it in answers):
                session.cannot_follow("a function of flex attention with weights, or no tensor")
            return assume(FLEX, (*parts, [*map(session.shown, answers)]), {}, results)

        def without() -> list[Tensor]:
            return assume(FLEX, (*parts, []), {}, results)

        return session.control_flow.in_one_piece(with_functions, without)

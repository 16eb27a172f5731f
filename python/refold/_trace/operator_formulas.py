"""The backward formula of a custom operator, in a compile's trace.

It is traced as a custom `autograd.Function`'s is, so what it reads is guarded. The compiler would
trace it unwatched, and keep the result in its caches.
"""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from refold._state.layouts import Usage
from refold._torch import private
from refold._trace.custom_gradients import trains
from refold._trace.session import CannotFollow

if TYPE_CHECKING:
    from refold._trace.strict import StrictSession


def _flatten(values: tuple) -> list[Any]:
    """Autograd looks into a list of tensors, and no further."""
    return [it for value in values for it in (value if _is_tensor_list(value) else (value,))]


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(it, Tensor) for it in value)


def _regroup(items: Any, like: tuple) -> tuple:
    rest = iter(items)
    return tuple([next(rest) for _ in it] if _is_tensor_list(it) else next(rest) for it in like)


def _as_tuple(value: Any) -> tuple:
    return value if isinstance(value, tuple) else (value,)


class _FormulaCall:
    """One call of the operator, in the form of an `autograd.Function` of its flat arguments."""

    def __init__(self, formula: private.Formula, args: tuple, kwargs: dict) -> None:
        self._formula, self._args, self._kwargs = formula, args, kwargs
        self.result: Any = None

    def forward(self, context: Any) -> tuple:
        operator, setup, args = self._formula.operator, self._formula.setup, self._args
        self.result = operator(*args, **self._kwargs)
        if setup is not None:
            named = {"keyword_only_inputs": self._kwargs} if self._kwargs else {}
            setup(ctx=context, inputs=args, output=self.result, **named)
        return tuple(_flatten(_as_tuple(self.result)))

    def backward(self, context: Any, *gradients: Any) -> list[Any]:
        context.needs_input_grad = _regroup(context.needs_input_grad, self._args)
        found = self._formula.backward(context, *_regroup(gradients, _as_tuple(self.result)))
        # It need not answer for trailing arguments that have their defaults.
        padded = (*_as_tuple(found), *[None] * len(self._args))
        return [
            it
            for argument, own in zip(self._args, padded, strict=False)
            for it in ((own or [None] * len(argument)) if _is_tensor_list(argument) else (own,))
        ]


def _cast(dtype: torch.dtype, device: str, tensor: Tensor) -> Tensor:
    is_cast = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(dtype) if is_cast and tensor.device.type == device else tensor


class FormulaHandler:
    """Of an operator that has a formula, for `__torch_function__`."""

    def __init__(self, session: "StrictSession", formula: private.Formula) -> None:
        self._session, self._formula = session, formula

    def __call__(self, function: Any, args: tuple, kwargs: dict) -> Any:
        session, formula = self._session, self._formula
        is_nested = session.batching.levels or session.control_flow.depth
        if is_nested or not trains(_flatten((*args, *kwargs.values()))):
            with private.NoAutocast():
                return function(*args, **kwargs)
        args, kwargs = private.with_defaults(formula.operator, args, kwargs)
        with session.following_functions(), contextlib.ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, formula.autocasts):
                stack.enter_context(torch.autocast(device, enabled=False))
                cast = functools.partial(_cast, formula.autocasts[device], device)
                args = private.pytree.tree_map_only(Tensor, cast, args)
            return self._record(args, kwargs)

    def _record(self, args: tuple, kwargs: dict) -> Any:
        session, formula, name = self._session, self._formula, self._formula.operator.name()
        with session.watch.paused():
            for part in filter(None, (formula.setup, formula.backward)):
                session.walk.footprint.add_root(name, part, Usage.ANY)
        call = _FormulaCall(formula, args, kwargs)
        try:
            results = session.gradients.record(
                tuple(_flatten(args)), call.forward, call.backward, formula.backward
            )
        except CannotFollow as obstacle:
            if call.result is None:
                raise
            session.failure = CannotFollow(f"{obstacle}, in the backward formula of {name}")
            raise session.failure from None
        results = _regroup(results, _as_tuple(call.result))
        return results if isinstance(call.result, tuple) else results[0]

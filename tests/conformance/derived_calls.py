"""More calls from those that were recorded: of related operators, and on other layouts."""

import contextlib
import functools
import re

import torch
from aten_calls import (
    REFUSALS,
    Call,
    copied,
    default_of,
    is_marked_written,
    map_tensors,
    parameters_of,
    tensors_in,
)


def stem(name):
    """What `add_.Scalar` shares with `add.Tensor`, `t_copy` with `t`, `__ior__` with `__or__`."""
    packet = re.sub(r"^__i(?=\w+__$)", "", name.split(".")[1])
    return re.sub(r"(?<=.)(_copy|_functional)$", "", packet.strip("_"))


def converted(value, source, target):
    """An argument of one parameter for another: unchanged, or a tensor's first element."""
    if source.type.isSubtypeOf(target.type):
        return value
    if isinstance(value, torch.Tensor) and re.search("number|float", str(target.type)):
        return value.flatten()[0].item()
    raise TypeError(f"{source.type} is no {target.type}")


def crashes(call):
    """The inner batch norms read their running statistics without checking that there are any."""
    named = call.named()
    return (
        named.get("training") is False and "momentum" in named and named.get("running_mean") is None
    )


def transferred(call, op):
    """The call's arguments given by name to a related operator, whose `out` parameters get tensors
    like the results. None if they do not fit."""
    given = {
        p.name: (value, p) for p, value in zip(parameters_of(call.op), call.arguments, strict=True)
    }
    # An in-place form calls its first parameter `self`.
    if "input" in given:
        given.setdefault("self", given["input"])
    arguments, outs = [], None
    with contextlib.suppress(*REFUSALS):
        for parameter in parameters_of(op):
            if parameter.is_out:
                outs = outs or tensors_in(call.copy().run())
                arguments.append(torch.zeros_like(outs.pop(0)))
            elif parameter.name in given:
                arguments.append(converted(*given[parameter.name], parameter))
            elif parameter.has_default_value():
                arguments.append(default_of(parameter))
            else:
                return None
        derived = Call(op, copied(arguments))
        if crashes(derived):
            return None
        derived.copy().run()
        return derived
    return None


def calls_from_kin(op, kin, count, choice):
    found = []
    for call in choice.sample(kin, len(kin)):
        if call.op is not op and (derived := transferred(call, op)):
            found.append(derived)
            if len(found) == count:
                break
    return found


def in_order(tensor, order):
    """Dense, with the dimensions in this order from the outermost."""
    return torch.empty_permuted(
        tensor.shape, order, dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)


def shuffled(tensor, choice):
    return in_order(tensor, choice.sample(range(tensor.dim()), tensor.dim()))


def channels_last(tensor, choice):
    return in_order(tensor, [0, *range(2, tensor.dim()), 1]) if tensor.dim() > 2 else tensor


def with_offset(tensor, choice):
    return tensor.new_zeros(tensor.numel() + 4)[4:].view(tensor.shape).copy_(tensor)


def with_gaps(tensor, choice):
    wider = shuffled(tensor.new_zeros([size + 1 for size in tensor.shape]), choice)
    return wider[(slice(1, None),) * tensor.dim()].copy_(tensor)


def expanded(tensor, choice):
    # Other contents could make indices and offsets invalid.
    if tensor.numel() <= 1 or not tensor.is_floating_point():
        return tensor
    return tensor.narrow(choice.randrange(tensor.dim()), 0, 1).expand(tensor.shape)


def unchanged(tensor, choice):
    return tensor


def mixed(tensor, choice):
    layout = choice.choice([unchanged, shuffled, channels_last, with_offset, with_gaps, expanded])
    return layout(tensor, choice)


def conjugated(tensor, choice):
    return tensor.conj()


def partly_conjugated(tensor, choice):
    return choice.choice([unchanged, conjugated])(tensor, choice)


def negated(tensor, choice):
    return tensor._neg_view() if is_inexact(tensor) else tensor


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def needing_gradients(call, wanted):
    """A copy of the call in which the inexact tensors at the `wanted` positions need a gradient."""
    call = call.copy()
    inexact = [
        (tensor, is_marked_written(parameter))
        for parameter, value in zip(parameters_of(call.op), call.arguments, strict=True)
        for tensor in tensors_in(value)
        if is_inexact(tensor)
    ]
    for at in wanted(range(len(inexact))):
        tensor, is_written = inexact[at]
        with contextlib.suppress(RuntimeError):
            # Autograd refuses a write to a leaf.
            if is_written:
                tensor.copy_(tensor.detach().clone().requires_grad_())
            else:
                tensor.requires_grad_()
    return call


def variants(call, choice):
    """The call itself, and on other layouts, lazy bits and settings. Each has its own tensors."""
    yield call.copy()
    tensors = tensors_in(call.arguments)
    if not tensors:
        return
    changes = [choice.choice([shuffled, with_gaps]), choice.choice([with_offset, mixed])]
    if any(t.dim() > 3 for t in tensors):
        changes.append(channels_last)
    if any(t.is_complex() for t in tensors):
        changes += [conjugated, partly_conjugated][: len(tensors)]
    if any(map(is_inexact, tensors)):
        if choice.random() < 0.3:
            changes.append(negated)
        yield needing_gradients(call, choice.choice([list, lambda all: [choice.choice(all)]]))
        if choice.random() < 0.2:
            call_without_grad = needing_gradients(call, list)
            call_without_grad.grad_enabled = False
            yield call_without_grad
        if choice.random() < 0.3:
            yield call.with_arguments(copied(call.arguments), autocast=True)
    for change in changes:
        changed = map_tensors(functools.partial(change, choice=choice), call.arguments)
        yield call.with_arguments(copied(changed))

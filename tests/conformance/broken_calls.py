"""Calls that are one change away from a valid one. PyTorch refuses many of them."""

import torch
from aten_calls import copied


def resized(tensor, sizes):
    """Its first element everywhere, which is as valid an index or a probability as it was."""
    first = tensor.flatten()[0].item() if tensor.numel() else 0
    return torch.full(sizes, first, dtype=tensor.dtype, device=tensor.device)


def changes(value):
    match value:
        case torch.Tensor():
            sizes = list(value.shape)
            yield "one more dimension", resized(value, [2, *sizes])
            if sizes:
                yield "one dimension less", resized(value, sizes[1:])
            for dim, size in enumerate(sizes):
                for name, other in (("longer", size + 1), ("empty", 0)):
                    yield name, resized(value, [*sizes[:dim], other, *sizes[dim + 1 :]])
        case bool():
            pass
        case int():
            yield from (("zero", 0), ("negative", -9), ("large", value + 9))
        case float():
            yield from (("negative", -9.0), ("large", 9.0))
        case str():
            yield "unknown", "?"
        case [first, *rest]:
            yield "an item more", [*value, value[-1]]
            yield "an item less", rest
            yield from ((f"an item {name}", [item, *rest]) for name, item in changes(first))


def broken_calls(call):
    """Each with the parameter and what was done to it."""
    for at, (parameter, value) in enumerate(call.named().items()):
        for name, changed in changes(value):
            arguments = [*call.arguments[:at], changed, *call.arguments[at + 1 :]]
            yield f"{parameter}: {name}", call.with_arguments(copied(arguments))

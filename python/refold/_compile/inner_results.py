"""Results that their own function goes on to use.

Autograd sees such a result leave the function, and not what flows back to it inside. So whoever
asks for its gradient would get a part of it, and gets an error instead.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from refold import _core
from refold._torch import private

_DETACHING = (torch.ops.aten.detach.default, "detach")


def find(results: list[Any], trained: list[int]) -> list[int]:
    """The positions in `trained` of the results that another of them is computed from."""
    waiting = [results[at] for at in trained if isinstance(results[at], fx.Node)]
    reached: set[fx.Node] = set()
    while waiting:
        node = waiting.pop()
        if node.target not in _DETACHING:
            new = set(node.all_input_nodes) - reached
            reached |= new
            waiting += new
    return [at for at in trained if results[at] in reached]


def _is_scripts_own(hook: Callable[..., Any]) -> bool:
    """Libraries that shard a model hook all its results, only to learn when its turn has come."""
    code = getattr(getattr(hook, "func", hook), "__code__", None)
    return code is None or "-packages" not in code.co_filename


def refuse_questions(*results: torch.Tensor) -> None:
    """For those of one call that leave the program."""
    references = [weakref.ref(it) for it in results]

    def check(_gradients: object) -> None:
        for tensor in (it for it in (own() for own in references) if it is not None):
            if tensor.retains_grad or any(map(_is_scripts_own, private.hooks_of(tensor))):
                raise _core.Error(
                    "retain_grad or a gradient hook was put on a tensor that compiled code has "
                    "gone on to use, so it would miss a part of its gradient. Ask for it inside "
                    "the call, as in a forward hook, or compile the modules on each side of it"
                )

    for node in {it.grad_fn for it in results if it.grad_fn is not None}:
        node.register_prehook(check)

"""Activation checkpoints, in a compile's trace. One is a scope, so a cut may go through it."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from refold._torch import private
from refold._trace.scopes import Checkpoint

if TYPE_CHECKING:
    from refold._trace.strict import StrictSession

WRITES_IN_CHECKPOINT = "a checkpoint whose function writes to state, or prints"
# They change what is checked or kept, and no result.
_OTHER_OPTIONS = (
    *("preserve_rng_state", "determinism_check", "debug", "early_stop"),
    "respect_saved_tensors_hooks",
)


class Checkpoints:
    def __init__(self, session: "StrictSession") -> None:
        self._session = session
        self._policies: list[tuple[object, Callable[[], Any]]] = []

    def _policy(self, contexts: Callable[[], Any] | None) -> Callable[[], Any] | None:
        """One object for all that are alike, so that their layers are too."""
        if contexts is None or contexts is torch.utils.checkpoint.noop_context_fn:
            return None
        with self._session.outside():
            forward = contexts()[0]
        if not isinstance(forward, private.SelectiveCheckpointMode):
            self._session.cannot_follow("a checkpoint with contexts of its own")
        is_partial = type(contexts) is functools.partial
        parts: Any = contexts
        key = (parts.func, parts.args, parts.keywords) if is_partial else contexts
        if not any(key == known for known, _ in self._policies):
            self._policies.append((key, contexts))
        return next(first for known, first in self._policies if key == known)

    def call(self, original: Any, function: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        session, scopes = self._session, self._session.scopes
        if function is None:
            session.cannot_follow("a checkpoint that is set up before it has its function")
        is_reentrant = kwargs.pop("use_reentrant", None) is not False
        policy = self._policy(kwargs.pop("context_fn", None))
        for name in _OTHER_OPTIONS:
            kwargs.pop(name, None)
        outer = scopes.current
        if not torch.is_grad_enabled() or outer.checkpoint is not None:
            return function(*args, **kwargs)
        if is_reentrant and not any(torch.is_tensor(it) and it.requires_grad for it in args):
            with torch.no_grad():
                return function(*args, **kwargs)
        effects = session.effect_count(), session.recorder.input_write_count()
        scopes.move_to(outer._replace(checkpoint=Checkpoint(policy, False)))
        scopes.label_next_node(outer._replace(checkpoint=Checkpoint(policy, True)))
        try:
            result = function(*args, **kwargs)
        finally:
            scopes.move_to(scopes.current._replace(checkpoint=None))
        # The backward pass would do them again.
        if effects != (session.effect_count(), session.recorder.input_write_count()):
            session.cannot_follow(WRITES_IN_CHECKPOINT)
        return result

"""PyTorch's own tracer, held to the same promise: that tracing changes nothing of the user's."""

import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram

from refold import _core
from refold._state import diversions
from refold._state.calls import Calls
from refold._state.events import NoEvents
from refold._state.walk import Walk
from refold._state.watch import Watch
from refold._torch import private
from refold._trace.exporting import is_to_a_buffer, keeping_generators
from refold._trace.session import state_error


def _own_object(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch marks the examples that it is given, and fuses two that are one object."""
    if type(tensor) is not torch.Tensor:
        return tensor
    own = tensor.detach().requires_grad_(tensor.requires_grad)
    vars(own).update(vars(tensor))
    return own


def _refuse(what: str) -> NoReturn:
    raise _core.LimitError(f"refold cannot watch {what}")


class _Undoing:
    """Watches the module's call within PyTorch's tracer, and undoes what it writes in Python."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._thread, self._is_inside = module, threading.get_ident(), False
        # For each changed place: its path, the line, its old value, and whether it is a buffer.
        self.changed: list[tuple[str, str, Any, bool]] = []

    def applies(self) -> bool:
        return threading.get_ident() == self._thread and not self._is_inside

    def call(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module is not self._module:
            return original(module, *args, **kwargs)
        walk = Walk(_refuse)
        walk.on_opaque = lambda *_: None
        watch = Watch(walk, contextlib.nullcontext)
        watch.on_start["logging"] = watch.run_outside
        self._is_inside = True
        with contextlib.closing(walk), contextlib.closing(watch), contextlib.ExitStack() as stack:
            walk.footprint.add_argument("", module)
            stack.callback(self._undo, walk, watch)
            stack.enter_context(Calls(watch, lambda *_: None).following_names())
            with contextlib.suppress(NoEvents):
                stack.enter_context(watch.watching())
            return original(module, *args, **kwargs)

    def _undo(self, walk: Walk, watch: Watch) -> None:
        self._is_inside = False
        writes = watch.own_writes()
        # PyTorch follows an assignment to a buffer only on the outermost module.
        writes = [w for w in writes if not (is_to_a_buffer(w) and w.change.owner is self._module)]
        self.changed += [
            (
                walk.path_in(it.change, key),
                walk.sources[it.change.writer],
                old.value,
                is_to_a_buffer(it),
            )
            for it in writes
            for key, old, new in it.places
            if old.is_read and not (type(new) in (int, float) and repr(new) == repr(old.value))
        ]
        walk.undo(writes)


def _held_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    attributes = [list(vars(it).values()) for it in module.modules()]
    weights = {id(it) for it in (*module.parameters(), *module.buffers())}
    leaves = {id(it): it for it in private.pytree.tree_leaves(attributes) if id(it) not in weights}
    return [it for it in leaves.values() if type(it) is torch.Tensor and not it.is_inference()]


def export_with_pytorch(
    module: torch.nn.Module, args: tuple, kwargs: dict, dynamic_shapes: Any
) -> ExportedProgram:
    saved = [(it, private.version(it), it.detach().clone()) for it in _held_tensors(module)]
    examples = private.pytree.tree_map_only(torch.Tensor, _own_object, (args, kwargs))
    undoing = _Undoing(module)
    try:
        with (
            diversions.only_trace(),
            keeping_generators(),
            diversions.diverted(private.call_module, undoing.call, undoing.applies),
        ):
            program = contextvars.copy_context().run(
                torch.export.export, module, *examples, dynamic_shapes=dynamic_shapes
            )
    finally:
        for tensor, version, contents in saved:
            if private.version(tensor) != version:
                tensor.detach().copy_(contents)
    used = {id(tensor) for tensor in program.constants.values()}
    for name, source, old, is_buffer in undoing.changed:
        if is_buffer or id(old) in used or type(old) in (int, float):
            raise state_error(name, source, "is changed")
    private.replace_parts(program, example_inputs=(args, kwargs))
    return program

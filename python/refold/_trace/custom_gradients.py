"""Custom `autograd.Function`s, gradient hooks and `requires_grad_`, in a compile's trace.

The forward pass is plain nodes without gradients. The backward pass must stay in one piece, so it
is the first body of a `cond` that is never run as one: it starts from `gradient_of` nodes and ends
in `attach`. The second body has only an `attach`, since both must give alike results.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from refold import _core
from refold._state import late_reads
from refold._state.layouts import MISSING, Usage
from refold._torch import private
from refold._trace import tensors
from refold._trace.session import CannotFollow

if TYPE_CHECKING:
    from refold._trace.strict import StrictSession

torch.library.define("refold::gradient_of", "(Tensor output) -> Tensor")
torch.library.define(
    "refold::attach", "(Tensor[] outputs, Tensor[] inputs, Tensor[] gradients) -> Tensor[]"
)
GRADIENT_OF, ATTACH = torch.ops.refold.gradient_of.default, torch.ops.refold.attach.default

_ANY_BODY = "a branch, loop or marked region"
_CONTENTS = vars(types.CellType)["cell_contents"].__get__


class _Context(torch.autograd.function.FunctionCtx):
    to_save: tuple = ()
    dirty_tensors: tuple = ()
    non_differentiable: tuple = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...]

    @property
    def saved_tensors(self) -> tuple:
        return self.to_save


class _HookHandle:
    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self.remove = lambda: refuse("the removal of a gradient hook")


def negative_zero() -> Tensor:
    return torch.tensor(-0.0, dtype=torch.float32, device="cpu", requires_grad=True)


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def trains(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(map(_needs_gradient, arguments))


class CustomGradients:
    def __init__(self, session: "StrictSession") -> None:
        self._session, self._recorder = session, session.recorder
        # What the call may not keep, by its id, since it only acts as the real thing within it.
        self.confined: dict[int, tuple[Any, str]] = {}
        # For each backward pass: what it can reach, as that was, its names, and the writes so far.
        self._early_runs: list[tuple[Callable[[], list[Any]], list[Any], set[str], int]] = []
        # What the backward passes read, which may change before they run.
        self.places: list[late_reads.Place] = []

    def _note_early_run(self, function: Any, first: Any = MISSING) -> None:
        """It is traced in the middle of the call, and would really run after it."""
        held = [*vars(first).values()] if first is not MISSING else []
        inner = inspect.unwrap(getattr(function, "__func__", getattr(function, "func", function)))
        cells, code = getattr(inner, "__closure__", None) or (), getattr(inner, "__code__", None)

        def state() -> list[Any]:
            values = [*held, *(_core.read_field(_CONTENTS, cell) for cell in cells)]
            tensors = (self._session.shown(it) for it in values if isinstance(it, Tensor))
            return [*map(id, values), *(self._recorder.facts(it)[2] for it in tensors)]

        names = set(code.co_names) if code else set()
        with self._session.watch.paused():
            self.places += late_reads.places_of(function, [first])
        self._early_runs.append((state, state(), names, self._session.effect_count()))

    def require_unchanged(self, written_names: set[Any]) -> None:
        """At the end of the call."""
        session = self._session
        for state, before, names, count in self._early_runs:
            is_written = session.effect_count() != count and not names.isdisjoint(written_names)
            if is_written or session.run(state) != before:
                session.cannot_follow("a backward pass that reads what the call changes after it")

    def _like(self, tensor: Tensor, requires_grad: bool) -> tuple:
        """A result for the recorder: new memory, laid out as `clone` would."""
        with torch.no_grad():
            copy = tensor.clone()
        meta = tensors.Meta(*self._recorder.store.meta_to_python(self._recorder.facts(copy)[0]))
        return meta._replace(requires_grad=requires_grad), -1

    def _attach(
        self, outputs: list[Tensor], inputs: list[Tensor], backward: Callable[..., Sequence[Any]]
    ) -> list[Tensor]:
        """`backward` takes the gradients of `outputs`, and gives one or None for each input."""
        session, assume = self._session, self._recorder.assume
        outputs, inputs = (
            list(map(self._session.shown, outputs)),
            list(map(self._session.shown, inputs)),
        )
        results = [self._like(it, True) for it in outputs]

        def with_backward() -> list[Tensor]:
            given = [
                assume(GRADIENT_OF, (it,), {}, [(meta._replace(requires_grad=False), -1)])
                for it, (meta, _) in zip(outputs, results, strict=True)
            ]
            with torch.no_grad(), contextlib.ExitStack() as stack:
                for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                    stack.enter_context(torch.autocast(device, enabled=False))
                found = backward(*given)
            pairs = [(it, own) for it, own in zip(inputs, found, strict=True) if own is not None]
            pairs += [(it, None) for it, own in zip(inputs, found, strict=True) if own is None]
            gradients = [self._session.shown(own) for _, own in pairs if own is not None]
            return assume(ATTACH, (outputs, [it for it, _ in pairs], gradients), {}, results)

        def without() -> list[Tensor]:
            return assume(ATTACH, (outputs, inputs, []), {}, results)

        try:
            return session.control_flow.in_one_piece(with_backward, without)
        except CannotFollow as obstacle:
            session.failure = CannotFollow(str(obstacle).replace(_ANY_BODY, "a backward pass"))
            raise session.failure from None

    def apply(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if any(isinstance(it, Tensor) for it in kwargs.values()):
            session.cannot_follow("a tensor as a keyword of a custom autograd.Function")
        if not trains(args):
            return NotImplemented
        if session.batching.levels:
            session.cannot_follow("a custom autograd.Function under vmap")
        with session.watch.paused():
            session.walk.footprint.add_root(kind.__name__, kind, Usage.ANY)
            for name in ("forward", "setup_context", "backward", "vjp"):
                session.walk.footprint.use_name(name, Usage.ANY)
        sets_up_itself = kind.setup_context is torch.autograd.Function.setup_context
        args = args if sets_up_itself else private.bind_defaults(kind.forward, args, kwargs)

        def forward(context: _Context) -> Any:
            if sets_up_itself:
                return kind.forward(context, *args, **kwargs)
            result = kind.forward(*args)
            kind.setup_context(context, args, result)
            return result

        backward = kind.backward if kind.vjp is torch.autograd.Function.vjp else kind.vjp
        return self.record(args, forward, backward, backward)

    def record(
        self, args: tuple, forward: Callable[..., Any], function: Callable[..., Any], source: Any
    ) -> Any:
        """`function` is the backward pass, and `source` the user's code that it runs."""
        session, context = self._session, _Context()
        needs = context.needs_input_grad = tuple(map(_needs_gradient, args))
        self.confined[id(context)] = context, "the context of a custom autograd.Function"
        with torch.no_grad():
            result = forward(context)
        if context.dirty_tensors:
            session.cannot_follow("a custom autograd.Function that writes to its input")
        results = list(result) if isinstance(result, tuple) else [result]
        trained = [
            at
            for at, it in enumerate(results)
            if isinstance(it, Tensor)
            and (it.is_floating_point() or it.is_complex())
            and not any(it is other for other in context.non_differentiable)
        ]

        def backward(*given: Tensor) -> list[Any]:
            fills = context.materialize_grads
            if not fills and len(trained) > 1:
                session.cannot_follow("a backward pass that asks which gradients are missing")
            gradients = [
                torch.zeros_like(it) if fills and isinstance(it, Tensor) else None for it in raw
            ]
            for at, gradient in zip(trained, given, strict=True):
                gradients[at] = gradient
            self._note_early_run(source, context)
            found = function(context, *gradients)
            found = found if isinstance(found, tuple | list) else (found,)
            if len(found) < len(needs):
                session.cannot_follow("a backward pass that gives too few gradients")
            return [it for it, is_needed in zip(found, needs, strict=False) if is_needed]

        raw, inputs = list(results), [it for it, own in zip(args, needs, strict=True) if own]
        attached = self._attach([raw[at] for at in trained], inputs, backward) if trained else []
        results = [it.detach() if isinstance(it, Tensor) and it.requires_grad else it for it in raw]
        for at, tensor in zip(trained, attached, strict=True):
            results[at] = tensor
        return tuple(results) if isinstance(result, tuple) else results[0]

    def _require_fresh(self, tensor: Tensor, what: str) -> None:
        """No node or other tensor may be left with what it was."""
        if not self._session.found.is_made(tensor):
            self._session.cannot_follow(f"{what} on a tensor from outside the call")
        if self._session.control_flow.depth or not self._recorder.is_fresh(tensor):
            self._session.cannot_follow(f"{what} on a tensor that has been used, or is a view")

    def register_hook(self, function: Any, args: tuple, kwargs: dict) -> Any:
        tensor, hook = (*args, *kwargs.values())
        if not tensor.requires_grad:
            return function(*args, **kwargs)
        self._require_fresh(tensor, "a gradient hook")

        def backward(gradient: Tensor) -> list[Tensor]:
            self._note_early_run(hook)
            changed = hook(gradient)
            return [gradient if changed is None else changed]

        with self._session.following_functions():
            (attached,) = self._attach([tensor], [tensor], backward)
        self._session.become(tensor, attached)
        handle = _HookHandle(self._session.cannot_follow)
        self.confined[id(handle)] = handle, "the handle of a gradient hook"
        return handle

    def set_requires_grad(self, _function: Any, args: tuple, kwargs: dict) -> Tensor:
        """Adding a leaf's negative zero changes no value, and makes all that follows need one."""
        tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
        if tensor.requires_grad == wanted:
            return tensor
        if not (wanted and torch.is_grad_enabled() and tensor.is_floating_point() and tensor.dim()):
            self._session.cannot_follow("a change to a tensor's requires_grad")
        self._require_fresh(tensor, "requires_grad_")
        zero = self._session.found.made_by(negative_zero)
        self._session.become(tensor, tensor + zero)
        self.confined[id(tensor)] = tensor, "a tensor that the call has made a leaf"
        return tensor

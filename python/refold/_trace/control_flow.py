"""`torch.cond`, `torch.while_loop` and marked regions. Their functions run as plain Python."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from refold import _core
from refold._torch import private

if TYPE_CHECKING:
    from refold._trace.session import Session

_TRACED = (torch.Tensor, torch.SymInt, torch.SymBool, torch.SymFloat)


class _Results:
    """Parts a body's results into those that the graph carries, and constants that Python keeps."""

    def __init__(self, carries: tuple[type, ...]) -> None:
        self._carries = carries
        self.shape: tuple | None = None

    def flatten(self, results: Any) -> list[Any] | None:
        """None if an earlier body gave other constants or another structure."""
        leaves, structure = private.pytree.tree_flatten(results)
        is_carried = [isinstance(leaf, self._carries) for leaf in leaves]
        kept = {at: leaf for at, leaf in enumerate(leaves) if not is_carried[at]}
        if self.shape not in (None, (structure, kept)):
            return None
        self.shape = structure, kept
        return [leaf for at, leaf in enumerate(leaves) if is_carried[at]]

    def rebuild(self, carried: list[Any]) -> Any:
        assert self.shape is not None
        (structure, kept), values = self.shape, iter(carried)
        leaves = [kept[at] if at in kept else next(values) for at in range(structure.num_leaves)]
        return private.pytree.tree_unflatten(leaves, structure)


class ControlFlow:
    def __init__(self, session: "Session") -> None:
        self._session, self._recorder = session, session.recorder
        # How many branches and loops are open.
        self.depth = 0

    def _body(self, function: Callable[..., Any], results: _Results) -> Callable[..., list[Any]]:
        def body(inputs: list[Any]) -> list[Any]:
            scope, effects = self._session.scopes.current, self._session.effect_count()
            carried = results.flatten(function(*inputs))
            if self._session.effect_count() != effects:
                self._session.cannot_follow("an assignment in a branch, loop or marked region")
            if carried is None or self._session.scopes.current != scope:
                self._session.cannot_follow("bodies that differ in their results or in grad mode")
            return carried

        return body

    def _record(self, call: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        self.depth += 1
        try:
            with self._session.following_functions():
                return call(*arguments)
        except _core.Error as error:
            if error is self._session.failure:
                raise
            self._session.cannot_follow(str(error))
        finally:
            self.depth -= 1

    def cond(self, _op: object, args: tuple, _kwargs: dict) -> Any:
        predicate, if_true, if_false, operands = args
        results = _Results((*_TRACED, int))
        branches = (self._body(lambda f=f: f(*operands), results) for f in (if_true, if_false))
        return results.rebuild(self._record(self._recorder.cond, predicate, *branches))

    def in_one_piece(self, body: Callable[[], Any], alike: Callable[[], Any]) -> Any:
        """A `cond` that is never run as one, and keeps the planner out of `body`."""
        predicate = torch.ones((), dtype=torch.bool, device="cpu")
        return self.cond(None, (predicate, body, alike, ()), {})

    def while_loop(self, _op: object, args: tuple, _kwargs: dict) -> Any:
        condition, body, carried, additional = args
        results = _Results((*_TRACED, int))
        goes_on = self._body(lambda *now: condition(*now, *additional), _Results((*_TRACED, int)))
        step = self._body(lambda *now: body(*now, *additional), results)
        return results.rebuild(
            self._record(self._recorder.while_loop, list(carried), goes_on, step)
        )

    def invoke_subgraph(self, _op: object, args: tuple, _kwargs: dict) -> Any:
        body, _identifier, *operands = args
        return self.region(body, tuple(operands), {})

    def region(self, function: Callable[..., Any], args: tuple, kwargs: dict | None = None) -> Any:
        if getattr(function, "__marked_compile_region_config__", None) is not None:
            self._session.cannot_follow("a marked region with compile options")
        results = _Results(_TRACED)
        body = self._body(lambda: function(*args, **(kwargs or {})), results)
        name = getattr(function, "__qualname__", type(function).__name__)
        return results.rebuild(self._record(self._recorder.region, name, body))

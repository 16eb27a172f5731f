"""Real tensors that are neither weights nor inputs: attributes, globals and literals.

Each becomes an input of the program. As in `torch.export`, Python may read their values, and those
of single numbers that are computed from them alone.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from refold._torch import private
from refold._trace import tensors
from refold._trace.operators import aten

if TYPE_CHECKING:
    from refold._trace.session import Session


class Constants:
    def __init__(self, session: "Session") -> None:
        self._session, self._recorder = session, session.recorder
        # By a tensor's id: its contents, and how often its storage had been written by then.
        self._known: dict[int, tuple[torch.Tensor, int]] = {}
        # By a tensor's id: the user's tensors that its contents come from.
        self._origins: dict[int, list[tuple[torch.Tensor, str]]] = {}
        self._read: list[tuple[torch.Tensor, str, str]] = []
        # What stands for the tensors that have the memory of an array.
        self._borrowed: list[torch.Tensor] = []

    def lift(self, tensor: torch.Tensor, is_literal: bool = False) -> None:
        if isinstance(tensor, tensors.TracedTensor):
            raise tensors.escaped()
        with self._session.on_real_tensors():
            name = self._session.inputs.add_constant(tensor, is_literal)
            if not tensor.is_meta:
                self._known[id(tensor)] = tensor, 0
                self._origins[id(tensor)] = [] if is_literal else [(tensor, name)]
                self._recorder.watch(tensor)

    def lift_literal(self, _op: object, args: tuple, _kwargs: dict) -> torch.Tensor:
        literal = args[0]
        is_borrowed = False
        if not isinstance(literal, tensors.TracedTensor):
            # It may share memory with an array that the module goes on to change.
            with self._session.on_real_tensors():
                is_borrowed = not literal.untyped_storage().resizable()
                literal = literal.clone()
            self.lift(literal, is_literal=True)
        copy = self._recorder.record(aten.lift_fresh_copy.default, (literal,), {})
        if is_borrowed:
            self._borrowed.append(copy)
        return copy

    def _contents(self, tensor: torch.Tensor) -> torch.Tensor | None:
        writes = self._recorder.facts(tensor)[2]
        contents, writes_then = self._known.get(id(tensor), (None, writes))
        return contents if writes == writes_then else None

    def _on_contents(self, args: tuple, kwargs: dict) -> tuple[tuple, dict, list] | None:
        """The arguments with contents for tensors, and their origins, if all are known."""
        leaves, structure = private.pytree.tree_flatten((args, kwargs))
        origins = []
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                leaves[position] = self._contents(leaf)
                if leaves[position] is None:
                    return None
                origins += self._origins[id(leaf)]
            elif isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
                return None
        args, kwargs = private.pytree.tree_unflatten(leaves, structure)
        return args, kwargs, origins

    def after_call(self, op: Any, args: tuple, kwargs: dict, result: Any) -> None:
        if op is aten.detach_.default or not isinstance(result, tensors.TracedTensor):
            return
        is_number = all(type(size) is int and size == 1 for size in result.shape)
        if not is_number or op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            return
        if private.schema(op).is_mutable or not (known := self._on_contents(args, kwargs)):
            return
        if self._session.scopes.current.autocasts or result.is_meta:
            return
        with self._session.on_real_tensors():
            contents = op(*known[0], **known[1])
        self._known[id(result)] = contents, self._recorder.facts(result)[2]
        self._origins[id(result)] = known[2]
        self._recorder.watch(result)

    def reading(self, otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """A handler for a function that reads data, which calls `otherwise` if that is unknown."""

        def read(function: Any, args: tuple, kwargs: dict) -> Any:
            if not (known := self._on_contents(args, kwargs)):
                return otherwise(function, args, kwargs)
            self._read += [(tensor, name, self._recorder.source()) for tensor, name in known[2]]
            with self._session.on_real_tensors():
                return function(*known[0], **known[1])

        return read

    def is_borrowed(self, tensor: torch.Tensor) -> bool:
        """Eager execution gives it the memory of an array, and the program a copy."""
        facts = self._recorder.facts
        return any(facts(it)[1] == facts(tensor)[1] for it in self._borrowed)

    def require_unchanged(self) -> None:
        if any(self._recorder.facts(tensor)[2] for tensor in self._borrowed):
            self._session.cannot_follow("a write to a tensor that has the memory of a NumPy array")
        for tensor, name, source in self._read:
            if self._recorder.facts(tensor)[2]:
                self._session.refuse_state(name, source, "is read by Python and also written")

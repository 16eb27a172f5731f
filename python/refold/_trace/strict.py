"""A session whose graph runs in the model's place. It refuses all that the graph would lose."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from refold._trace import sizes, tensors
from refold._trace.python_watcher import PythonWatcher
from refold._trace.session import Session

_AUTOGRAD_STATE = {
    Tensor.grad.__get__: "a read of a tensor's grad",
    Tensor.grad.__set__: "an assignment to a tensor's grad",
}
_IN_TRAINING = {
    Tensor.grad_fn.__get__: "a read of a tensor's grad_fn, as for a backward hook",
    Tensor.is_leaf.__get__: "a read of a tensor's is_leaf",
    Tensor.register_hook: "a gradient hook",
    Tensor.register_post_accumulate_grad_hook: "a gradient hook",
    Tensor.retain_grad: "a call of retain_grad",
}


class UnknownModules(Exception):
    """The call reaches these modules, by these names. They must be guarded before it is traced."""


class StrictSession(Session):
    is_export = False
    has_symbols = False

    def __init__(self, target: Any, modules: list[tuple[str, nn.Module]], trains: bool) -> None:
        super().__init__(modules, follows_identity=False)
        self.trains = trains
        self.python = PythonWatcher(self, target)
        # Real tensors that are neither weights nor literals. Python may not read their values.
        self.captured: list[Tensor] = []
        self.lift = self._capture
        refused = _AUTOGRAD_STATE | (_IN_TRAINING if trains else {})
        for function, what in refused.items():
            self.handlers[function] = lambda *_, what=what: self.cannot_follow(what)
        for function in (Tensor.requires_grad_, Tensor.requires_grad.__set__):
            self.handlers[function] = self._keep_requires_grad
        self.handlers[torch.ops.higher_order.invoke_subgraph] = self._inline_region

    def _capture(self, tensor: Tensor, is_literal: bool = False) -> None:
        if isinstance(tensor, tensors.TracedTensor):
            raise tensors.escaped()
        with self.on_real_tensors():
            self.inputs.add_constant(tensor, False)
        self.captured.append(tensor)

    def _keep_requires_grad(self, _function: Any, args: tuple, kwargs: dict) -> Tensor:
        wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
        if args[0].requires_grad != wanted:
            self.cannot_follow("a change to a tensor's requires_grad")
        return args[0]

    def _inline_region(self, _op: object, args: tuple, _kwargs: dict) -> Any:
        """The planner finds the repeats again, with the nodes around them."""
        with self.following_functions():
            return args[0](*args[2:])

    def call_control_flow(
        self, original: object, function: Callable[..., Any], args: tuple, kwargs: Any = None
    ) -> Any:
        if function.__name__ == "_invoke_subgraph_placeholder_wrapper":
            return args[0](*args[1], **args[2])
        return super().call_control_flow(original, function, args, kwargs)

    def new_scalar_node(self, number: int, pytype: type, constant: Any) -> sizes.SizeNode:
        self.has_symbols |= constant is None
        return super().new_scalar_node(number, pytype, constant)

    def note_failure(self, what: str) -> None:
        self.failure = self.failure or self.refusal(what)

    def refuse_state(self, name: str, source: str, fault: str) -> NoReturn:
        self.cannot_follow(f"a change to Python state: {name} {fault}")

    def refuse_custom_function(self) -> NoReturn:
        self.cannot_follow("the backward pass of a custom autograd.Function, hook or checkpoint")

    def require_known(self, module: nn.Module, name: str) -> None:
        if id(module) in self.state.paths or id(module) in self.python.new_modules:
            return
        # Its neighbours in a list are likely to come next.
        near = self.python.reached.modules | self.state.held.modules
        found = near.values() if id(module) in near else [(module, name)]
        self.fail(UnknownModules(*((it, n) for it, n in found if id(it) not in self.state.paths)))

    def enter_module(self, module: nn.Module) -> None:
        self.require_known(module, type(module).__name__)
        super().enter_module(module)

    def outside_but_watched(self) -> contextlib.AbstractContextManager[None]:
        return super().outside()

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        watcher = sys.getprofile()
        sys.setprofile(None)
        try:
            with super().outside():
                yield
        finally:
            sys.setprofile(watcher)

"""A session whose graph runs in the model's place. It refuses all that the graph would lose."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx.experimental import symbolic_shapes

from refold import _core
from refold._state import code_levels
from refold._state.diversions import diverted, hooked
from refold._state.effects import Output
from refold._state.natives import Kind
from refold._state.queries import Queries
from refold._torch import private
from refold._trace import (
    caught_errors,
    disabled,
    flex_attention,
    operator_formulas,
    patches,
    size_objects,
    stacks,
    tensors,
    varying,
)
from refold._trace.caught_errors import CaughtErrors
from refold._trace.checkpoints import Checkpoints
from refold._trace.custom_gradients import CustomGradients
from refold._trace.fills import Fills
from refold._trace.found_inputs import FoundInputs
from refold._trace.impossible_draws import ImpossibleDraws
from refold._trace.operators import aten
from refold._trace.session import Session

_IN_TRAINING = {
    tensors.DESCRIPTORS.grad_fn.__get__: "a read of a tensor's grad_fn, as for a backward hook",
    tensors.DESCRIPTORS.is_leaf.__get__: "a read of a tensor's is_leaf",
    Tensor.register_post_accumulate_grad_hook: "a gradient hook",
    Tensor.retain_grad: "a call of retain_grad",
}
_REFUSED = {
    tensors.DESCRIPTORS.grad.__get__: "a read of a tensor's grad",
    tensors.DESCRIPTORS.grad.__set__: "an assignment to a tensor's grad",
    **dict.fromkeys(private.history_getters(), "a read of a tensor's version or base"),
    Tensor.__repr__: "the text of a tensor, which depends on data",
}
_REFUSED_CODE = {
    torch.autograd.graph.saved_tensors_hooks.__enter__: "a hook for saved tensors",
    torch.autograd.forward_ad.enter_dual_level: "forward-mode gradients",
    private.TorchDispatchMode.__enter__: "a dispatch mode",
}
_CONCURRENCY = ("threading", "queue", "concurrent", "multiprocessing", "asyncio", "subprocess")
_IMPURE = {
    Kind.DRAW: "a draw from {}",
    Kind.CLOCK: "a read of the clock or the system by {}",
    Kind.TORCH_SETTER: "a change to PyTorch's global flags by {}",
    Kind.UNKNOWN: "a call of the native function {}",
}
_VIEWS_IN_PLACE = (aten.squeeze_, aten.unsqueeze_, aten.transpose_, aten.t_)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SET_CLASS = vars(object)["__class__"].__set__


class Restart(Exception):
    """The call is to be traced again. `fixes` is what has to be plain then."""

    def __init__(self, reason: str, fixes: str = "") -> None:
        super().__init__(reason)
        self.fixes = fixes


class RunsOnceEagerly(Exception):
    """The call sets the model up, and the next one can be traced."""


class StrictSession(Session):
    is_export = False

    def __init__(self, draft: _core.Draft, is_dynamic: bool, fixed: set[str]) -> None:
        """`fixed` has what earlier attempts have asked for by `Restart`."""
        super().__init__([], follows_identity=False)
        self._draft, self._is_dynamic, self._fixed = draft, is_dynamic, fixed
        self.modules = stacks.FoundModules(self.recorder, self.walk.path_of)
        self.found = FoundInputs(self, draft, is_dynamic, "numbers" in fixed)
        self.errors, self.gradients = CaughtErrors(self), CustomGradients(self)
        self.draws = ImpossibleDraws(self.recorder)
        self._checkpoints = Checkpoints(self)
        self._attention = tuple(private.attention_kernels())
        self._queries = Queries(self.watch, lambda key: varying.replaced(key, self.as_plain))
        self.effects = Output(self.watch, self._queries, self._frozen)
        # Each real tensor whose `data` has been assigned, and that data.
        self.given_data: dict[int, tuple[Tensor, Tensor]] = {}
        self.is_in_arguments = False
        self.lift, self.note_error = self.found.lift, self.errors.note
        self.call_with_stand_ins = self.found.call_with_stand_ins
        self.numbers.as_size = self.found.as_size
        if "text" not in fixed:
            self.numbers.text_of = self.effects.mark_for
        if "numbers" not in fixed:
            self.walk.stand_in = self._stand_in
        self.recorder.follow_arguments(varying.Varying)
        self._handle_functions()
        self._watch_code()
        # It slows down every write, so only a trace that has needed it has it.
        self.fills = Fills(self) if "fills" in fixed else None

    def _handle_functions(self) -> None:
        for function, what in _REFUSED.items():
            self.handlers[function] = lambda *_, what=what: self.cannot_follow(what)
        for function, what in _IN_TRAINING.items():
            self.handlers[function] = functools.partial(self._refuse_in_training, what)
        for function in (Tensor.requires_grad_, tensors.DESCRIPTORS.requires_grad.__set__):
            self.handlers[function] = self.gradients.set_requires_grad
        self.handlers[Tensor.register_hook] = self.gradients.register_hook
        self.handlers[tensors.DESCRIPTORS.data.__set__] = self._set_data
        self.handlers[Tensor.__format__] = self._format
        self.handlers[torch.ops.higher_order.invoke_subgraph] = self._inline_region
        flex_attention.FlexAttention(self)

    def _watch_code(self) -> None:
        on_start = self.watch.on_start
        refused = {**_REFUSED_CODE, tensors.TracedTensor.__repr__: _REFUSED[Tensor.__repr__]}
        for function, what in refused.items():
            on_start[id(function.__code__)] = functools.partial(self._refuse_frame, what)
        for name in _CONCURRENCY:
            on_start[name] = functools.partial(self._refuse_frame, f"a use of the module {name}")
        for is_recursive in (True, False):
            on_start[id(disabled.wrapper_code(is_recursive))] = self._refuse_disabled
        on_start[id(private.infer_lazy_parameters.__code__)] = self._meet_lazy_module
        self.calls.handlers[id(type)] = self._call_type
        self.watch.on_raise = self._on_raise
        self.watch.has_stand_ins, self.watch.on_identity = self.has_stand_ins, self._on_identity
        on_start[id(nn.Parameter.__new__.__code__)] = self._meet_lazy_module

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        handlers: dict[Any, Callable[..., Any]] = {
            private.checkpoint(): self._checkpoints.call,
            private.choose_attention_kernels: self._choose_attention,
            torch.compile: self._compile_inside,
            torch.compiler.is_dynamo_compiling: flex_attention.takes_compiled_path,
            symbolic_shapes.has_free_unbacked_symbols: size_objects.any_depends_on_data,
            **dict.fromkeys(size_objects.INITIALISERS, size_objects.initialise),
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._queries.following_memos())
            stack.enter_context(self.effects.noting())
            stack.enter_context(hooked(private.FunctionBase, "apply", self.gradients.apply))
            stack.callback(self._restore_attention)
            for function, handler in handlers.items():
                stack.enter_context(diverted(function, handler, self._is_own))
            stack.enter_context(super().intercepting())
            yield

    def effect_count(self) -> int:
        return super().effect_count() + len(self.effects.noted)

    def _is_own(self) -> bool:
        return patches.thread.session is self

    def call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        self.errors.outermost = sys._getframe()
        try:
            return super().call(function, args, kwargs)
        finally:
            self.errors.outermost = None

    def call_module(
        self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        # Its hooks would meet a lesser obstacle first, and hide the cause.
        if weight := tensors.odd_weight_behind_hooks(module):
            self.cannot_follow(weight)
        return super().call_module(original, module, *args, **kwargs)

    # Stand-ins.

    def _stand_in(self, path: str, value: Any, node: int) -> Any:
        is_marked = self._is_dynamic and self.is_in_arguments and type(value) is int
        varies = self._draft.varies(path, value) or is_marked
        return self.numbers.new(path, value, node) if varies else None

    def shown(self, tensor: Tensor) -> Tensor:
        """What stands for it in the trace. A use of it makes it an input."""
        tensor.dim()
        return self.found.stand_ins.get(id(tensor), tensor)

    def has_stand_ins(self) -> bool:
        return bool(self.numbers.count or self.found.symbols)

    def fix_numbers(self, reason: str) -> NoReturn:
        if "numbers" in self._fixed or not self.has_stand_ins():
            self.cannot_follow(f"a number that depends on data, where {reason}")
        self.fail(Restart(reason, "numbers"))

    def refuse_bypass(self) -> NoReturn:
        if self.given_data:
            self.cannot_follow("an assignment to a tensor's data")
        self.fix_numbers("native code takes a tensor whose sizes vary")

    def as_plain(self, value: Any) -> Any:
        if type(value) is tensors.TracedTensor:
            raise LookupError
        is_size = self.is_size(value) or issubclass(type(value), torch.SymFloat | torch.SymBool)
        is_size = is_size and not self.is_varying(value)
        return size_objects.value_of(value) if is_size else varying.plain(value)

    def _frozen(self, value: Any) -> Any:
        if issubclass(type(value), _SYMBOLIC):
            return value
        return value.clone() if issubclass(type(value), Tensor) else None

    def _call_type(self, _frame: FrameType, _function: object, value: Any) -> Any:
        if issubclass(type(value), _SYMBOLIC) or (value is type and self.has_stand_ins()):
            self.fix_numbers("the code asks for a number's class")
        if type(value) is not tensors.TracedTensor:
            return None
        _SET_CLASS(value, Tensor)
        return None, lambda: _SET_CLASS(value, tensors.TracedTensor)

    def _on_identity(self, *sides: list[Any] | None) -> None:
        """Equal small integers are one object, and their stand-ins are not."""

        def has(side: list[Any] | None, kinds: Any) -> bool:
            return any(issubclass(type(it), kinds) for it in side or ())

        for own, other in (sides, sides[::-1]):
            if has(own, _SYMBOLIC) and (other is None or has(other, (int, float, *_SYMBOLIC))):
                self.fix_numbers("the code compares a number's address")

    def _on_raise(self, error: BaseException) -> None:
        """It has reached the model's code, which may catch it."""
        if self.failure is None and isinstance(error, TypeError | NotImplementedError):
            text = str(error)
            if "Sym" in text and self.has_stand_ins():
                self.failure = Restart(text, "numbers")
            elif "Sym" in text or "TracedTensor" in text:
                self.failure = self.refusal(f"code that raises {type(error).__name__}: {text}")

    # Functions of PyTorch.

    def _refuse_in_training(self, what: str, function: Any, args: tuple, kwargs: dict) -> Any:
        if args[0].requires_grad:
            self.cannot_follow(what)
        return function(*args, **kwargs)

    def _choose_attention(self, original: Any, kernels: Any, set_priority: bool = False) -> None:
        if set_priority:
            self.cannot_follow("a change to PyTorch's global flags by sdpa_kernel's set_priority")
        with self.watch.paused():
            original(kernels)
            now = tuple(private.attention_kernels())
            chosen = None if now == self._attention else now
            self.scopes.move_to(self.scopes.current._replace(attention=chosen))

    def _compile_inside(self, _original: Any, model: Any = None, **_options: Any) -> Any:
        """A function is compiled with the rest of the call."""
        if isinstance(model, nn.Module):
            self.cannot_follow("a call of torch.compile that wraps a module")
        return functools.partial(self._compile_inside, None) if model is None else model

    def _restore_attention(self) -> None:
        if self.scopes.current.attention is not None:
            private.choose_attention_kernels(self._attention)

    def become(self, tensor: Tensor, other: Tensor) -> None:
        """The object stays, and stands for the other's value from now on."""
        self.recorder.become(tensor, other)
        with self.on_real_tensors():
            tensor.data, tensor.requires_grad = other, other.requires_grad

    def _change_view(self, op: Any, args: tuple, kwargs: dict) -> Tensor:
        """For `squeeze_` and its kin. A function is compiled for operands that keep their sizes."""
        tensor, name = args[0], op.overloadpacket.__name__.removesuffix("_")
        if not self.found.is_made(tensor):
            self.cannot_follow("a change in place to the sizes or strides of a tensor from outside")
        if self.control_flow.depth:
            self.cannot_follow("a change in place to a tensor's sizes in a branch or a loop")
        packet = getattr(aten, name)
        view = packet.int if name == "transpose" else getattr(packet, op.__name__.partition(".")[2])
        self.become(tensor, self.recorder.record(view, args, kwargs))
        return tensor

    def _detach_in_place(self, record: Any, op: Any, args: tuple, kwargs: dict) -> Any:
        tensor = args[0]
        if not self.found.is_made(tensor) and tensor.requires_grad:
            self.cannot_follow("detach_ of a tensor from outside the call")
        return record(op, args, kwargs)

    def _set_data(self, _function: Any, args: tuple, _kwargs: dict) -> None:
        """The tensor has a stand-in from here on, and gets the data after the graph has run."""
        shown, data = args
        real = self.found.originals.get(id(shown), shown)
        if not self.walk.knows(real) or self.control_flow.depth:
            self.cannot_follow("an assignment to the data of a tensor that the call has made")
        stand_in = data.detach()
        if shown.requires_grad and torch.is_grad_enabled():
            if (shown.shape, shown.dtype, shown.device) != (data.shape, data.dtype, data.device):
                self.cannot_follow("data of another size or dtype for a tensor that is trained")
            # This is zero, and takes the gradient to the tensor.
            stand_in = stand_in - (shown.detach() - shown).nan_to_num(0, 0, 0)
        self.given_data[id(real)] = real, stand_in.detach()
        self.found.replace(real, stand_in)

    def _format(self, _function: Any, args: tuple, _kwargs: dict) -> str:
        frame = code_levels.users_frame(sys._getframe())
        mark = frame and self.numbers.text_of(frame, *args)
        return mark or self.cannot_follow(_REFUSED[Tensor.__repr__])

    def _inline_region(self, _op: object, args: tuple, _kwargs: dict) -> Any:
        """The planner finds the repeats again, with the nodes around them."""
        with self.following_functions():
            return args[0](*args[2:])

    def call_control_flow(
        self, function: Callable[..., Any], args: tuple, kwargs: Any = None
    ) -> Any:
        if function.__name__ == "_invoke_subgraph_placeholder_wrapper":
            with self.following_functions():
                return args[0](*args[1], **dict(*args[2:]))
        return super().call_control_flow(function, args, kwargs)

    def describe_function(self, function: Any) -> tuple[Any, tuple[str, str]]:
        handler, names = super().describe_function(function)
        with self.watch.paused():
            formula = private.formula_of(function)
        return operator_formulas.FormulaHandler(self, formula) if formula else handler, names

    def call_under_autocast(self, handler: Any, function: Any, args: tuple, kwargs: Any) -> Any:
        """What traces a backward pass must see autocast, to turn it off there."""
        if type(handler) is operator_formulas.FormulaHandler or function is Tensor.register_hook:
            return handler(function, args, kwargs or {})
        return super().call_under_autocast(handler, function, args, kwargs)

    def operator_handler(self, target: Any) -> Callable[..., Any] | None:
        if getattr(target, "overloadpacket", None) in _VIEWS_IN_PLACE:
            return self._change_view
        if target in (aten.rand.default, aten.lt.Scalar, aten.is_nonzero.default):
            return self.draws.handler_for(super().operator_handler(target))
        handler = super().operator_handler(target)
        if target is aten.detach_.default:
            return functools.partial(self._detach_in_place, handler or self.recorder.record)
        is_operator = isinstance(target, private.OpOverload) and target.namespace not in (
            "profiler",
            "refold",
        )
        if not (is_operator and caught_errors.may_raise(target)):
            return handler

        def checked(*call: Any) -> Any:
            self.errors.refuse_if_caught(target)
            return (handler or self.recorder.record)(*call)

        return checked

    def record_assert(self, condition: str) -> None:
        self.errors.refuse_if_caught("a check")
        super().record_assert(condition)

    # Code that starts.

    def on_impure(self, kind: Kind, name: str, _first: object) -> NoReturn:
        if name.endswith(".get_state"):
            self.cannot_follow("a read of a random generator's state")
        is_seed = kind is Kind.TORCH_SETTER and "seed" in name.lower()
        self.cannot_follow(
            ("code that seeds the random generator" if is_seed else _IMPURE[kind]).format(name)
        )

    def refuse_state(self, name: str, source: str, fault: str) -> NoReturn:
        self.cannot_follow(f"a change to PyTorch's state: {name} {fault}")

    def _refuse_frame(self, what: str, _frame: FrameType) -> NoReturn:
        self.cannot_follow(what)

    def _refuse_disabled(self, frame: FrameType) -> None:
        if disabled.wraps_users_function(frame):
            self.cannot_follow("a function under torch.compiler.disable")

    def _meet_lazy_module(self, _frame: FrameType) -> NoReturn:
        self.fail(RunsOnceEagerly("parameters are made"))

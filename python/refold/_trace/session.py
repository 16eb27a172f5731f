"""One run of a module under the recorder. The recorder calls back here for all that is rare."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from refold import _core
from refold._state.calls import Calls
from refold._state.natives import Kind
from refold._state.walk import Walk
from refold._state.watch import Watch
from refold._torch import ambient, private
from refold._trace import (
    expressions,
    functions,
    operators,
    patches,
    sizes,
    stacks,
    tensors,
)
from refold._trace.batching import Batching
from refold._trace.constants import Constants
from refold._trace.control_flow import ControlFlow
from refold._trace.inputs import Inputs
from refold._trace.kernels import FakeKernels
from refold._trace.scopes import Scopes, current_settings
from refold._trace.varying import Numbers, Varying

_LAZY_VIEWS = private.DispatchKeySet(private.DispatchKey.Conjugate) | private.DispatchKeySet(
    private.DispatchKey.Negative
)


class _FunctionMode(private.ExportFunctionMode):
    """Autocast and vmap tell a mode of this class about themselves, and no other."""

    def __init__(self, session: "Session") -> None:
        self._refuse = session.cannot_follow
        self.entered_autocasts: list[torch.autocast] = []
        self.__torch_function__ = types.MethodType(session.recorder.torch_function, self)

    @property
    def tracer(self) -> NoReturn:
        self._refuse("code that adds nodes to the graph of torch.export itself")


class _DispatchMode:
    """It is pushed without `TorchDispatchMode`, which sets flags for the whole process."""

    supports_higher_order_operators = False

    def __init__(self, recorder: _core.Recorder) -> None:
        self.__torch_dispatch__ = types.MethodType(recorder.torch_dispatch, self)

    @staticmethod
    def is_infra_mode() -> bool:
        return False

    ignore_compile_internals = is_infra_mode


class Session:
    classify_code = staticmethod(stacks.classify_code)
    format_stack = staticmethod(stacks.format_stack)
    tensor_factory = staticmethod(tensors.tensor_factory)
    # The program is to be saved, and not to run in this process in the module's place.
    is_export = True

    def __init__(self, modules: list[tuple[str, torch.nn.Module]], follows_identity: bool) -> None:
        # The first thing that went wrong. It stands even if the module catches it.
        self.failure: Exception | None = None
        # Where and how the module would have set the generator, which matters if it also draws.
        self.reseeding: tuple[str, str] | None = None
        settings = current_settings(torch.is_grad_enabled())
        self.recorder = _core.Recorder(self, settings, follows_identity)
        self.named_modules = modules
        self.modules = stacks.ModuleStacks(self.recorder, modules)
        self.walk = Walk(self.cannot_follow)
        self.walk.is_stand_in = lambda it: type(it) is tensors.TracedTensor or self.is_size(it)
        self.watch = Watch(self.walk, self._for_real)
        self.calls = Calls(self.watch, self.on_impure)
        self.numbers = Numbers()
        self.scopes = Scopes(self.recorder)
        self.inputs = Inputs(self)
        self.constants = Constants(self)
        self.control_flow = ControlFlow(self)
        self.batching = Batching(self)
        self.ask_pytorch = FakeKernels(self).ask
        self.lift, self.after_watched_call = self.constants.lift, self.constants.after_call
        self.handlers = functions.function_handlers(self)
        self._function_mode = _FunctionMode(self)
        self._outer_keys = private.included_keys(), private.excluded_keys()
        self._is_running = False

    def close(self) -> None:
        self.inputs.declarations.freeze_steps()
        for part in (self.recorder, self.numbers, self.watch, self.walk):
            part.close()
        # Its parts refer to each other, and nothing is to wait for the collector.
        vars(self).clear()

    @staticmethod
    def is_size(value: Any) -> bool:
        return issubclass(type(value), torch.SymInt) and not isinstance(value, Varying)

    @staticmethod
    def is_varying(value: Any) -> bool:
        return isinstance(value, Varying)

    def effect_count(self) -> int:
        """It moves with each write to the footprint."""
        return self.walk.footprint.own_write_count()

    def on_impure(self, kind: Kind, name: str, first: object) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        with patches.intercepting(self), self.calls.following_names(), self.watch.watching():
            yield

    def call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Records a call of the model, and watches its Python."""

        def body() -> Any:
            scope = self.scopes.current
            with self.intercepting():
                result = function(*args, **kwargs)
            if self.watch.watcher.has_raised() and self.failure is None:
                self.cannot_follow("code that has caught an error of refold's own")
            if self.scopes.current != scope and not self.is_export:
                self.cannot_follow("a change to grad mode or autocast that outlasts the call")
            return result

        return self.run(body)

    def run(self, body: Callable[[], Any]) -> Any:
        """Records what `body` does. Without autograd, composite operators come whole."""
        scope = self.scopes.current
        with (
            # With one, a function that was given to `torch.compile` runs as it is.
            private.tracing(private.TracingContext(None)),
            private.NoAutograd(),
            private.ExcludeKeys(_LAZY_VIEWS),
            self._function_mode,
        ):
            private.push_dispatch_mode(_DispatchMode(self.recorder))
            self._is_running = True
            try:
                result = self.recorder.run(body)
            except Exception as error:
                if type(error) in (_core.Error, _core.FormatError, _core.LimitError):
                    self.cannot_follow(f"what lies past its limits: {error}")
                if self.failure is None and "Cannot access data pointer" in str(error):
                    self.cannot_follow("native code that reads a tensor's memory")
                if self.failure is None or error is self.failure:
                    raise
            finally:
                self._is_running = False
                private.pop_dispatch_mode(None)
                with private.NoTorchFunction():
                    private.set_grad_enabled(scope.grad_enabled)
        if self.failure is not None:
            raise self.failure
        self.scopes.move_to(scope)
        return result

    def fail(self, error: Exception) -> NoReturn:
        self.failure = self.failure or error
        raise self.failure

    def refusal(self, what: str) -> Exception:
        source = self.recorder.source() if self._is_running else ""
        return CannotFollow(f"refold cannot trace {what}" + (source and f" (at {source})"))

    def cannot_follow(self, what: str) -> NoReturn:
        self.fail(self.refusal(what))

    def refuse_state(self, name: str, source: str, fault: str) -> NoReturn:
        self.fail(state_error(name, source, fault))

    @contextlib.contextmanager
    def on_real_tensors(self) -> Iterator[None]:
        with private.NoTorchFunction(), private.NoTorchDispatch(), private.NoAutocast():
            yield

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """PyTorch as it was before the run."""
        with self.watch.paused(), self._without_modes():
            yield

    @contextlib.contextmanager
    def _for_real(self) -> Iterator[None]:
        """For the model's own code, in the scopes that it has opened."""
        with self._without_modes(), self.scopes.autocasting(), self.numbers.as_plain():
            yield

    @contextlib.contextmanager
    def _without_modes(self) -> Iterator[None]:
        outer, patches.thread.session = patches.thread.session, None
        try:
            with (
                private.NoTorchFunction(),
                private.no_dispatch_modes(),
                private.ForceKeys(*self._outer_keys),
            ):
                yield
        finally:
            patches.thread.session = outer

    def following_functions(self) -> contextlib.AbstractContextManager[Any]:
        """For a handler of a function that calls the user's code: the mode is off while it runs."""
        is_on = self._function_mode in private.function_modes()
        return contextlib.nullcontext() if is_on else self._function_mode

    # What the patches call.

    def call_module(
        self, original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.modules.enter(module)
        try:
            return original(module, *args, **kwargs)
        finally:
            self.modules.leave()

    def call_control_flow(
        self, function: Callable[..., Any], args: tuple, kwargs: Any = None
    ) -> Any:
        # PyTorch 2.11 has taken the mode off by now.
        with self.following_functions():
            if function.__name__ == "_invoke_subgraph_placeholder_wrapper":
                return self.control_flow.region(*args)
            return function(*args, **(kwargs or {}))

    def change_global(self, original: Callable[..., Any], *args: Any, **_kwargs: Any) -> Any:
        name, source = original.__name__, self.recorder.source()
        if name != "set_default_dtype":
            self.reseeding = self.reseeding or (source, f"is set by {name}")
            return {"manual_seed": torch.default_generator, "seed": torch.initial_seed()}.get(name)
        if args != (torch.get_default_dtype(),):
            self.refuse_state("the default dtype", source, f"is set by {name}")
        return None

    # What the recorder calls.

    def describe_operator(self, target: Any) -> operators.Description:
        # The recorder asks for its readers of sizes while it is being made.
        handler = self.operator_handler(target) if hasattr(self, "recorder") else None
        return operators.describe(target, handler, self.cannot_follow)

    def operator_handler(self, target: Any) -> Callable[..., Any] | None:
        return functions.operator_handler(self, target)

    def describe_function(self, function: Any) -> tuple[Any, tuple[str, str]]:
        name = getattr(function, "__name__", "")
        handler = functions.function_handler(self, self.handlers, function)
        return handler, (name, f"{type(function).__name__}.{name}")

    def call_under_autocast(self, handler: Any, function: Any, args: tuple, kwargs: Any) -> Any:
        """The rules apply autocast, so PyTorch must not add its casts."""
        is_scope = function in (private.enter_autocast, private.exit_autocast)
        is_scope = is_scope or function is private.set_grad_enabled
        keeps_it = is_scope or isinstance(function, private.HigherOrderOperator)
        with contextlib.nullcontext() if keeps_it else private.NoAutocast():
            if handler is None:
                return function(*args, **(kwargs or {}))
            return handler(function, args, kwargs or {})

    def current_gpu(self) -> torch.device:
        """For `cuda` without an index. An export on the first GPU leaves it open, as PyTorch's."""
        index = ambient.current_device()
        return torch.device("cuda" if self.is_export and index == 0 else f"cuda:{index}")

    def new_scalar_node(self, number: int, pytype: type, constant: Any) -> sizes.SizeNode:
        node = sizes.SizeNode(self.recorder, self.cannot_follow, number, pytype, constant)
        node.steps = self.inputs.declarations.steps if self.is_export else None
        return node

    def guard_float(self, text: str) -> float:
        """Its value, which holds for as long as the sizes that it comes from keep theirs."""
        return float(expressions.evaluate(text, lambda n: self.recorder.scalar_node(n).int_()))

    def record_assert(self, condition: str) -> None:
        def record(function: Callable[..., Any], *operands: Any) -> Any:
            return self.recorder.record_literally(function, list(operands))

        try:
            value = expressions.evaluate(condition, str, record)
        except NotImplementedError:
            self.cannot_follow(f"the runtime assert {condition}")
        message = f"Runtime assertion failed for expression {condition}"
        record(private.assert_scalar, value, message)

    def change_metadata(self, tensor: torch.Tensor, model: torch.Tensor) -> None:
        """Gives `tensor` the metadata of `model`, after an operator has changed it in place."""
        with self.on_real_tensors():
            before, after = (str(tensors.meta_of(t)[:5]) for t in (tensor, model))
            is_traced = isinstance(tensor, tensors.TracedTensor)
            if before != after:
                # A function is compiled for the metadata that each operand had when it was made.
                if not (is_traced and self.is_export):
                    name = self.inputs.name_of(tensor) if self.is_export else "a tensor"
                    self.cannot_follow(f"a change in place to the sizes or strides of {name}")
                tensor.data = model
            if is_traced and tensor.is_leaf:
                tensor.requires_grad = model.requires_grad


class CannotFollow(_core.TraceError):
    """A construct that PyTorch's tracer may be able to follow."""


def state_error(name: str, source: str, fault: str) -> Exception:
    where = f" at {source}" if source else ""
    return _core.TraceError(
        f"{name} {fault}{where}, which an exported program cannot reproduce: it would keep the "
        "value that it has now. Keep state that changes in a buffer, and write to it in place"
    )

"""The course of a compiled call: the compile cache, a compile, or PyTorch's own compiler."""

import dataclasses
import functools
import gc
import inspect
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

import refold
from refold import _core
from refold._api import stock
from refold._compile import arguments, facts
from refold._compile.arguments import Arguments
from refold._compile.artifact import make_artifact
from refold._compile.capture import Call, Captured, capture
from refold._compile.inner import ReportingInner
from refold._compile.model import ModelView
from refold._compile.progress import Progress
from refold._report import logs, recording
from refold._torch import moved, private
from refold._torch.versions import warn_if_untested
from refold._trace import stacks
from refold._trace.session import CannotFollow
from refold._trace.strict import UnknownModules

_OUTER_TENSORS = "it reads tensors from outside its modules"


@dataclasses.dataclass(frozen=True)
class Options:
    inner: str | Callable[..., Any]
    mode: str | None
    options: Mapping[str, Any] | None
    dynamic: bool | None
    fullgraph: bool
    repeats_only: bool
    recompile_limit: int
    job_id: str | None

    def __post_init__(self) -> None:
        if self.mode is not None and self.options is not None:
            raise _core.UsageError("give either mode or options, not both")
        if self.recompile_limit < 0:
            raise _core.UsageError(f"recompile_limit is {self.recompile_limit}, below 0")
        # A name that is not known fails here, and not at the first call.
        ReportingInner(self.inner, self.for_inner(), Progress(""))

    def for_inner(self) -> dict[str, Any]:
        mode = None if self.mode == "default" else self.mode
        given = {"mode": mode, "options": self.options and dict(self.options)}
        return {name: value for name, value in given.items() if value}


class _TraceRaisedError(Exception):
    """The model has raised its cause under the trace. It may not do so on real tensors."""


def _callers() -> list[tuple[str, str, int]]:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
    return [(c.co_name, c.co_filename, line) for c, line in frames[::-1] if stacks.is_users(c)]


def _parameter_names(function: Any) -> list[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return list(names[inspect.ismethod(function) :])


class Compiled:
    def __init__(self, target: Callable[..., Any], options: Options) -> None:
        self._target, self._options = target, options
        is_module = isinstance(target, nn.Module)
        function = target.forward if isinstance(target, nn.Module) else target
        root = target if is_module else getattr(target, "__self__", None)
        kind = type(target).__name__
        self._name = kind if is_module else getattr(target, "__qualname__", kind)
        self._parameters = _parameter_names(function)
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._cache = _core.FunctionCache(
            (self._name, code.co_filename if code else "", code.co_firstlineno if code else 0),
            options.recompile_limit,
            options.fullgraph,
            options.dynamic is not False,
            options.job_id,
            _callers,
            facts.first_difference,
        )
        self._view = ModelView(self._cache, root if isinstance(root, nn.Module) else None)
        self._lock = threading.RLock()
        self._is_compiling = False
        self._lacks_a_name = False
        # The kinds of call whose trace has failed. A model that changes its own state would
        # otherwise be traced at every call.
        self._refused: list[object] = []
        self._warned: set[str] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._target(*args, **kwargs)
        if self._lacks_a_name:
            return self._run_in_pytorch(*args, **kwargs)
        with self._lock:
            run, operands = moved.or_else(
                lambda: self._choose(args, kwargs),
                None if self._options.fullgraph else self._leave_to_pytorch,
                stock.COMPILES,
            )
        return run(*args, **kwargs) if operands is None else run(operands)

    def _choose(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, tuple | None]:
        """An artifact and its operands, or what takes the call as it is."""
        view = self._view
        if self._is_compiling:
            return self._target, None
        if reason := arguments.why_intercepted():
            self._give_up(f"refold cannot compile {reason}", "it runs uncompiled")
            return self._target, None
        given = Arguments(self._parameters, args, kwargs, self._options.dynamic is True)
        if given.obstacle:
            return self._fall_back(f"refold cannot trace {given.obstacle}"), None
        is_refused = bool(self._refused) and (
            self._kind_of(given) in self._refused
            or len(self._refused) >= self._options.recompile_limit
        )
        if is_refused and not len(self._cache):
            return self._run_in_pytorch, None
        weights = view.refresh()
        if view.is_lazy:
            return self._target, None
        if view.obstacle:
            return self._fall_back(f"refold cannot trace {view.obstacle}"), None
        settings, known = arguments.settings(), self._facts(given)
        if artifact := self._cache.find(settings, given.rows, known, None):
            return artifact, (weights, given.values, view.modules)
        if is_refused:
            return self._run_in_pytorch, None
        del weights
        return self._compile(settings, given)

    def _leave_to_pytorch(self) -> tuple[Any, None]:
        self._lacks_a_name = True
        return self._run_in_pytorch, None

    def _facts(self, given: Arguments) -> tuple:
        return given.facts(self._view.weight_names), self._view.facts, arguments.setting_facts()

    def _kind_of(self, given: Arguments) -> object:
        modes = [module.training for _, module in self._view.roots[:1]]
        return torch.is_grad_enabled(), modes, given.facts({})

    def _compile(self, settings: tuple, given: Arguments) -> tuple[Any, tuple | None]:
        logs.connect()
        warn_if_untested()
        progress = Progress(self._name)
        attempt = functools.partial(self._attempt, given, progress, [])
        self._is_compiling = True
        try:
            with private.compile_lock, recording.graph(self._name), progress.shown():
                try:
                    artifact = self._cache.find(settings, given.rows, self._facts(given), attempt)
                except CannotFollow as reason:
                    run = self._fall_back(str(reason))
                    self._refused.append(self._kind_of(given))
                    return run, None
        except _TraceRaisedError as raised:
            return functools.partial(self._blame, self._kind_of(given), str(raised)), None
        finally:
            self._is_compiling = False
        if artifact is None:
            return self._target, None
        return artifact, (self._view.refresh(), given.values, self._view.modules)

    def _attempt(
        self, given: Arguments, progress: Progress, restarts: list[str], request: Any
    ) -> Any:
        """Returns `(artifact, facts)`, or the reason to start again."""
        view, options = self._view, self._options
        weights = view.refresh()
        if view.obstacle or view.is_lazy:
            raise CannotFollow(f"refold cannot trace {view.obstacle or 'a lazy module'}")
        if not restarts and (reason := self._cache.why_missed()):
            recording.note_recompile(reason)
        known = self._facts(given)
        call = Call(self._target, view, weights, given, request.arguments(), request.symbols())
        try:
            with progress.phase("trace"):
                captured = self._capture(call)
        except UnknownModules as unknown:
            for module, name in unknown.args:
                view.add_root(module, name)
            restarts.append(f"it runs {unknown.args[0][1]}, a module from outside")
        else:
            # What a second trace finds again is no outer tensor, but was made by the call.
            if captured.writes_found and _OUTER_TENSORS in restarts:
                raise CannotFollow("refold cannot trace a write to memory that no operator made")
            if not captured.found or _OUTER_TENSORS in restarts:
                inner = ReportingInner(options.inner, options.for_inner(), progress)
                made = make_artifact(
                    self._name, request, call, captured, inner, options.repeats_only, progress
                )
                view.keep_facts()
                return made, known
            view.capture(captured.found)
            restarts.append(_OUTER_TENSORS)
            del captured
            # Those that the call has made must be gone before the next trace counts its operands.
            gc.collect()
        view.refresh()
        return restarts[-1]

    def _capture(self, call: Call) -> Captured:
        try:
            captured = capture(call)
        except UnknownModules:
            raise
        except Exception as error:
            if not call.symbols:
                if isinstance(error, CannotFollow) or self._options.fullgraph:
                    raise
                raise _TraceRaisedError(f"{type(error).__name__}: {error}") from error
            _core.log(f"tracing again with fixed sizes, after {type(error).__name__}: {error}")
            call.symbols = []
            return self._capture(call)
        counts = captured.program.store.cache_counts()
        for name, count in zip(("hits", "misses", "bypasses"), counts, strict=True):
            _core.increment_metric(f"dispatch_cache_{name}", count)
        return captured

    def _blame(self, kind: object, error: str, /, *args: Any, **kwargs: Any) -> Any:
        """If the fault is the model's, the user gets the error that it raises on real tensors."""
        result = self._target(*args, **kwargs)
        with self._lock, recording.graph(self._name):
            self._fall_back(f"refold cannot trace code that raises {error}")
            self._refused.append(kind)
        return result

    def _give_up(self, reason: str, instead: str) -> None:
        if self._options.fullgraph:
            raise _core.TraceError(reason) from None
        if reason not in self._warned:
            self._warned.add(reason)
            with recording.graph(self._name):
                recording.note_fallback(reason)
            warnings.warn(f"{reason}, so {instead}", stacklevel=stacks.depth_of_user())

    def _fall_back(self, reason: str) -> Callable[..., Any]:
        self._give_up(reason, "torch.compile is used, which is slower to compile")
        return self._run_in_pytorch

    @functools.cached_property
    def _in_pytorch(self) -> Callable[..., Any]:
        backend = refold.backend(self._options.inner, split=True)
        return torch.compile(
            self._target,
            backend=backend,
            dynamic=self._options.dynamic,
            **self._options.for_inner(),
        )

    def _run_in_pytorch(self, /, *args: Any, **kwargs: Any) -> Any:
        # By default, Dynamo runs stale code after a hook is added.
        with private.dynamo_config.patch(skip_nnmodule_hook_guards=False):
            return self._in_pytorch(*args, **kwargs)

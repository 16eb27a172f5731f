"""The course of a compiled call: the compile cache, a trace and a compile, or the fallback."""

import contextlib
import dataclasses
import functools
import inspect
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from refold import _core
from refold._compile import backward_batch, kernel_batch, obstacles
from refold._compile.advice import advice_for
from refold._compile.backend import MIN_NODES, Backend
from refold._compile.call import IN_CHECKPOINT, RUNS_AGAIN, Call, why_intercepted
from refold._compile.capture import Captured, capture
from refold._compile.entry import Entry, picker
from refold._compile.fingerprint import Fingerprint
from refold._compile.inner import ReportingInner
from refold._compile.lowering import Lowered, lower
from refold._compile.obstacles import Obstacles, Otherwise, Runner
from refold._compile.progress import Progress
from refold._report import logs, recording
from refold._state import diversions
from refold._state.events import HAS_MONITORING, NoEvents
from refold._state.layouts import Usage
from refold._torch import private
from refold._torch.versions import warn_if_untested
from refold._trace import patches, stacks
from refold._trace.session import CannotFollow
from refold._trace.strict import Restart, RunsOnceEagerly

# Each keeps its guards, and a miss tries them all.
_MOST_TRACES_WITHOUT_A_COMPILE = 32
_MOST_FAVOURITES = 4096
_MOST_RESTARTS = 8
_MOST_SET_UP_CALLS = 4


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


@functools.cache
def _warn_of_old_python() -> None:
    message = (
        "refold's own tracer needs Python 3.12, so torch.compile is used with refold's backend"
    )
    warnings.warn(message, stacklevel=stacks.depth_of_user())


def _eagerly(target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return target(*args, **kwargs)


def _kind_of(call: Call) -> object:
    """Calls of one kind are taken to meet the same obstacle."""
    target = call.arguments[0]
    module = getattr(target, "__self__", target)
    plain = (bool, str, type(None))
    arguments = [it if type(it) in plain else type(it) for it in call.arguments[1:]]
    return (
        call.settings,
        call.flags[IN_CHECKPOINT],
        isinstance(module, nn.Module) and module.training,
        call.keywords,
        arguments,
    )


def _guard_sizes(draft: _core.Draft, captured: Captured, more: list[str]) -> None:
    """Hands the cache each condition on sizes that the trace or the compiler has relied on."""
    own = [text for text, is_assert, *_ in captured.program.store.guards() if not is_assert]
    for condition in own + more:
        with contextlib.suppress(_core.Error):
            if draft.decide(condition):
                continue
        _core.log(f"the sizes are fixed, for want of the guard {condition}")
        for name, hint in captured.hints.items():
            draft.decide(f"{name} == {hint}")
        return


def _hold_for(conditions: list[str], draft: _core.Draft) -> bool:
    try:
        return all(map(draft.holds, conditions))
    except _core.Error:
        return False


class _Family:
    """What a compiled function shares with the modules that are compiled beneath its obstacles."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.programs: list[tuple[Fingerprint, Lowered]] = []

    def for_child(self, module: nn.Module, name: str, otherwise: Otherwise) -> Runner:
        return Compiled(module, self.options, (self, name, otherwise)).run

    @contextlib.contextmanager
    def building_together(self) -> Iterator[None]:
        """Around a call that may compile many children. Without gradients, those that follow a new
        one run uncompiled that once. With them, that could take far more memory."""
        with contextlib.ExitStack() as stack:
            if self.options.inner == "inductor" and torch.is_grad_enabled():
                stack.enter_context(backward_batch.together())
            elif self.options.inner == "inductor":
                # A kernel that fails to be built fails again when it is called.
                stack.enter_context(kernel_batch.together(lambda: contextlib.suppress(Exception)))
            yield

    def with_dynamo(self, function: Callable[..., Any]) -> Callable[..., Any]:
        options = self.options
        backend = Backend(options.inner, MIN_NODES, (), split=True)
        return torch.compile(
            function, backend=backend, dynamic=options.dynamic, **options.for_inner()
        )


class Compiled:
    """A child's is called by `run`, with each module of its site in turn as the target."""

    def __init__(
        self,
        target: Callable[..., Any],
        options: Options,
        as_child: tuple[_Family, str, Otherwise] | None = None,
    ) -> None:
        self._options = options
        function = target.forward if isinstance(target, nn.Module) else target
        if as_child is None:
            kind, self._target, self._family = type(target).__name__, target, _Family(options)
            is_module = isinstance(target, nn.Module)
            self._name = kind if is_module else getattr(target, "__qualname__", kind)
            self._otherwise: Otherwise = Obstacles(self._name, self._family).run
        else:
            self._family, self._name, self._otherwise = as_child
        self._parameters = _parameter_names(function)
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._cache = _core.FunctionCache(
            (self._name, code.co_filename if code else "", code.co_firstlineno if code else 0),
            options.recompile_limit,
            options.fullgraph,
            options.dynamic is not False,
            options.job_id,
            _callers,
        )
        # The cache only borrows them.
        self._entries: list[Entry] = []
        self._compile_count = self._set_up_calls = 0
        # It is held for a look at the cache and for a trace, and not for a compile.
        self._lock = threading.RLock()
        self._is_compiling = self._is_full = self._has_been_called = False
        # The kinds of call that have met an obstacle, and its description.
        self._refused: list[tuple[object, str]] = []
        # By the id of a target's module: the entry that has fitted it last.
        self._favourites: dict[int, Entry] = {}
        # All that it has used there, in order. The second run must not find a newer one.
        self._in_checkpoints: dict[int, list[Entry]] = {}
        self._warned: set[str] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self._target, args, kwargs)

    def call(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            if obstacles.thread.router is None:
                private.begin_step()
            return self.run(target, args, kwargs)
        if not torch.compiler.is_dynamo_compiling() and (session := patches.thread.session):
            with session.watch.paused():
                root = target.__func__ if inspect.ismethod(target) else target
                session.walk.footprint.add_root(self._name, root, Usage.ANY)
        return target(*args, **kwargs)

    def run(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if obstacles.thread.router is not None:
            with obstacles.unrouted():
                return self.run(target, args, kwargs)
        stance = private.stance()
        if stance == "force_eager":
            return target(*args, **kwargs)
        if reason := why_intercepted():
            self._run_uncompiled(f"refold cannot compile {reason}")
            return target(*args, **kwargs)
        call = Call(target, args, kwargs)
        with self._lock:
            artifact = self._find(call)
            is_unbuilt = kernel_batch.is_waiting() and not torch.is_grad_enabled()
            # A seed must give the same draws, whether or not the kernels are in the cache.
            is_unbuilt = is_unbuilt and artifact is not None and not call.entry.draws
            if artifact and not is_unbuilt and call.entry.is_exclusive:
                with contextlib.ExitStack() as held:
                    locks = call.entry.locks
                    for lock in locks:
                        held.enter_context(lock)
                    if artifact := self._find(call) if locks else artifact:
                        return artifact(call)
        if artifact:
            return target(*args, **kwargs) if is_unbuilt else artifact(call)
        return self._after_miss(call, stance)(target, args, kwargs)

    def _find(self, call: Call) -> _core.Artifact | None:
        """Layers that read their own index have an entry each, so theirs is tried first."""
        owner = id(getattr(call.arguments[0], "__self__", None))
        is_in_checkpoint = call.flags[IN_CHECKPOINT]
        if is_in_checkpoint:
            first = self._in_checkpoints.get(owner, [])
        else:
            is_shared = len(self._favourites) > 1 and owner in self._favourites
            first = [self._favourites[owner]] if is_shared else []
        for call.only in (*first, None):
            if (artifact := self._cache.find(call.settings, call)) is not None:
                break
        call.only = None
        if artifact is not None:
            if len(self._favourites) < _MOST_FAVOURITES or owner in self._favourites:
                self._favourites[owner] = call.entry
                if is_in_checkpoint and call.entry not in first:
                    self._in_checkpoints[owner] = [*first, call.entry]
            if count := obstacles.thread.count:
                count.compiled += call.entry.fingerprint.summary.node_count
        return artifact

    def _after_miss(self, call: Call, stance: str) -> Runner:
        """What is to take the call."""
        is_first, self._has_been_called = not self._has_been_called, True
        if stance == "eager_on_recompile" or (is_first and stance.endswith("eager_then_compile")):
            return _eagerly
        if not HAS_MONITORING:
            return self._in_dynamo
        kind = _kind_of(call)
        is_hopeless = len(self._refused) > self._options.recompile_limit
        if obstacle := next((why for it, why in self._refused if is_hopeless or it == kind), ""):
            return functools.partial(self._otherwise, obstacle)
        logs.connect()
        warn_if_untested()
        with private.compile_lock:
            if self._is_compiling or self._is_full or diversions.is_tracing():
                return _eagerly
            if self._holds(call):
                return self.run
            self._is_compiling = True
            try:
                return self._make_entry(call, stance)
            finally:
                self._is_compiling = False

    def _holds(self, call: Call) -> bool:
        """Another thread may have compiled it, or changed the state, in the meantime."""
        with self._lock:
            return self._cache.find(call.settings, call) is not None

    def _make_entry(self, call: Call, stance: str) -> Runner:
        progress = Progress(self._name)
        try:
            with progress.shown():
                self._is_full = self._trace_and_compile(call, stance, progress) is None
        except CannotFollow as obstacle:
            if self._options.fullgraph:
                raise _core.TraceError(f"{obstacle}. {advice_for(str(obstacle)).text}") from None
            self._refused.append((_kind_of(call), str(obstacle)))
            return functools.partial(self._otherwise, str(obstacle))
        except _TraceRaisedError as raised:
            return functools.partial(self._blame, _kind_of(call), str(raised))
        except (NoEvents, RunsOnceEagerly) as reason:
            _core.log(f"{self._name} runs uncompiled this time: {reason}")
            return _eagerly
        if self._is_full:
            limit = f"has reached its recompile limit of {self._options.recompile_limit}"
            advice = "Raise recompile_limit, or see the recompiles above"
            recording.note_obstacle(self._name, f"{self._name} {limit}. {advice}")
        elif self._holds(call):
            return self.run
        else:
            _core.log(f"{self._name} runs uncompiled this time, since its state has changed")
        return _eagerly

    def _trace(self, call: Call) -> tuple[_core.Draft, Captured]:
        count = len(call.arguments) - len(call.keywords) - 1
        names = self._parameters + [f"args[{at}]" for at in range(len(self._parameters), count)]
        labels, fixed = ["", *names[:count], *call.keywords], set[str]()
        for _ in range(_MOST_RESTARTS):
            with self._lock:
                draft = self._cache.draft(call.settings, call, private.storage_id)
                try:
                    return draft, capture(call, labels, draft, self._options.dynamic is True, fixed)
                except Restart as restart:
                    _core.log(f"tracing {self._name} again: {restart}")
                    reason = str(restart)
                    if restart.fixes and restart.fixes in fixed:
                        break
                    fixed.add(restart.fixes)
                except RunsOnceEagerly as set_up:
                    self._set_up_calls += 1
                    if self._set_up_calls <= _MOST_SET_UP_CALLS * max(len(self._favourites), 1):
                        raise
                    reason = str(set_up)
                    break
                except (CannotFollow, NoEvents):
                    raise
                except Exception as error:
                    raise _TraceRaisedError(f"{type(error).__name__}: {error}") from error
        raise CannotFollow(f"refold cannot trace a call in which {reason}")

    def _trace_and_compile(self, call: Call, stance: str, progress: Progress) -> Any:
        start = time.perf_counter()
        progress.step = "tracing"
        draft, captured = self._trace(call)
        seconds, entry, mark = time.perf_counter() - start, captured.entry, captured.fingerprint

        def use(lowered: Lowered, original: Fingerprint, inputs: list[str]) -> None:
            _guard_sizes(draft, captured, lowered.conditions)
            entry.compiled, entry.fingerprint = lowered.run, original
            entry.operands = picker(captured.steps[name] for name in inputs)
            self._entries.append(entry)

        def compile_it() -> None:
            # A checkpoint's two runs may be two programs, or one of them uncompiled.
            eager_draws = (
                {"fallback_random": True} if entry.draws and call.flags[RUNS_AGAIN] else {}
            )
            with recording.graph(self._name), private.inductor_config.patch(eager_draws):
                lowered = self._compile(draft, captured, seconds, progress)
            self._family.programs.append((mark, lowered))
            self._compile_count += 1
            use(lowered, mark, lowered.inputs)

        for other, lowered in self._family.programs:
            if other.summary.digest == mark.summary.digest and _hold_for(lowered.conditions, draft):
                allowed = _MOST_TRACES_WITHOUT_A_COMPILE * max(len(self._favourites), 1)
                if len(self._entries) - self._compile_count >= allowed:
                    reason = f"a state that keeps changing: {draft.why_missed()}"
                    raise CannotFollow(f"refold cannot trace {reason}")
                own = dict(zip(other.summary.inputs, mark.summary.inputs, strict=True))
                reuse = functools.partial(use, lowered, other, [own[it] for it in lowered.inputs])
                return self._cache.finish(draft, entry, reuse, True)
        if stance == "fail_on_recompile":
            raise RuntimeError(
                f"{self._name} would be compiled under the stance 'fail_on_recompile'. "
                + (draft.why_missed() or "It is its first call")
            )
        return self._cache.finish(draft, entry, compile_it, False)

    def _compile(
        self, draft: _core.Draft, captured: Captured, seconds: float, progress: Progress
    ) -> Lowered:
        options = self._options
        if reason := draft.why_missed():
            recording.note_recompile(reason)
        recording.note_phase("tracing", seconds)
        _core.set_seconds_metric("trace_time_s", seconds)
        counts = captured.program.store.cache_counts()
        for name, count in zip(("hits", "misses", "bypasses"), counts, strict=True):
            _core.increment_metric(f"dispatch_cache_{name}", count)
        return lower(
            self._name,
            captured.program,
            captured.scopes,
            captured.static,
            list(captured.hints),
            ReportingInner(options.inner, options.for_inner(), progress),
            options.repeats_only,
            progress,
        )

    def _blame(self, kind: object, error: str, target: Any, args: tuple, kwargs: dict) -> Any:
        """If the fault is the model's, the user gets the error that it raises on real tensors."""
        result = target(*args, **kwargs)
        obstacle = f"refold cannot trace code that raises {error}"
        if self._options.fullgraph:
            raise _core.TraceError(obstacle)
        self._refused.append((kind, obstacle))
        return result

    def _run_uncompiled(self, reason: str) -> None:
        if self._options.fullgraph:
            raise _core.TraceError(reason)
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{reason}, so it runs uncompiled. Compile the function around it instead"
            recording.note_obstacle(self._name, message)
            warnings.warn(message, stacklevel=stacks.depth_of_user())

    @functools.cached_property
    def _in_dynamo(self) -> Runner:
        _warn_of_old_python()
        return obstacles.with_dynamo(self._name, self._family)

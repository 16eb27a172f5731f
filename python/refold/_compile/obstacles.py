"""Keeps an obstacle local: what holds it runs as Python, and each module that it calls is compiled.

A module is tried whole, then without its hooks, and then as Python around its own children. One
without children is left to Dynamo. What runs for real needs no guard and no replay.
"""

import contextlib
import functools
import re
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from refold._compile.advice import FOR_HOOKS, FOR_PYTORCH, advice_for
from refold._compile.call import may_run_again
from refold._report import recording
from refold._state.diversions import diverted
from refold._torch import private
from refold._trace import caught_errors, disabled, stacks, tensors

# Takes the target, its arguments and its keywords.
Runner = Callable[[Any, tuple, dict[str, Any]], Any]
# The same, after the obstacle's description.
Otherwise = Callable[[str, Any, tuple, dict[str, Any]], Any]
_SUBCLASS = " a tensor of the subclass "


class ChildCompiler(Protocol):
    def for_child(self, module: nn.Module, name: str, otherwise: Otherwise) -> Runner: ...
    def with_dynamo(self, function: Callable[..., Any]) -> Callable[..., Any]: ...
    def building_together(self) -> contextlib.AbstractContextManager[None]: ...


class _Count(torch.overrides.TorchFunctionMode):
    """Of the operators in one call, for the warning."""

    def __init__(self) -> None:
        super().__init__()
        self.eager = self.compiled = 0

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        self.eager += isinstance(result, torch.Tensor) and function.__name__ != "__get__"
        return result


class _RoutingState(threading.local):
    # Whose Python is running for real, so that the modules that it calls are routed.
    router: "Obstacles | None" = None
    count: _Count | None = None
    module_calls = 0
    is_in_dynamo = False


thread = _RoutingState()


@contextlib.contextmanager
def _with_router(router: "Obstacles | None") -> Iterator[None]:
    """The count is on only while Python runs for real."""
    outer, thread.router = thread.router, router
    count = thread.count
    is_counting = count is not None and count in private.function_modes()
    try:
        if count is None or is_counting == (router is not None):
            yield
        else:
            with private.without_function_mode(count) if is_counting else count:
                yield
    finally:
        thread.router = outer


def unrouted() -> contextlib.AbstractContextManager[None]:
    return _with_router(None)


def _route_call(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    router, call = thread.router, private.own_call_of(module)
    if router is None or call is None:
        return original(module, *args, **kwargs)
    thread.module_calls += 1
    return router.site_of(module).whole(call, args, kwargs)


def _route_forward(_original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    assert thread.router is not None
    return thread.router.site_of(module).forward(module.forward, args, kwargs)


def _route_checkpoint(original: Any, function: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The backward pass runs the function again, and must find the same tensors saved."""
    router = thread.router
    assert router is not None

    def routed(*args: Any, **kwargs: Any) -> Any:
        with router.routing():
            return function(*args, **kwargs)

    return original(function and routed, *args, **kwargs)


def _is_routing() -> bool:
    if thread.router is None or torch.compiler.is_compiling():
        return False
    return not disabled.is_beneath(sys._getframe(1), __file__)


def _is_pytorchs_memo(original: Any, function: Any) -> bool:
    """Dynamo runs the function of what it takes for a memo in each call."""
    return original(function) and str(function.__module__).startswith("torch.")


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def with_dynamo(name: str, compiler: ChildCompiler) -> Runner:
    # Dynamo keeps its entries on a code object, up to a limit.
    own = types.FunctionType(_call.__code__.replace(co_name=name), _call.__globals__)
    compiled = compiler.with_dynamo(own)

    def run(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        outer, thread.is_in_dynamo = thread.is_in_dynamo, True
        try:
            with (
                unrouted(),
                # The results of the parts before this one are still needed.
                private.in_same_step(),
                # By default, Dynamo runs stale code after a hook is added, and freezes some draws.
                private.dynamo_config.patch(skip_nnmodule_hook_guards=False),
                diverted(private.models_random, lambda *_: False, lambda: thread.is_in_dynamo),
                diverted(private.is_memo, _is_pytorchs_memo, lambda: thread.is_in_dynamo),
            ):
                return compiled(function, *args, **kwargs)
        finally:
            thread.is_in_dynamo = outer

    return run


def _suits_dynamo(obstacle: str, function: Any) -> bool:
    """A trace ends at its first obstacle, so it may not have come to a `try`. And Dynamo may
    compile other code between the two runs of a checkpoint."""
    code = getattr(function, "__code__", None)
    may_catch = code is not None and caught_errors.may_catch(code)
    return advice_for(obstacle).allows_dynamo and not may_catch and not may_run_again()


class _Site:
    """The modules of one class whose paths differ only in their numbers, or the root."""

    def __init__(self, router: "Obstacles", compiler: ChildCompiler, name: str) -> None:
        self._router, self._compiler, self.name = router, compiler, name
        self._calls_modules: bool | None = None

    def add_runners(self, module: nn.Module) -> None:
        self.whole = self._compiler.for_child(module, self.name, self._with_real_hooks)
        self.forward = self._compiler.for_child(module, self.name, self.as_python)

    def _with_real_hooks(self, obstacle: str, call: Any, args: tuple, kwargs: dict) -> Any:
        return self.around_forward(obstacle, call.__self__, args, kwargs)

    def around_forward(self, obstacle: str, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        if not private.has_hooks(module):
            return self.as_python(obstacle, module.forward, args, kwargs)
        # The hooks of tensor parallelism make subclasses, which is slow unless it is compiled.
        weight = tensors.odd_weight_behind_hooks(module)
        if weight and not [*module.children()] and not may_run_again():
            self._router.note(f"refold cannot trace {weight}", self.name, is_for_dynamo=True)
            return self._in_dynamo(private.own_call_of(module) or module, args, kwargs)
        advice = f"{advice_for(obstacle).text} {FOR_HOOKS}"
        self._router.note(obstacle, f"the hooks of {self.name}", advice)
        with self._router.routing():
            return private.call_with_slow_forward()(module, *args, **kwargs)

    def as_python(self, obstacle: str, function: Any, args: tuple, kwargs: dict) -> Any:
        module = getattr(function, "__self__", None)
        if self._calls_modules is None and isinstance(module, nn.Module):
            own = (it for it in module.modules() if it is not module)
            self._calls_modules = any(type(it).forward is not nn.Module.forward for it in own)
        is_pytorchs = type(module).__module__.startswith("torch.") and (
            "global flags" in obstacle or (not self._calls_modules and " on data" in obstacle)
        )
        is_for_dynamo = self._calls_modules is False and _suits_dynamo(obstacle, function)
        self._router.note(obstacle, self.name, FOR_PYTORCH if is_pytorchs else "", is_for_dynamo)
        if is_for_dynamo:
            return self._in_dynamo(function, args, kwargs)
        before = thread.module_calls
        with self._router.routing():
            result = function(*args, **kwargs)
        if self._calls_modules is None:
            self._calls_modules = thread.module_calls != before
        return result

    @functools.cached_property
    def _in_dynamo(self) -> Runner:
        return with_dynamo(self.name, self._compiler)


class Obstacles:
    """Those beneath one compiled function."""

    def __init__(self, name: str, compiler: ChildCompiler) -> None:
        self._name, self._compiler = name, compiler
        self._root = _Site(self, compiler, name)
        self._sites: dict[tuple[type, str], _Site] = {}
        # By a module's id. A path only chooses which guards are tried, so a stale one does no harm.
        self._paths: dict[int, str] = {}
        self._warned: set[str] = set()
        self._unreported: dict[str, tuple[str, str, str]] = {}
        self._is_first = True

    def site_of(self, module: nn.Module) -> _Site:
        kind = type(module)
        key = kind, self._paths.get(id(module)) or kind.__name__
        if key not in self._sites:
            site = _Site(self, self._compiler, key[1])
            site.add_runners(module)
            self._sites.setdefault(key, site)
        return self._sites[key]

    @contextlib.contextmanager
    def routing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if thread.router is None:
                stack.enter_context(diverted(private.call_module, _route_call, _is_routing))
                stack.enter_context(diverted(private.slow_forward, _route_forward, _is_routing))
                stack.enter_context(diverted(private.checkpoint(), _route_checkpoint, _is_routing))
            stack.enter_context(_with_router(self))
            yield

    def note(
        self, obstacle: str, place: str, advice: str = "", is_for_dynamo: bool = False
    ) -> None:
        """Each module around an obstacle meets it too. The innermost is the last, and is named."""
        cause = obstacle.rpartition(", which is")[2]
        if cause.startswith(_SUBCLASS):
            cause = cause.partition(" (at ")[0]
        # What shows only at the end of a trace has no line, but an outer trace has named one.
        for known in (*self._unreported, *self._warned):
            if known.startswith(f"{cause} (at "):
                cause, obstacle = known, obstacle + known.removeprefix(cause)
        if cause not in self._warned:
            doing = "leaves {} to torch.compile" if is_for_dynamo else "runs {} uncompiled"
            advice = advice or advice_for(obstacle).text
            self._unreported[cause] = doing.format(place), obstacle, advice

    def run(self, obstacle: str, target: Any, args: tuple, kwargs: dict) -> Any:
        """For a call of the compiled function itself."""
        if not self._is_first:
            result = self._run(obstacle, target, args, kwargs)
            self._warn(None)
            return result
        self._is_first = False
        for given in (getattr(target, "__self__", target), *args):
            for path, module in given.named_modules() if isinstance(given, nn.Module) else ():
                owner = f"{type(given).__name__}." * path[:1].isdigit()
                self._paths[id(module)] = owner + re.sub(r"\b\d+\b", "*", path)
        outer, thread.count = thread.count, _Count()
        try:
            result = self._run(obstacle, target, args, kwargs)
        finally:
            count, thread.count = thread.count, outer
        self._warn(count)
        return result

    def _run(self, obstacle: str, target: Any, args: tuple, kwargs: dict) -> Any:
        with self._compiler.building_together():
            if isinstance(target, nn.Module) and type(target).__call__ is nn.Module.__call__:
                return self.site_of(target).around_forward(obstacle, target, args, kwargs)
            return self._root.as_python(obstacle, target, args, kwargs)

    def _warn(self, count: _Count | None) -> None:
        rest = ""
        if count is not None and count.compiled:
            share = 100 * count.compiled // (count.compiled + count.eager)
            rest = f", and compiles the rest ({share}% of the operators)"
        messages = []
        while self._unreported:
            cause = next(iter(self._unreported))
            doing, obstacle, advice = self._unreported.pop(cause)
            self._warned.add(cause)
            messages.append((f"refold {doing}{rest}.", obstacle, advice))
        if messages:
            recording.note_obstacle(self._name, *("{} {}. {}".format(*it) for it in messages))
        for lines in messages:
            warnings.warn("\n  ".join(lines), stacklevel=stacks.depth_of_user())

"""What `compile` returns for a module, a function and an exported program."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from refold._compile.function import Compiled, Options


def wrap(model: Any, options: Options) -> Any:
    if isinstance(model, ExportedProgram):
        model = model.module()
    if isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule):
        return _twin(model, options)
    if not callable(model):
        raise TypeError(
            f"expected a module, a function or an ExportedProgram, but got {type(model).__name__}"
        )
    compiled = Compiled(model, options)
    if isinstance(model, types.MethodType):
        function = model.__func__

        # It is a method too, so that a deep copy of its object runs the copy's weights.
        @functools.wraps(function, updated=())
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return compiled.call(types.MethodType(function, self), args, kwargs)

        return types.MethodType(method, model.__self__)

    @functools.wraps(model, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    return call


class _Unannounced(nn.Module):
    """It keeps a twin's class out of any registry that the model's class has."""

    def __init_subclass__(cls) -> None:
        pass


def _twin(model: nn.Module, options: Options) -> nn.Module:
    """A module of a subclass, with the very `__dict__` of `model`. So it has the same weights,
    names and methods, and a method that calls `self(...)` runs compiled code."""
    base: Any = type(model)
    whole = Compiled(model, options)
    # Of the class, since a library may put a wrapper that calls this in the shared `__dict__`.
    without_hooks = functools.lru_cache(1)(lambda forward: Compiled(forward, options))

    def routed(name: str, compiled: Callable[[], Compiled]) -> Callable[..., Any]:
        @functools.wraps(getattr(base, name))
        def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # A replica of `DataParallel` has this class, and weights of its own.
            if torch.compiler.is_compiling() or self is not twin:
                return getattr(base, name)(self, *args, **kwargs)
            return compiled()(*args, **kwargs)

        return method

    def initialise(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        """`type(compiled)(...)`, as in a slice of a `Sequential`, makes a plain module."""
        object.__setattr__(self, "__class__", base)
        base.__init__(self, *args, **kwargs)

    def missing(self: nn.Module, name: str) -> Any:
        """A parametrization gives the model another class, with a property for its weight."""
        has_changed = type(model) is not base and self is twin
        return getattr(model, name) if has_changed else base.__getattr__(self, name)

    members = {
        "__getattr__": missing,
        "__init__": functools.wraps(base.__init__)(initialise),
        "__copy__": lambda _: _twin(copy.copy(model), options),
        "__call__": routed("__call__", lambda: whole),
        "forward": routed("forward", lambda: without_hooks(base.forward.__get__(model))),
        "__reduce_ex__": lambda _, _protocol: (_twin, (model, options)),
        "__deepcopy__": lambda _, memo: _twin(copy.deepcopy(model, memo), options),
        "__module__": base.__module__,
    }
    twin = object.__new__(type(base)(base.__name__, (_Unannounced, base), members))
    object.__setattr__(twin, "__dict__", vars(model))
    return twin

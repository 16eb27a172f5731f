"""A module's Python state while it is traced.

The module itself runs, so closures and hooks that refer to it see one object. What it assigns to
its attributes goes to an overlay that only the tracing thread sees. What it changes in other ways,
such as a list that it appends to, is put back afterwards.
"""

import collections
import contextlib
import functools
import logging
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from refold import _private
from refold._trace import patches
from refold._trace.patches import MISSING

_PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device))
_OPAQUE = (
    nn.Module,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    logging.Logger,
    threading.Thread,
    threading.Event,
    threading.Barrier,
    threading.Condition,
    threading.Semaphore,
)
_MAX_DEPTH = 4
_MAX_ARRAY_BYTES = 1 << 16


class _Thread(threading.local):
    state: "ModuleState | None" = None


_thread = _Thread()
_states: list["ModuleState"] = []


def is_same(a: Any, b: Any) -> bool:
    """Whether a program that read `a` would do the same with `b`."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple | list | collections.deque):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(is_same, a.values(), b.values()))
    if _is_array(a):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    return (type(a) in _PLAIN or type(a) is set) and repr(a) == repr(b)


def _is_array(value: Any) -> bool:
    return "numpy" in sys.modules and type(value) is sys.modules["numpy"].ndarray


@dataclass
class Assignment:
    """The last value that an attribute was given, and the lines that wrote and read it."""

    module: nn.Module
    attribute: str
    name: str
    before: Any
    value: Any = None
    source: str = ""
    writers: set[str] = field(default_factory=set)
    readers: set[str] = field(default_factory=set)


class _Overlay:
    """Stands on a module's class for one attribute. It is transparent to other threads."""

    def __init__(self, owner: type, name: str, shadowed: Any) -> None:
        self._owner, self._name, self._shadowed = owner, name, shadowed

    def __get__(self, module: Any, kind: type) -> Any:
        if module is not None:
            state = _thread.state
            if state and (assignment := state.assignments.get((id(module), self._name))):
                assignment.readers.add(state.source())
                if assignment.value is MISSING:
                    raise AttributeError(self._name)
                return assignment.value
            if self._name in vars(module):
                return vars(module)[self._name]
        if self._shadowed is MISSING:
            return getattr(super(self._owner, kind if module is None else module), self._name)
        bind = getattr(type(self._shadowed), "__get__", None)
        return bind(self._shadowed, module, kind) if bind else self._shadowed

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)[self._name] = value

    def __delete__(self, module: Any) -> None:
        state = _thread.state
        if state and (assignment := state.assignments.get((id(module), self._name))):
            assignment.value = MISSING
        elif vars(module).pop(self._name, MISSING) is MISSING:
            raise AttributeError(self._name)


def _assigning(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def assign(module: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        state = _thread.state
        if state and id(module) in state.paths:
            value = args[0] if args else kwargs["tensor"]
            if state.assign(module, name, value):
                return
        for other in _states:
            if other is not state:
                other.assigned_elsewhere.add((id(module), name))
        original(module, name, *args, **kwargs)

    return assign


def _walk(module: nn.Module, path: str, found: list[tuple[str, nn.Module]]) -> None:
    found.append((path, module))
    for name, child in _private.children(module).items():
        if child is not None:
            _walk(child, f"{path}.{name}" if path else name, found)


class ModuleState:
    """Without `hides`, assignments are noted and made, and undone at the end."""

    def __init__(self, root: nn.Module, source: Callable[[], str], hides: bool = True) -> None:
        self.modules: list[tuple[str, nn.Module]] = []
        _walk(root, "", self.modules)
        self.paths = {id(module): path for path, module in reversed(self.modules)}
        self.source, self._hides = source, hides
        self.assignments: dict[tuple[int, str], Assignment] = {}
        self.assigned_elsewhere: set[tuple[int, str]] = set()
        self.on_assignment: Callable[[str, Any], None] = lambda name, value: None
        # Tensors that are neither parameters nor buffers, each with its first name.
        self.tensors: dict[int, tuple[torch.Tensor, str]] = {}
        # Those that attributes hold, hooks included.
        self.functions: set[types.FunctionType] = set()
        self._attributes: list[tuple[nn.Module, dict[str, Any]]] = []
        self._empty: list[Any] = []
        self._filled: dict[int, tuple[Any, Any, str]] = {}
        self._cleanup = contextlib.ExitStack()
        for path, module in self.modules:
            if self.paths[id(module)] == path:
                self._remember_module(module, f"{path}." if path else "")

    def _remember_module(self, module: nn.Module, prefix: str) -> None:
        attributes = vars(module)
        self._attributes.append((module, attributes.copy()))
        for name, value in attributes.items():
            kind = type(value)
            if kind in _PLAIN:
                continue
            if (kind is collections.OrderedDict or kind is dict or kind is set) and not value:
                self._empty.append(value)
            elif name in ("_parameters", "_buffers", "_modules"):
                self._filled[id(value)] = value, value.copy(), prefix + name
            else:
                self._remember(value, prefix + name, 0)

    def _remember(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.setdefault(id(value), (value, name if depth == 0 else ""))
            return
        if isinstance(value, types.FunctionType):
            self.functions.add(value)
        if id(value) in self._filled or depth > _MAX_DEPTH or isinstance(value, _OPAQUE):
            return
        if isinstance(value, dict):
            self._filled[id(value)] = value, dict(value), name
        elif isinstance(value, list | set | collections.deque):
            self._filled[id(value)] = value, list(value), name
        elif _is_array(value) and value.nbytes <= _MAX_ARRAY_BYTES:
            self._filled[id(value)] = value, value.copy(), name
            return
        elif not isinstance(value, tuple):
            if type(attributes := getattr(value, "__dict__", None)) is dict:
                self._remember(attributes, name, depth)
            return
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _PLAIN:
                self._remember(item, name, depth + 1)

    def assign(self, module: nn.Module, attribute: str, value: Any) -> bool:
        """False if the assignment is left to the module."""
        on_class = next(
            (vars(c)[attribute] for c in type(module).__mro__ if attribute in vars(c)), 0
        )
        if hasattr(on_class, "__set__") and not isinstance(on_class, _Overlay):
            return False
        key = id(module), attribute
        name = ".".join(filter(None, (self.paths[id(module)], attribute)))
        self.on_assignment(name, value)
        if key not in self.assignments:
            before = getattr(module, attribute, MISSING)
            if self._hides:
                overlay = functools.partial(_Overlay, type(module), attribute)
                self._cleanup.enter_context(patches.patched(type(module), attribute, overlay))
            self.assignments[key] = Assignment(module, attribute, name, before)
        assignment = self.assignments[key]
        assignment.value, assignment.source = value, self.source()
        assignment.writers.add(assignment.source)
        return self._hides

    def _changed_containers(self) -> Iterator[tuple[Any, Any, str]]:
        for value, saved, name in self._filled.values():
            now = value if _is_array(value) else type(saved)(value)
            if not is_same(now, saved):
                yield value, saved, name

    def _changed_attributes(self) -> Iterator[tuple[nn.Module, str, Any]]:
        """Those that were not set through the module's `__setattr__`, unless it does not hide."""
        for module, saved in self._attributes:
            now = vars(module)
            if len(now) == len(saved) and all(map(operator.is_, now.values(), saved.values())):
                continue
            for name in [*saved, *now.keys() - saved.keys()]:
                is_changed = now.get(name, MISSING) is not saved.get(name, MISSING)
                if is_changed and (id(module), name) not in self.assigned_elsewhere:
                    yield module, name, saved.get(name, MISSING)

    def changed_in_place(self) -> list[str]:
        """The names of what has changed by other means than an assignment."""
        names = [
            name for value, _, name in self._changed_containers() if not self._is_others(value)
        ]
        for module, name, _ in self._changed_attributes():
            names.append(".".join(filter(None, (self.paths[id(module)], name))))
        if any(self._empty):
            filled = {id(value) for value in self._empty if value}
            for module, saved in self._attributes:
                prefix = [self.paths[id(module)]] if self.paths[id(module)] else []
                names += [".".join([*prefix, n]) for n, v in saved.items() if id(v) in filled]
        return names

    def _is_others(self, container: Any) -> bool:
        """Whether it is a table of buffers or parameters that another thread has assigned to."""
        owners = {owner for owner, _ in self.assigned_elsewhere.copy()}
        return any(
            container is table(module)
            for module, _ in (self._attributes if owners else ())
            if id(module) in owners
            for table in (_private.buffers, _private.parameters)
        )

    def _restore(self) -> None:
        for module, name, value in list(self._changed_attributes()):
            vars(module).pop(name) if value is MISSING else vars(module).update({name: value})
        for container in filter(None, self._empty):
            container.clear()
        for container, saved, _ in list(self._changed_containers()):
            if _is_array(container):
                container[...] = saved
            elif not self._is_others(container):
                container.clear()
                fill = container.update if isinstance(container, dict | set) else container.extend
                fill(saved)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever this thread does to the module in here is gone afterwards."""
        outer = _thread.state
        with self._cleanup as cleanup:
            for name in ("__setattr__", "register_buffer"):
                cleanup.enter_context(patches.patched(nn.Module, name, _assigning))
            _states.append(self)
            _thread.state = self
            try:
                yield
            finally:
                _thread.state = outer
                self._restore()
                _states.remove(self)

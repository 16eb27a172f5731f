"""A module's Python state while it is traced.

The module itself runs, so closures and hooks that refer to it see one object. What it assigns to
its attributes goes to an overlay that only the tracing thread sees. What it changes in other ways,
such as a list that it appends to, is put back afterwards.
"""

import collections
import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from refold._torch import private
from refold._trace import patches
from refold._trace.containers import PLAIN, Containers, refill
from refold._trace.patches import MISSING


class _Thread(threading.local):
    state: "ModuleState | None" = None


_thread = _Thread()
_states: list["ModuleState"] = []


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


class Overlay:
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


def modules_in(module: nn.Module, path: str = "") -> list[tuple[str, nn.Module]]:
    """Under each of their names, with `module` first."""
    found = [(path, module)]
    for name, child in private.children(module).items():
        if child is not None:
            found += modules_in(child, f"{path}.{name}" if path else name)
    return found


class ModuleState:
    """Without `hides`, assignments are noted and made, and undone at the end."""

    def __init__(
        self, modules: list[tuple[str, nn.Module]], source: Callable[[], str], hides: bool = True
    ) -> None:
        self.modules = modules
        self.paths = {id(module): path for path, module in reversed(self.modules)}
        self.source, self._hides = source, hides
        self.assignments: dict[tuple[int, str], Assignment] = {}
        self.assigned_elsewhere: set[tuple[int, str]] = set()
        self.on_assignment: Callable[[str, Any], None] = lambda name, value: None
        self._attributes: list[tuple[nn.Module, dict[str, Any]]] = []
        self._empty: list[Any] = []
        # What attributes hold, hooks included, but not the weights and children.
        self.held = Containers()
        self._cleanup = contextlib.ExitStack()
        for path, module in self.modules:
            if self.paths[id(module)] == path:
                self._remember_module(module, f"{path}." if path else "")

    def _remember_module(self, module: nn.Module, prefix: str) -> None:
        attributes = vars(module)
        self._attributes.append((module, attributes.copy()))
        for name, value in attributes.items():
            kind = type(value)
            if kind in PLAIN:
                continue
            if (kind is collections.OrderedDict or kind is dict or kind is set) and not value:
                self._empty.append(value)
            elif name in ("_parameters", "_buffers", "_modules"):
                self.held.remember_table(value, prefix + name)
            else:
                self.held.remember(value, prefix + name)

    def assign(self, module: nn.Module, attribute: str, value: Any) -> bool:
        """False if the assignment is left to the module."""
        on_class = next(
            (vars(c)[attribute] for c in type(module).__mro__ if attribute in vars(c)), 0
        )
        if hasattr(on_class, "__set__") and not isinstance(on_class, Overlay):
            return False
        key = id(module), attribute
        name = ".".join(filter(None, (self.paths[id(module)], attribute)))
        self.on_assignment(name, value)
        if key not in self.assignments:
            before = getattr(module, attribute, MISSING)
            if self._hides:
                overlay = functools.partial(Overlay, type(module), attribute)
                self._cleanup.enter_context(patches.patched(type(module), attribute, overlay))
            self.assignments[key] = Assignment(module, attribute, name, before)
        assignment = self.assignments[key]
        assignment.value, assignment.source = value, self.source()
        assignment.writers.add(assignment.source)
        return self._hides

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
        names = [name for value, _, name in self.held.changed() if not self._is_others(value)]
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
            for table in (private.buffers, private.parameters)
        )

    def _restore(self) -> None:
        for module, name, value in list(self._changed_attributes()):
            vars(module).pop(name) if value is MISSING else vars(module).update({name: value})
        for container in filter(None, self._empty):
            container.clear()
        for container, saved, _ in list(self.held.changed()):
            if not self._is_others(container):
                refill(container, saved)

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

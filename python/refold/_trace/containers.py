"""What the containers and plain objects behind some values hold, so that a change can be undone."""

import collections
import contextlib
import functools
import io
import logging
import random
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device))
_OPAQUE = (
    nn.Module,
    type,
    types.ModuleType,
    types.FunctionType,
    logging.Logger,
    threading.Thread,
    threading.Event,
    threading.Barrier,
    threading.Condition,
    threading.Semaphore,
)
_MAX_DEPTH = 4
_MAX_ARRAY_BYTES = 1 << 26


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
    return (type(a) in PLAIN or type(a) is set) and repr(a) == repr(b)


def _is_array(value: Any) -> bool:
    return "numpy" in sys.modules and type(value) is sys.modules["numpy"].ndarray


def _is_stream(value: Any) -> bool:
    kind = type(value)
    if kind in PLAIN or issubclass(kind, io.IOBase):
        return False
    is_numpy = kind.__module__.startswith("numpy.random")
    return is_numpy or hasattr(kind, "__next__") or issubclass(kind, random.Random)


def _is_users(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names


def _slots(value: Any) -> dict[Any, Any]:
    """The values of its `__slots__` that are set, by their descriptors."""
    found = {}
    for kind in type(value).__mro__:
        for member in vars(kind).values() if "__slots__" in vars(kind) else ():
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[member] = member.__get__(value)
    return found


def _contents(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, list | set | collections.deque):
        return list(container)
    return container if _is_array(container) else _slots(container)


class Containers:
    def __init__(self) -> None:
        # What was met inside. A tensor has a name only if it is itself the value of that name.
        self.tensors: dict[int, tuple[torch.Tensor, str]] = {}
        self.functions: set[types.FunctionType] = set()
        self.modules: dict[int, tuple[nn.Module, str]] = {}
        # The names of iterators and random generators, whose state cannot be put back.
        self.streams: set[Any] = set()
        self._saved: dict[int, tuple[Any, Any, str]] = {}

    def __contains__(self, container: Any) -> bool:
        return id(container) in self._saved

    def remember_table(self, table: dict, name: str) -> None:
        """Without what its items hold."""
        self._saved[id(table)] = table, dict(table), name

    def remember(self, value: Any, name: str, depth: int = 0) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.setdefault(id(value), (value, name if depth == 0 else ""))
            return
        if isinstance(value, types.FunctionType):
            if value not in self.functions:
                self.functions.add(value)
                self.remember((value.__defaults__, value.__kwdefaults__), name, depth)
        elif isinstance(value, nn.Module):
            self.modules.setdefault(id(value), (value, name))
        elif _is_stream(value):
            self.streams.add(name.rpartition(".")[2])
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self.remember(value.__self__, name, depth)
        elif isinstance(value, functools.partial):
            self.remember((value.func, value.args, value.keywords), name, depth)
        if id(value) in self._saved or depth > _MAX_DEPTH or isinstance(value, _OPAQUE):
            return
        if isinstance(value, dict):
            self.remember_table(value, name)
            self.streams.update(key for key, item in list(value.items()) if _is_stream(item))
        elif isinstance(value, list | set | collections.deque):
            self._saved[id(value)] = value, list(value), name
        elif _is_array(value) and value.nbytes <= _MAX_ARRAY_BYTES:
            self._saved[id(value)] = value, value.copy(), name
            return
        elif not isinstance(value, tuple):
            # PyTorch's own machinery, such as an operator, has caches.
            is_pytorchs = type(value).__module__.startswith("torch._")
            if is_pytorchs:
                return
            if type(attributes := getattr(value, "__dict__", None)) is dict:
                self.remember(attributes, name, depth)
            # PyTorch's and the standard library's, such as a path, keep caches in theirs.
            if hasattr(type(value), "__slots__") and _is_users(type(value)):
                self._saved[id(value)] = value, (slots := _slots(value)), name
                self.remember(tuple(slots.values()), name, depth)
            return
        for item in list(value.values() if isinstance(value, dict) else value):
            if type(item) not in PLAIN:
                self.remember(item, name, depth + 1)

    def changed(self) -> Iterator[tuple[Any, Any, str]]:
        """Each container that has changed, what it held, and its name."""
        for value, saved, name in self._saved.values():
            if not is_same(_contents(value), saved):
                yield value, saved, name

    def changed_numbers(self) -> dict[tuple, Any]:
        """Those that have taken the place of another, by their container's name and id, and key."""
        found: dict[tuple, Any] = {}
        for value, saved, name in self.changed():
            now, before = (
                it if isinstance(it, dict) else dict(enumerate(it))
                for it in (_contents(value), saved)
            )
            found |= {
                (name, id(value), key): now[key]
                for key in now.keys() & before
                if isinstance(now[key], int | float) and not is_same(now[key], before[key])
            }
        return found


def refill(container: Any, saved: Any) -> None:
    if _is_array(container):
        container[...] = saved
        return
    if not isinstance(container, dict | list | set | collections.deque):
        for member in _slots(container):
            member.__delete__(container)
        for member, value in saved.items():
            member.__set__(container, value)
        return
    container.clear()
    if isinstance(container, dict):
        # A Counter's `update` would add.
        for key, value in saved.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(saved)

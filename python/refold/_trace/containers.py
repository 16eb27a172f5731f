"""What the lists, dicts and plain objects behind some values hold, so that a change can be undone."""

import collections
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
_MAX_ARRAY_BYTES = 1 << 16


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
            return None
        if isinstance(value, types.FunctionType):
            self.functions.add(value)
        elif isinstance(value, nn.Module):
            self.modules.setdefault(id(value), (value, name))
        elif _is_stream(value):
            self.streams.add(name.rpartition(".")[2])
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            return self.remember(value.__self__, name, depth)
        elif isinstance(value, functools.partial):
            return self.remember((value.func, value.args, value.keywords), name, depth)
        if id(value) in self._saved or depth > _MAX_DEPTH or isinstance(value, _OPAQUE):
            return None
        if isinstance(value, dict):
            self.remember_table(value, name)
            self.streams.update(key for key, item in list(value.items()) if _is_stream(item))
        elif isinstance(value, list | set | collections.deque):
            self._saved[id(value)] = value, list(value), name
        elif _is_array(value) and value.nbytes <= _MAX_ARRAY_BYTES:
            self._saved[id(value)] = value, value.copy(), name
            return None
        elif not isinstance(value, tuple):
            if type(attributes := getattr(value, "__dict__", None)) is dict:
                self.remember(attributes, name, depth)
            return None
        for item in list(value.values() if isinstance(value, dict) else value):
            if type(item) not in PLAIN:
                self.remember(item, name, depth + 1)

    def changed(self) -> Iterator[tuple[Any, Any, str]]:
        """Each container that has changed, what it held, and its name."""
        for value, saved, name in self._saved.values():
            now = value if _is_array(value) else type(saved)(value)
            if not is_same(now, saved):
                yield value, saved, name


def refill(container: Any, saved: Any) -> None:
    if _is_array(container):
        container[...] = saved
        return
    container.clear()
    if isinstance(container, dict):
        # A Counter's `update` would add.
        for key, value in saved.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(saved)

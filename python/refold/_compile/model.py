"""The modules that a compiled function runs, as its guards see them.

Each call asks whether any container has changed. Only then are the facts read again.
"""

import collections
import gc
import types
import weakref
from typing import Any

import torch
from torch import nn

from refold import _core
from refold._compile.arguments import own_attributes, tensor_row, why_not_plain
from refold._compile.facts import PLAIN, Fact, Interned, Same
from refold._torch import private

_TABLES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


class _Reading:
    def __init__(self, roots: list[tuple[str, nn.Module]]) -> None:
        self.facts: list[Fact] = []
        self.modules: list[tuple[str, nn.Module]] = []
        self.weights: list[torch.Tensor] = []
        self.weight_names: dict[int, str] = {}
        self.watched: list[Any] = []
        self.obstacle = ""
        self._names: dict[int, str] = {}
        self._classes: dict[type, Same] = {}
        for name, table in private.global_hooks().items():
            self.facts.append(("every module", name, self._token(table, name)))
        for path, module in roots:
            self._add_module(module, path)

    def _add_module(self, module: nn.Module, path: str) -> str:
        if id(module) in self._names:
            return f"the module {self._names[id(module)]}"
        owner = self._names[id(module)] = path or "model"
        prefix, facts, watched = f"{path}." if path else "", self.facts, self.watched
        if isinstance(module, torch.jit.ScriptModule):
            self.obstacle = f"{owner}, which is a TorchScript module"
            return "a script"
        self.modules.append((path, module))
        watched += module, vars(module)
        facts.append((owner, "class", self._class(type(module))))
        for name, value in vars(module).items():
            if type(value) in PLAIN:
                facts.append((owner, name, repr(value)))
            elif name in _BOOKKEEPING and not value:
                watched.append(value)
            elif name in _TABLES:
                watched.append(value)
                facts.append((owner, name, tuple(value.keys())))
                for key, item in value.items():
                    if name == "_modules" and id(item) in self._names:
                        self.modules.append((prefix + key, item))
                    facts.append((owner, key, self._token(item, prefix + key)))
            else:
                facts.append((owner, name, self._token(value, prefix + name)))
        return "a module"

    def _class(self, kind: type) -> Same:
        """With its attributes and methods, which stand for those of each of its modules."""
        if kind not in self._classes:
            self._classes[kind] = Same(kind)
            for base in kind.__bases__:
                if base not in (nn.Module, object):
                    self._class(base)
            if kind is not nn.Module:
                # The dict behind the read-only view.
                self.watched += gc.get_referents(vars(kind))
                for name, value in vars(kind).items():
                    if name == "__call__" or not name.startswith("__"):
                        token = self._token(value, f"{kind.__name__}.{name}")
                        self.facts.append((kind.__name__, name, token))
        return self._classes[kind]

    def _token(self, value: Any, name: str) -> Any:
        if type(value) in PLAIN:
            return repr(value)
        if type(value) in weakref.ProxyTypes:
            return Same(value)
        if isinstance(value, torch.Tensor):
            if id(value) not in self.weight_names:
                self.weight_names[id(value)] = name
                self.weights.append(value)
                self.watched.append(vars(value))
                for key, item in own_attributes(value).items():
                    self.facts.append((name, key, self._token(item, f"{name}.{key}")))
            return f"the tensor {self.weight_names[id(value)]}"
        if isinstance(value, nn.Module):
            return self._add_module(value, name)
        if type(value) is types.MethodType:
            return Same(value.__func__), self._token(value.__self__, f"{name}.__self__")
        if not isinstance(value, tuple | list | set | frozenset | dict | collections.deque):
            return Same(value)
        if not isinstance(value, tuple | frozenset):
            if id(value) in self._names:
                return f"the container {self._names[id(value)]}"
            self._names[id(value)] = name
            self.watched.append(value)
        kind = type(value).__name__
        if isinstance(value, dict):
            return kind, *(
                (self._token(key, f"{name}.{at}.key"), self._token(item, f"{name}.{at}"))
                for at, (key, item) in enumerate(value.items())
            )
        return kind, *(self._token(item, f"{name}.{at}") for at, item in enumerate(value))


class ModelView:
    """`refresh` brings its attributes, and the weights of the cache, up to date."""

    def __init__(self, cache: _core.FunctionCache, root: nn.Module | None) -> None:
        self._cache = cache
        self.roots: list[tuple[str, nn.Module]] = [] if root is None else [("", root)]
        # Tensors from globals and other objects. When one is gone, so is the code that read it.
        self._captured: list[weakref.ref] = []
        self._interned: dict[tuple[Fact, ...], Interned] = {}
        self._snapshot: _core.Snapshot | None = None
        self._memory: tuple[list[int], list[int]] | None = None
        self.obstacle, self.is_lazy = "", False

    def add_root(self, module: nn.Module, name: str) -> None:
        taken = {path for path, _ in self.modules} | {path for path, _ in self.roots}
        self.roots.append((f"{name}_{len(self.roots)}" if name in taken else name, module))
        self._snapshot = None

    def capture(self, tensors: list[torch.Tensor]) -> None:
        self._captured += map(weakref.ref, tensors)
        self._snapshot = None

    def keep_facts(self) -> None:
        """A model that comes back to these facts gets this very object again."""
        self._interned[self.facts.facts] = self.facts

    def refresh(self) -> list[torch.Tensor]:
        """Returns the weights, with every other tensor that the modules hold or have captured."""
        captured: list[Any] = [reference() for reference in self._captured]
        is_intact = all(tensor is not None for tensor in captured)
        if not (self._snapshot is not None and self._snapshot.holds() and is_intact):
            captured = self._read([tensor for tensor in captured if tensor is not None])
        weights = self._weights + captured
        if not (
            self._memory and self._layouts.check(*weights) and self._memory == _memory_of(weights)
        ):
            self._describe(weights)
        return weights

    def _read(self, captured: list[torch.Tensor]) -> list[torch.Tensor]:
        reading = _Reading(self.roots)
        self.modules, self.weight_names = reading.modules, reading.weight_names
        self._weights, self._module_obstacle = reading.weights, reading.obstacle
        captured = [tensor for tensor in captured if id(tensor) not in self.weight_names]
        self._captured = list(map(weakref.ref, captured))
        for at, tensor in enumerate(captured):
            name = self.weight_names[id(tensor)] = f"outer tensor {at}"
            reading.facts.append((name, "identity", Same(tensor)))
        facts = tuple(reading.facts)
        self.facts = self._interned.get(facts) or Interned(facts)
        self._kept: list[Any] = [reading.watched]
        self._snapshot, self._memory = _core.Snapshot(reading.watched, self._kept), None
        return captured

    def _describe(self, weights: list[torch.Tensor]) -> None:
        names = list(self.weight_names.values())
        self._memory, self.obstacle = None, self._module_obstacle
        self.is_lazy = any(map(nn.parameter.is_lazy, weights))
        for name, tensor in zip(names, weights, strict=True):
            if self.is_lazy or self.obstacle:
                return
            if reason := why_not_plain(tensor):
                self.obstacle = f"{name}, which is {reason}"
        if not self.obstacle:
            rows = [tensor_row(n, t, None) for n, t in zip(names, weights, strict=True)]
            self._cache.set_weights(rows)
            self._layouts = private.TensorGuards(
                *weights, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
            self._memory = _memory_of(weights)


def _memory_of(weights: list[torch.Tensor]) -> tuple[list[int], list[int]]:
    """It changes with a weight's offset, and with what it shares its memory with."""
    return list(map(private.storage_id, weights)), list(map(torch.Tensor.data_ptr, weights))

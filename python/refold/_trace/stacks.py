"""Which frames a node's stack trace shows, and which module made the call."""

import collections
import os
import sys
import traceback
from collections.abc import Callable
from types import CodeType

import torch

from refold import _core
from refold._state import code_levels

ModuleStack = dict[str, tuple[str, str]]

_SHOWN, _USERS = 1, 2


def _is_shown(code: CodeType) -> bool:
    return code.co_name == "forward" or code.co_filename == torch.__file__


def is_users(code: CodeType) -> bool:
    return code_levels.is_users_file(code.co_filename)


def depth_of_user() -> int:
    """The `stacklevel` at which a warning of the caller points to the user's own line."""
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    return next((depth for depth, (frame, _) in frames if is_users(frame.f_code)), 1)


def classify_code(code: CodeType) -> int:
    return _SHOWN * _is_shown(code) + _USERS * is_users(code)


def format_stack(frames: list[tuple[CodeType, int]]) -> tuple[str, str]:
    """The trace as `torch.export` writes it, and the user's line. `frames` are innermost first."""
    shown = [(c.co_filename, line, c.co_name, None) for c, line in frames if _is_shown(c)]
    text = "".join(traceback.StackSummary.from_list(shown[::-1]).format()).strip()
    code, line = next((f for f in frames if is_users(f[0])), frames[0] if frames else (None, 0))
    return text, f"{os.path.basename(code.co_filename)}:{line}" if code else ""


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class ModuleStacks:
    """Keeps `nn_module_stack` as modules are entered and left."""

    def __init__(self, recorder: _core.Recorder, modules: list[tuple[str, torch.nn.Module]]):
        self._recorder = recorder
        self._paths: dict[int, list[str]] = {}
        for path, module in modules:
            self._paths.setdefault(id(module), []).append(path)
        self._calls: collections.Counter[str] = collections.Counter()
        self._open: list[tuple[ModuleStack, str]] = [({}, "")]
        # The sizes of the inputs are read before the module is called.
        kind = type(modules[0][1]) if modules else torch.nn.Module
        recorder.set_module({"L__self__": ("", _class_name(kind))}, "")

    @property
    def path(self) -> str:
        return self._open[-1][1]

    def _paths_of(self, module: torch.nn.Module) -> list[str]:
        return self._paths.get(id(module), [])

    def enter(self, module: torch.nn.Module) -> None:
        stack, path = self._open[-1]
        if paths := self._paths_of(module):
            path = paths[0] if len(paths) == 1 else self._likeliest(paths, path)
            calls = self._calls[path]
            self._calls[path] = calls + 1
            key = f"L__self__{path}@{calls}" if calls else f"L__self__{path}"
            stack = {**stack, key: (path, _class_name(type(module)))}
        self._open.append((stack, path))
        self._recorder.set_module(stack, path)

    def leave(self) -> None:
        self._open.pop()
        if len(self._open) > 1:
            self._recorder.set_module(*self._open[-1])

    def _likeliest(self, paths: list[str], caller: str) -> str:
        """Of a shared module's names, those nearest to its caller take turns."""
        parts = caller.split(".")

        def nearness(path: str) -> int:
            return len(os.path.commonprefix([parts, path.split(".")[:-1]]))

        return min(paths, key=lambda path: (-nearness(path), self._calls[path]))


class FoundModules(ModuleStacks):
    """For a compile, whose modules are wherever the walk has met them."""

    def __init__(self, recorder: _core.Recorder, path_of: Callable[[object], str | None]) -> None:
        super().__init__(recorder, [])
        self._path_of = path_of

    def _paths_of(self, module: torch.nn.Module) -> list[str]:
        path = self._path_of(module)
        return [] if path is None else [path]


def modules_in(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Under each of their names, with `module` first."""
    return list(module.named_modules(remove_duplicate=False))

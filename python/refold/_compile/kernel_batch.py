"""Puts off building Inductor's C++ kernels until all parts have been lowered.

The Python module that Inductor writes for a part asks for each kernel when it is loaded, whether it
is new or comes from a cache. Inside `together`, and on that thread only, it gets a stand-in. Once
the kernel is built it takes the stand-in's place in the module, so calls cost what they did.

Triton's kernels are not put off: Inductor saves them, compiled, with each part's cache entry.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from refold import _core
from refold._compile import kernel_library
from refold._compile.kernel_library import Entry, Kernel
from refold._torch import moved, private

_ALONE = "refold builds each kernel alone, which is slower"


def _inductor_settings() -> dict[str, Any]:
    config = private.inductor_config
    return {name: getattr(config, name) for name in private.config_names(config)}


class _Group:
    """Kernels that have one build command, and the settings that it came from."""

    def __init__(self) -> None:
        self._settings = _inductor_settings()
        self._lock = threading.RLock()
        self._entries: dict[Kernel, Entry] = {}
        self._waiting: dict[Kernel, list[tuple[dict[str, Any], str]]] = {}

    def add(self, kernel: Kernel) -> "_StandIn":
        with self._lock:
            self._waiting.setdefault(kernel, [])
        return _StandIn(self, kernel)

    def install_when_built(self, kernel: Kernel, scope: dict[str, Any], name: str) -> None:
        with self._lock:
            self._waiting.setdefault(kernel, []).append((scope, name))

    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def entry(self, kernel: Kernel) -> Entry:
        with self._lock:
            try:
                self.build()
            except Exception:
                if kernel not in self._entries:
                    raise
            return self._entries[kernel]

    def build(self) -> None:
        with self._lock:
            try:
                if missing := [it for it in self._waiting if it not in self._entries]:
                    now = _inductor_settings()
                    changed = {k: v for k, v in self._settings.items() if now[k] is not v}
                    with private.inductor_config.patch(changed):
                        self._build(missing)
            finally:
                for kernel in self._waiting.keys() & self._entries.keys():
                    for scope, name in self._waiting.pop(kernel):
                        scope[name] = self._entries[kernel]

    def _build(self, kernels: list[Kernel]) -> None:
        try:
            self._entries |= kernel_library.build(kernels)
        except Exception as error:
            _core.log(f"building each kernel alone, after {type(error).__name__}")
        errors = []
        for kernel in [it for it in kernels if it not in self._entries]:
            try:
                load = private.KernelCache.load_pybinding
                self._entries[kernel] = load(kernel.argument_types, kernel.source)
            except Exception as error:
                errors.append(error)
        if errors:
            raise private.InductorError(errors[0], inspect.currentframe()) from None


class _StandIn:
    """It builds its group if it is called early, as by a benchmark of Inductor's."""

    def __init__(self, group: _Group, kernel: Kernel) -> None:
        self.group, self.kernel = group, kernel

    def __call__(self, *arguments: Any) -> None:
        self.group.entry(self.kernel)(*arguments)


class _Batch:
    def __init__(self) -> None:
        self.groups: dict[str, _Group] = {}
        # The command is slow to work out, and is the same throughout a module.
        self._loader: Any = None
        self._command = ""

    def get(self, loader: Any, kernel: Kernel) -> Entry:
        private.kernel_log.info("CPP+Bindings Kernel:\n%s", kernel.source)
        if loader is not self._loader:
            self._loader, self._command = loader, kernel_library.build_command()
        if entry := kernel_library.find(kernel, self._command):
            return entry
        if self._command not in self.groups:
            self.groups[self._command] = _Group()
        return self.groups[self._command].add(kernel)


class _BatchState(threading.local):
    batch: _Batch | None = None


_thread = _BatchState()


@functools.cache
def _listen() -> None:
    """For good, since putting Inductor's methods back could race with another thread."""
    loaders = private.AsyncCompile
    build_alone, wait_for_module = loaders.cpp_pybinding, loaders.wait

    @functools.wraps(build_alone)
    def cpp_pybinding(self: Any, *args: Any, **kwargs: Any) -> Any:
        alone, batch = functools.partial(build_alone, self, *args, **kwargs), _thread.batch
        if batch is None or kwargs or len(args) != 2:
            return alone()
        kernel = Kernel(tuple(args[0]), args[1])
        if not kernel.can_share_a_library():
            return alone()
        return batch.get(self, kernel)

    @functools.wraps(wait_for_module)
    def wait(self: Any, scope: dict[str, Any]) -> None:
        wait_for_module(self, scope)
        if _thread.batch is not None:
            for name, value in list(scope.items()):
                if type(value) is _StandIn:
                    value.group.install_when_built(value.kernel, scope, name)

    loaders.cpp_pybinding, loaders.wait = cpp_pybinding, wait


def is_waiting() -> bool:
    """Whether this thread has put off a kernel. To run it now would cost a build of its own."""
    batch = _thread.batch
    return batch is not None and any(it.is_waiting() for it in batch.groups.values())


@contextlib.contextmanager
def together(
    building: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Iterator[None]:
    """Builds the kernels at its end, inside `building()`. It joins an outer block.

    If the block raises, the kernels so far are built when one of them is first called.
    """
    if _thread.batch is not None or moved.falls_back(_ALONE, "kernels"):
        yield
        return
    _listen()
    batch = _thread.batch = _Batch()
    try:
        yield
    finally:
        _thread.batch = None
    for group in batch.groups.values():
        with building():
            group.build()

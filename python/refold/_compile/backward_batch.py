"""Lowers the backward passes of a compile's parts when the first of them is needed.

AOTAutograd lowers a backward graph just before it runs, so each would wait for its own kernels.
Lowering them with the forward pass would cost those who never call `backward`.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from refold._compile import kernel_batch
from refold._torch import moved, private


class _Siblings:
    def __init__(self) -> None:
        self.compilers: list[weakref.ref[Any]] = []

    def lower(self, needed: Any, lower: Callable[..., Any], **options: Any) -> Any:
        # A pass that fails to be lowered or built may never be needed. If it is, it fails again.
        with private.compile_lock, kernel_batch.together(lambda: contextlib.suppress(Exception)):
            compiled = lower(needed, **options)
            others, self.compilers = self.compilers, []
            for compiler in (it() for it in others):
                with contextlib.suppress(Exception):
                    if compiler is not None:
                        lower(compiler, saved_tensors_use_once=False)
        return compiled


class _BackwardState(threading.local):
    siblings: _Siblings | None = None


_thread = _BackwardState()


@functools.cache
def _listen() -> None:
    compilers = private.lazy_backward_compilers()
    if compilers is None:
        return
    create, lower = compilers.__init__, compilers.get_or_compile

    @functools.wraps(create)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if _thread.siblings is not None:
            self.refold_siblings = _thread.siblings
            _thread.siblings.compilers.append(weakref.ref(self))

    @functools.wraps(lower)
    def get_or_compile(self: Any, **options: Any) -> Any:
        if self.compiled_bw is None and hasattr(self, "refold_siblings"):
            return self.refold_siblings.lower(self, lower, **options)
        return lower(self, **options)

    compilers.__init__, compilers.get_or_compile = __init__, get_or_compile


def each_together(lower: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's lowering. An older PyTorch hides the other parts, so each is one build."""

    def lowering(*args: Any, **kwargs: Any) -> Any:
        with kernel_batch.together() if kwargs.get("is_backward") else contextlib.nullcontext():
            return lower(*args, **kwargs)

    return lower if moved.missing("compile") or private.lazy_backward_compilers() else lowering


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Around the forward compiles of the parts. It joins an outer block."""
    moved.or_else(_listen, lambda: None, "refold builds the backward pass part by part", "compile")
    outer, _thread.siblings = _thread.siblings, _thread.siblings or _Siblings()
    try:
        yield
    finally:
        _thread.siblings = outer

"""Doing without a private name that this version of PyTorch has moved."""

import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

from refold._core import Error, TraceError

_Result = TypeVar("_Result")


class _Thread(threading.local):
    """`missed` is the last name that was not found, even if something then caught the error."""

    missed = ""


_thread = _Thread()
_warned: set[str] = set()


def _lack_of(name: str) -> str:
    return f"PyTorch {sys.modules['torch'].__version__} has no {name}"


def error_for(name: str) -> Exception:
    _thread.missed = name
    return Error(f"{_lack_of(name)}, which refold needs here")


def _missed_attribute(error: Exception) -> str:
    """Of a module of PyTorch that refold read, or of any object that `_private` did."""
    if not isinstance(error, AttributeError):
        return ""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    reader = frame.f_globals.get("__name__", "")
    owner = error.obj.__name__ if isinstance(error.obj, ModuleType) else type(error.obj).__name__
    is_moved = reader.startswith("refold.") and owner.partition(".")[0] == "torch"
    return f"{owner}.{error.name}" if is_moved or reader == "refold._torch.private" else ""


def or_else(
    attempt: Callable[[], _Result], fallback: Callable[[], _Result] | None, consequence: str
) -> _Result:
    """The result of `attempt`, unless that misses a name. Each consequence is warned of once.

    Without a fallback, a missed name raises `TraceError`.
    """
    outer, _thread.missed = _thread.missed, ""
    try:
        result = attempt()
        if not (missed := _thread.missed):
            return result
    except Exception as error:
        if not (missed := _thread.missed or _missed_attribute(error)):
            raise
    finally:
        _thread.missed = outer
    if fallback is None:
        raise TraceError(f"{_lack_of(missed)}, which refold's tracer needs")
    if consequence not in _warned:
        _warned.add(consequence)
        warnings.warn(f"{_lack_of(missed)}, so {consequence}", stacklevel=3)
    return fallback()

"""Doing without a private name that this version of PyTorch has moved.

The names are checked once, before anything has run, so no call stops half way for want of one.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Literal, TypeVar

from refold._core import TraceError

_Result = TypeVar("_Result")
Use = Literal["export", "compile", "inductor", "kernels"]

_warned: set[str] = set()


@functools.cache
def missing(*uses: Use) -> str:
    """A name that refold needs and this PyTorch lacks. Empty if there is none."""
    from refold._torch import private

    return private.first_missing(uses)


def uses_of_compile(inner: object) -> tuple[Use, ...]:
    return ("compile", "inductor") if inner == "inductor" else ("compile",)


def falls_back(consequence: str | None, *uses: Use) -> bool:
    """Whether a name is missing. Each consequence is warned of once; None raises `TraceError`."""
    if not (name := missing(*uses)):
        return False
    lack = f"PyTorch {sys.modules['torch'].__version__} has no {name}"
    if consequence is None:
        raise TraceError(f"{lack}, which refold's tracer needs")
    if consequence not in _warned:
        _warned.add(consequence)
        warnings.warn(
            f"{lack}, so {consequence}. Upgrade refold, or use a PyTorch that it supports",
            stacklevel=4,
        )
    return True


def or_else(
    attempt: Callable[[], _Result],
    fallback: Callable[[], _Result] | None,
    consequence: str,
    *uses: Use,
) -> _Result:
    is_missing = falls_back(consequence if fallback else None, *uses)
    return fallback() if is_missing and fallback else attempt()

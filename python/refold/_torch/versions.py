"""The versions of PyTorch that refold is tested with."""

import functools
import warnings

import torch

_TESTED_VERSIONS = ("2.11", "2.13", "2.14", "2.16")


@functools.cache
def warn_if_untested() -> None:
    if ".".join(torch.__version__.split(".")[:2]) not in _TESTED_VERSIONS:
        tested = ", ".join(_TESTED_VERSIONS)
        message = f"refold is tested with PyTorch {tested}, and this is {torch.__version__}"
        warnings.warn(message, stacklevel=7)

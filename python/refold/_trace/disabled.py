"""Finds the frames of `torch.compiler.disable`."""

import functools
from types import CodeType, FrameType

import torch
from torch import nn

from refold._state import code_levels


@functools.cache
def wrapper_code(is_recursive: bool) -> CodeType:
    return torch.compiler.disable(lambda: None, is_recursive).__code__


def wraps_users_function(frame: FrameType) -> bool:
    """PyTorch disables functions of its own too, only to keep Dynamo out of them."""
    function = frame.f_locals["fn"]
    code = getattr(function, "__code__", None)
    is_module = isinstance(getattr(function, "__self__", None), nn.Module)
    return is_module or (code is not None and code_levels.is_users_file(code.co_filename))


def is_beneath(frame: FrameType | None, outermost_file: str) -> bool:
    """Whether a caller up to the first in that file has disabled all that it calls."""
    wrapper = wrapper_code(True)
    while frame is not None and frame.f_code.co_filename != outermost_file:
        if frame.f_code is wrapper and wraps_users_function(frame):
            return True
        frame = frame.f_back
    return False

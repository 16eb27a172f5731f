"""What modules and functions are called in reports."""

import functools
import inspect
import re
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import fx, nn


@functools.lru_cache(maxsize=4096)
def module_path(traced: str) -> str:
    """`layers.3` for `L['self'].__dict__['_modules']['layers'][3]`, and its other forms."""
    inside = re.sub(r"^(getattr\()*[LG]\['\w+'\]|__closure__\[\d+\]\.cell_contents", "", traced)
    words = re.split(r"[.\[\]'\"()]+|, ", inside)
    return ".".join(word for word in words if word not in ("", "__dict__", "_modules"))


def module_of(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack")
    return module_path(next(reversed(stack.values()))[0]) if stack else ""


def _only_passes_on(code: CodeType) -> bool:
    takes_anything = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    return code.co_flags & takes_anything == takes_anything and code.co_argcount <= 1


def function_name(code: CodeType, variables: Mapping[str, Any]) -> str:
    """`Model.forward`, for a frame. A decorator's wrapper is named for its module or function."""
    name = getattr(code, "co_qualname", code.co_name)
    if _only_passes_on(code):
        for value in map(variables.get, code.co_varnames[: code.co_argcount] + code.co_freevars):
            if isinstance(value, nn.Module):
                return type(value).__name__
            if isinstance(value, FunctionType | MethodType):
                name = value.__qualname__
                break
    name = name.rpartition("<locals>.")[2]
    return re.sub(r"torch_dynamo_resume_in_(.+)_at_(\d+)$", r"\1 after line \2", name)

"""What targets and modules are called in reports. No name decides that two things are equal."""

import functools
import re
import sys
from typing import Any

from torch import fx

from refold import _private
from refold._fx.observer import is_foreign
from refold._fx.watcher import operator_name


@functools.lru_cache(maxsize=4096)
def module_path(traced: str) -> str:
    """`layers.3` for `L['self'].__dict__['_modules']['layers'][3]`, and its other spellings."""
    inside = re.sub(r"^(getattr\()*[LG]\['\w+'\]|__closure__\[\d+\]\.cell_contents", "", traced)
    words = re.split(r"[.\[\]'\"()]+|, ", inside)
    return ".".join(word for word in words if word not in ("", "__dict__", "_modules"))


def module_of(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack")
    return module_path(next(reversed(stack.values()))[0]) if stack else ""


def label(target: Any) -> tuple[str, str]:
    """A name for people, and what tells it from other callables that have that name."""
    if isinstance(target, str):
        return f"Tensor.{target}", "method"
    if isinstance(target, _private.OpOverload | _private.OpOverloadPacket):
        return operator_name(target), type(target).__name__
    if isinstance(target, _private.HigherOrderOperator):
        return f"higher_order.{target.name()}", type(target).__name__
    package, name = getattr(target, "__module__", None) or "torch", getattr(target, "__name__", "")
    # A name that leads back to the very object says as much as its address, in any process.
    is_found_by_name = getattr(sys.modules.get(package), name, None) is target
    is_fixed = is_found_by_name and not is_foreign(target)
    return f"{package}.{name or type(target).__name__}", "function" if is_fixed else hex(id(target))

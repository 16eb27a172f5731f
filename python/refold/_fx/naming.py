"""What targets are called in reports. No name decides that two things are equal."""

import sys
from typing import Any

from refold._fx.observer import is_foreign
from refold._fx.watcher import operator_name
from refold._torch import private


def label(target: Any) -> tuple[str, str]:
    """A name for people, and what tells it from other callables that have that name."""
    if isinstance(target, str):
        return f"Tensor.{target}", "method"
    if isinstance(target, private.OpOverload | private.OpOverloadPacket):
        return operator_name(target), type(target).__name__
    if isinstance(target, private.HigherOrderOperator):
        return f"higher_order.{target.name()}", type(target).__name__
    package, name = getattr(target, "__module__", None) or "torch", getattr(target, "__name__", "")
    # A name that leads back to the very object says as much as its address, in any process.
    is_found_by_name = getattr(sys.modules.get(package), name, None) is target
    is_fixed = is_found_by_name and not is_foreign(target)
    return f"{package}.{name or type(target).__name__}", "function" if is_fixed else hex(id(target))

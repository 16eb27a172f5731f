"""What modules are called in reports."""

import functools
import re

from torch import fx


@functools.lru_cache(maxsize=4096)
def module_path(traced: str) -> str:
    """`layers.3` for `L['self'].__dict__['_modules']['layers'][3]`, and its other spellings."""
    inside = re.sub(r"^(getattr\()*[LG]\['\w+'\]|__closure__\[\d+\]\.cell_contents", "", traced)
    words = re.split(r"[.\[\]'\"()]+|, ", inside)
    return ".".join(word for word in words if word not in ("", "__dict__", "_modules"))


def module_of(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack")
    return module_path(next(reversed(stack.values()))[0]) if stack else ""

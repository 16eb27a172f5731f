"""What each native callable is known to do. One that is not listed is an obstacle."""

import enum
import re
import types
from typing import Any

import torch

from refold._state import layouts


class Kind(enum.Enum):
    PURE = enum.auto()
    # It may write the object that it is a method of, or its first argument.
    WRITES = enum.auto()
    # It reads all that object's attributes.
    OPENS = enum.auto()
    LOCK = enum.auto()
    TORCH_GETTER = enum.auto()
    TORCH_SETTER = enum.auto()
    DRAW = enum.auto()
    CLOCK = enum.auto()
    UNKNOWN = enum.auto()


_PURE_PACKAGES = frozenset(
    (
        *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections"),
        *("types", "typing", "abc", "weakref", "contextvars", "heapq", "bisect", "struct", "re"),
        *("sre", "string", "json", "unicodedata", "decimal", "hashlib", "binascii", "codecs"),
        *("warnings", "array", "datetime", "numpy", "torch"),
    )
)
_PURE = frozenset(
    ("sys.exc_info", "sys.exception", "sys.intern", "sys.getrecursionlimit", "posix.fspath")
    + ("thread.allocate_lock", "thread.lock", "thread.RLock")
)
_IMPURE = frozenset(
    (
        "builtins.input",
        "builtins.breakpoint",
        "numpy.fromfile",
        "numpy.tofile",
        "functools.cache_clear",
        "functools.cache_info",
    )
)
_CLOCKS = frozenset(("datetime.now", "datetime.utcnow", "datetime.today", "posix.urandom"))
_IMMUTABLE = (str, bytes, int, float, tuple, frozenset, torch.Tensor, torch.Tensor.__base__)
_READERS = frozenset(
    ("get", "items", "keys", "values", "copy", "index", "count", "__getitem__", "__contains__")
)
_WRITERS = re.compile(
    r"builtins\.(set|del)attr|(heapq|bisect|numpy|collections)\.|operator\.(setitem|delitem|i[a-z]+$)"
)
_OPENERS = frozenset(("__reduce_ex__", "__reduce__", "__getstate__", "__dir__", "__getattribute__"))
_SETTER = re.compile(r"(^|_)set[_A-Z]|[sS]eed|^_?(enable|disable)|[sS]tream|Event|Generator")
# It reaches the trace's function mode, which carries it into the program.
_CARRIED = frozenset(("_set_grad_enabled",))


def owner_of(function: Any) -> type | None:
    """The class that it is a method of."""
    if isinstance(function, types.BuiltinFunctionType) and layouts.is_bound_native(function):
        owner = function.__self__
        return layouts.native_base(owner if isinstance(owner, type) else type(owner))
    return getattr(type(function), "__objclass__", None) and function.__objclass__


def describe(function: Any) -> tuple[str, str]:
    """Its module and its name."""
    if isinstance(function, type):
        base = layouts.native_base(function)
        return base.__module__, base.__name__
    kind = type(function)
    if kind.__module__ == "builtins" or "cython" in kind.__name__:
        home = owner_of(function) or function
        return str(getattr(home, "__module__", None) or "an extension"), getattr(
            function, "__name__", ""
        )
    base = layouts.native_base(kind)
    return base.__module__, base.__name__


def _of_torch(function: Any, module: str, name: str) -> Kind:
    owner = owner_of(function)
    if owner in _IMMUTABLE or name in _CARRIED:
        return Kind.PURE
    if _SETTER.search(name) or (owner is not None and _SETTER.search(owner.__name__)):
        return Kind.TORCH_SETTER
    if "distributed" in module and name not in ("rank", "size", "name"):
        return Kind.UNKNOWN
    return Kind.TORCH_GETTER if name.startswith("_get_") and owner is None else Kind.PURE


def classify(function: Any) -> Kind:
    module, name = describe(function)
    package = module.partition(".")[0].lstrip("_")
    owner, full_name = owner_of(function), f"{package}.{name}"
    if package == "torch":
        return _of_torch(function, module, name)
    if package == "random" or module.startswith("numpy.random"):
        return Kind.DRAW
    if package == "time" or full_name in _CLOCKS:
        return Kind.CLOCK
    if owner in layouts.LOCKS:
        return Kind.LOCK
    if full_name in _IMPURE or not (package in _PURE_PACKAGES or full_name in _PURE):
        return Kind.UNKNOWN
    if name in _OPENERS:
        return Kind.OPENS
    is_mutator = owner is not None and owner not in _IMMUTABLE and name not in _READERS
    return Kind.WRITES if is_mutator or _WRITERS.match(full_name) else Kind.PURE


def is_bound(function: Any) -> bool:
    if type(function) is types.MethodWrapperType:
        return True
    return isinstance(function, types.BuiltinFunctionType) and layouts.is_bound_native(function)

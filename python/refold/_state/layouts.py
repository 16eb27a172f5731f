"""Where each class of object keeps its state: the table behind the walk. See `state/layout.h`."""

import array
import collections
import contextvars
import datetime
import decimal
import enum
import functools
import gc
import io
import operator
import os
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from refold import _core
from refold._state.code_levels import Level, level_of_class, level_of_code


class _Absent:
    """What an empty place holds."""


MISSING: Any = _Absent()
LONGEST_BUFFER = 1 << 26

# Puts a value, or `MISSING`, at a key of a container.
Put = Callable[[Any, Any, Any], None]


class Match(enum.IntEnum):
    VALUE = 0
    IDENTITY = 1
    STRUCTURE = 2
    TUPLE = 3


class Contents(enum.IntEnum):
    NONE = 0
    DICT = 1
    ORDERED_DICT = 2
    SEQUENCE = 3
    SET = 4


class Usage(enum.IntEnum):
    NONE = 0
    WRITE = 1
    QUALIFIER = 2
    APPEND = 3
    APPEND_TO_ITEMS = 4
    ATTRIBUTES = 5
    ANY = 6


class Role(enum.IntEnum):
    PLAIN = 0
    ATTRIBUTES = 1
    GLOBALS = 2
    FORWARDS = 3


class Field(NamedTuple):
    label: str | None
    read: Callable[[Any], Any] | None
    trigger: object = None
    write: Put | None = None
    role: Role = Role.PLAIN


class Layout(NamedTuple):
    match: Match
    fields: tuple[Field, ...] = ()
    # The native class that holds the contents.
    base: Any = object
    contents: Contents = Contents.NONE
    iterate: Callable[[Any], Any] | None = None
    obstacle: str = ""
    is_transparent: bool = False
    is_per_object: bool = False


ATTRIBUTES = Field(None, None, role=Role.ATTRIBUTES)
LOCKS = (type(threading.Lock()), type(threading.RLock()))
_IDENTITY = Layout(Match.IDENTITY)
_VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(re.Pattern, decimal.Decimal, datetime.date, datetime.datetime, datetime.timedelta),
)
AS_PLAIN: dict[Any, Any] = {int: int.__int__, float: float.__float__, str: str.__str__}
_CONTAINERS: dict[Any, tuple[Contents, Callable[[Any], Any]]] = {
    dict: (Contents.DICT, dict.items),
    collections.defaultdict: (Contents.DICT, dict.items),
    collections.OrderedDict: (Contents.ORDERED_DICT, collections.OrderedDict.items),
    list: (Contents.SEQUENCE, list.__iter__),
    collections.deque: (Contents.SEQUENCE, collections.deque.__iter__),
    set: (Contents.SET, set.__iter__),
    frozenset: (Contents.SET, frozenset.__iter__),
}
_PARTS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    collections.defaultdict: ("default_factory",),
    collections.deque: ("maxlen",),
    types.MethodWrapperType: ("__name__", "__self__"),
}
_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    *(type(view({})) for view in (dict.keys, dict.values, dict.items)),
)
_READ_BY_OPERATORS = ("__len__", "__getitem__", "__iter__", "__bool__", "__int__", "__float__")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def native_base(kind: type) -> Any:
    """The nearest class that is not written in Python."""

    def is_native(base: type) -> bool:
        is_own_new = getattr(vars(base).get("__new__"), "__self__", None) is base
        return is_own_new or base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE

    base: Any = kind
    while not is_native(base):
        base = base.__base__
    return base


def attributes_of(value: Any) -> dict[str, Any]:
    """Its `__dict__`, without running any code of its class."""
    has_own = type(value).__dictoffset__ and not issubclass(type(value), type)
    return _core.read_field(None, value) if has_own else {}


def _put_by(member: Any) -> Put:
    def put(owner: Any, _key: object, value: Any) -> None:
        member.__delete__(owner) if value is MISSING else member.__set__(owner, value)

    return put


def slots_of(kind: type) -> tuple[Field, ...]:
    return tuple(
        Field(name, member.__get__, name, _put_by(member))
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    )


def _own_fields(kind: type) -> tuple[Field, ...]:
    return (*slots_of(kind), *([ATTRIBUTES] if kind.__dictoffset__ else []))


def _is_numpy(kind: type, name: str) -> bool:
    return "numpy" in sys.modules and issubclass(kind, getattr(sys.modules["numpy"], name))


def _put_bytes(owner: Any, _key: object, data: bytes) -> None:
    if _is_numpy(type(owner), "ndarray"):
        owner[...] = sys.modules["numpy"].frombuffer(data, owner.dtype).reshape(owner.shape)
    else:
        owner[:] = array.array(owner.typecode, data) if type(owner) is array.array else data


def _of_buffer(buffer: Any) -> Layout:
    is_array = _is_numpy(type(buffer), "ndarray")
    if is_array and buffer.dtype.hasobject:
        return Layout(Match.IDENTITY, obstacle="an array of objects")
    if (buffer.nbytes if is_array else memoryview(buffer).nbytes) > LONGEST_BUFFER:
        return Layout(Match.IDENTITY, obstacle=f"an array of over {LONGEST_BUFFER >> 20} MiB")

    def form(it: Any) -> str:
        view: Any = it if is_array else memoryview(it)
        return repr((view.dtype if is_array else view.format, view.shape, view.strides))

    data = operator.methodcaller("tobytes") if is_array else bytes
    fields = Field("shape", form), Field(None, data, write=_put_bytes)
    return Layout(Match.STRUCTURE, (*fields, *_own_fields(type(buffer))))


def cell_name(variable: str) -> tuple[str]:
    """What stands for a closure's variable among the names of attributes."""
    return (variable,)


def _cell_at(position: int) -> Callable[[Any], Any]:
    return lambda function: function.__closure__[position]


def _of_function(function: types.FunctionType) -> Layout:
    code = function.__code__
    is_watched = level_of_code(code) is Level.WATCHED
    cells = tuple(
        Field(name, _cell_at(at), cell_name(name) if is_watched else None)
        for at, name in enumerate(code.co_freevars)
    )
    # A decorator of PyTorch's holds the user's function.
    if not (is_watched or cells):
        return _IDENTITY

    def get(name: str) -> Callable[[Any], Any]:
        return vars(types.FunctionType)[name].__get__

    once_run = (
        Field(None, get("__globals__"), id(code), role=Role.GLOBALS),
        Field("__defaults__", get("__defaults__"), id(code)),
        Field("__kwdefaults__", get("__kwdefaults__"), id(code)),
        *(Field(name, get(name), name) for name in ("__name__", "__qualname__")),
    )
    fields = (Field("__code__", get("__code__")), *cells, ATTRIBUTES)
    return Layout(Match.STRUCTURE, fields + (once_run if is_watched else ()))


def is_bound_native(function: Any) -> bool:
    owner = function.__self__
    is_record = type(owner).__name__ == "PyCapsule" or "pybind11" in type(owner).__module__
    return not (owner is None or is_record or isinstance(owner, types.ModuleType))


def of_object(value: Any) -> Layout:
    """For the classes whose layout says `is_per_object`."""
    if type(value) is types.FunctionType:
        return _of_function(value)
    if isinstance(value, type):
        if value.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
            return _IDENTITY
        return Layout(Match.IDENTITY, (ATTRIBUTES, Field(None, vars(type)["__bases__"].__get__)))
    if isinstance(value, types.BuiltinFunctionType):
        parts = (Field(name, operator.attrgetter(name)) for name in ("__name__", "__self__"))
        return Layout(Match.STRUCTURE, tuple(parts)) if is_bound_native(value) else _IDENTITY
    if isinstance(value, io.IOBase):
        is_console = any(value is it for it in (sys.stdout, sys.stderr, sys.__stderr__))
        return _IDENTITY if is_console else Layout(Match.IDENTITY, obstacle="a file")
    return _of_buffer(value)


def _put_context(variable: contextvars.ContextVar, _key: object, value: Any) -> None:
    """A trace runs in a copy of the context, so nothing needs to be unset."""
    if value is not MISSING:
        variable.set(value)


_CELL = vars(types.CellType)["cell_contents"]
_FIXED: dict[Any, Layout] = {
    types.CellType: Layout(
        Match.STRUCTURE, (Field(None, _CELL.__get__, None, _put_by(_CELL), Role.FORWARDS),)
    ),
    contextvars.ContextVar: Layout(
        Match.IDENTITY, (Field(None, contextvars.ContextVar.get, write=_put_context),)
    ),
    # Each variable that is read is a query, so that others may change.
    type(os.environ): _IDENTITY,
    **dict.fromkeys(
        weakref.ProxyTypes, Layout(Match.STRUCTURE, (Field(None, lambda it: it.__repr__.__self__),))
    ),
    **dict.fromkeys(
        _VIEWS, Layout(Match.STRUCTURE, (Field(None, lambda it: gc.get_referents(it)[0]),))
    ),
}
_PER_OBJECT = (
    *(type, types.FunctionType, types.BuiltinFunctionType, io.IOBase),
    *(bytearray, memoryview, array.array),
)


def _of_opaque(kind: type, base: Any) -> Layout:
    if hasattr(kind, "__next__"):
        return Layout(Match.IDENTITY, obstacle="an iterator")
    if str(base.__module__).partition(".")[0] in ("builtins", "types", "typing", "numpy", "torch"):
        return _IDENTITY
    if any(hasattr(base, name) for name in _READ_BY_OPERATORS):
        return Layout(Match.IDENTITY, obstacle=f"an object of the native class {base.__name__}")
    members = (types.GetSetDescriptorType, types.MemberDescriptorType, property)
    getters = tuple(
        Field(name, member.__get__, name)
        for owner in base.__mro__
        for name, member in vars(owner).items()
        if isinstance(member, members) and not name.startswith("__")
    )
    return Layout(Match.IDENTITY, getters + _own_fields(kind))


def of_class(kind: type) -> Layout:
    if kind in _VALUES or _is_numpy(kind, "number") or _is_numpy(kind, "bool_"):
        return Layout(Match.VALUE)
    if kind in _FIXED:
        return _FIXED[kind]
    if issubclass(kind, _PER_OBJECT) or _is_numpy(kind, "ndarray"):
        return Layout(Match.IDENTITY, is_per_object=True)
    if issubclass(kind, types.ModuleType):
        return Layout(Match.IDENTITY, (ATTRIBUTES,))
    if issubclass(kind, torch.jit.ScriptModule):
        return Layout(Match.IDENTITY, obstacle="a TorchScript module")
    base, own = native_base(kind), _own_fields(kind)
    if issubclass(kind, enum.Enum):
        return Layout(Match.IDENTITY, own)
    if issubclass(kind, torch.Tensor | torch.nn.Module):
        return Layout(Match.STRUCTURE, own)
    if issubclass(kind, tuple):
        return Layout(Match.TUPLE, own, base, Contents.SEQUENCE, tuple.__iter__)
    parts = tuple(
        Field(None if name == "__self__" else name, vars(base)[name].__get__)
        for name in _PARTS.get(base, ())
    )
    if base in _CONTAINERS:
        plain = () if kind is collections.OrderedDict else own
        return Layout(Match.STRUCTURE, parts + plain, base, *_CONTAINERS[base])
    if base in AS_PLAIN and own:
        return Layout(Match.STRUCTURE, (Field(None, AS_PLAIN[base]), *own))
    if base in _VALUES:
        return Layout(Match.VALUE)
    if base is weakref.ref:
        return Layout(Match.STRUCTURE, (Field(None, weakref.ref.__call__), *own))
    if base is threading.local:
        return Layout(Match.IDENTITY, (ATTRIBUTES._replace(read=operator.attrgetter("__dict__")),))
    if kind is not base and level_of_class(kind) is not Level.WATCHED:
        return _IDENTITY
    if parts or base is types.SimpleNamespace or (base is object and kind is not object):
        return Layout(Match.STRUCTURE, parts + own, is_transparent=base is types.SimpleNamespace)
    return _of_opaque(kind, base)

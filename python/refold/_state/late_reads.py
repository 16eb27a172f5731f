"""State that a custom backward pass reads. It is compiled with its values at the forward call.

So a change between the two passes is an error. The places are those that can be reached from the
function by the names and constants in its code.
"""

import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from refold import _core
from refold._state import code_levels
from refold._state.layouts import MISSING
from refold._state.replay import OUTPUTS, Epilogue
from refold._state.walk import Walk
from refold._torch import private

_VALUES = (int, float, complex, str, type(None), torch.SymInt, torch.SymFloat, torch.Tensor)


class Place(NamedTuple):
    owner: Any
    key: Any
    # The function that reads it.
    reader: str
    # Every call has this very owner.
    is_fixed: bool


def _read(owner: Any, key: Any) -> Any:
    """It runs none of the user's code."""
    kind = type(owner)
    if kind is CellType:
        return _core.read_field(vars(CellType)["cell_contents"].__get__, owner)
    if issubclass(kind, dict) and dict.__contains__(owner, key):
        return dict.__getitem__(owner, key)
    if kind in (list, tuple):
        return owner[key] if type(key) is int and -len(owner) <= key < len(owner) else MISSING
    if type(key) is not str:
        return MISSING
    tables = private.tables_of(owner) if issubclass(kind, nn.Module) else ()
    own = next((table[key] for table in tables if key in table), MISSING)
    return inspect.getattr_static(owner, key, own)


@functools.lru_cache(maxsize=1024)
def _keys_in(code: CodeType) -> frozenset[Any]:
    inner = (_keys_in(it) for it in code.co_consts if type(it) is CodeType)
    return frozenset(code.co_names).union((it for it in code.co_consts if _is_key(it)), *inner)


def _is_key(value: Any) -> bool:
    return type(value) in (str, int)


def places_of(function: Any, held: Sequence[Any]) -> Iterator[Place]:
    """`held` is what the function finds in its context."""
    while isinstance(function, functools.partial):
        function, held = function.func, [*held, *function.args, *function.keywords.values()]
    waiting, seen = [(function, list(held))], set[int]()
    while waiting:
        function, owners = waiting.pop()
        if type(function) is MethodType:
            function, owners = function.__func__, [*owners, function.__self__]
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        if code is None or id(code) in seen or not code_levels.is_users_file(code.co_filename):
            continue
        seen.add(id(code))
        keys, reached = _keys_in(code).union(filter(_is_key, owners)), set[int]()
        owners = [*owners, *(function.__defaults__ or ()), *(function.__closure__ or ())]
        owners.append(function.__globals__)
        while owners:
            if id(owner := owners.pop()) in reached or issubclass(type(owner), _VALUES):
                continue
            reached.add(id(owner))
            is_class_or_module = issubclass(type(owner), type | ModuleType)
            if is_class_or_module and not _is_users(owner):
                continue
            is_fixed = is_class_or_module or owner is function.__globals__
            for key in ("a closure's variable",) if type(owner) is CellType else keys:
                value = _read(owner, key)
                if type(value) in (FunctionType, MethodType, staticmethod, classmethod):
                    waiting.append((getattr(value, "__wrapped__", value), [owner] * (not is_fixed)))
                elif issubclass(type(value), _VALUES):
                    yield Place(owner, key, function.__qualname__, is_fixed)
                elif value is not MISSING:
                    owners.append(value)


def _is_users(owner: Any) -> bool:
    home = owner if issubclass(type(owner), ModuleType) else inspect.getmodule(owner)
    file = vars(home).get("__file__") if home else ""
    return code_levels.is_users_file(file) if file else not home or home.__name__ == "__main__"


def _version(value: Any) -> int | None:
    is_counted = isinstance(value, torch.Tensor) and not value.is_inference()
    return private.version(value) if is_counted else None


def _now(places: Sequence[tuple[Any, str]], owners: Sequence[Any]) -> list[tuple[Any, Any]]:
    values = (_read(owner, key) for owner, (key, _) in zip(owners, places, strict=True))
    return [(it, _version(it)) for it in values]


def _check_at_backward(places: Sequence[tuple[Any, str]], *given: Any) -> None:
    """`given` has the owner of each place, and then the graph's outputs."""
    owners, outputs = given[: len(places)], given[len(places) :]
    before = _now(places, owners)

    def check(_gradients: object) -> None:
        for (key, reader), old, new in zip(places, before, _now(places, owners), strict=True):
            is_plain = type(old[0]) is type(new[0]) and not isinstance(old[0], torch.Tensor)
            if not (old == new if is_plain else old[0] is new[0] and old[1] == new[1]):
                raise _core.Error(
                    f"{reader} reads {key!r}, which has changed since the compiled forward pass. "
                    "Set it before that call, or put the code that uses this backward pass under "
                    "torch.compiler.disable"
                )

    for node in {it.grad_fn for it in outputs if getattr(it, "grad_fn", None)}:
        node.register_prehook(check)


def add_check(epilogue: Epilogue, walk: Walk, places: Sequence[Place], output_count: int) -> None:
    """An owner that the call has made is out of everyone else's reach."""
    own = {(id(it.owner), it.key): it for it in places if it.is_fixed or walk.knows(it.owner)}
    if own:
        owners = [
            epilogue.constant(it.owner) if it.is_fixed else epilogue.values([it.owner], "")[0]
            for it in own.values()
        ]
        described = epilogue.constant([(it.key, it.reader) for it in own.values()])
        outputs = [epilogue.tape.read(OUTPUTS, at) for at in range(output_count)]
        epilogue.call(_check_at_backward, described, *owners, *outputs)

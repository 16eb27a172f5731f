"""State that a custom backward pass reads. It is compiled with its values at the forward call.

So a change between the two passes is an error. The places are those that the function and its
helpers name, as in `ctx.module.strength` or `SCALES["loss"]`.
"""

import dis
import functools
import inspect
import re
from collections.abc import Sequence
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
def _steps_of(code: CodeType) -> list[tuple[str, Any]]:
    """Its instructions, with those that are two in one taken apart."""
    steps: list[tuple[str, Any]] = []
    for it in dis.get_instructions(code):
        if len(parts := re.findall("(?:LOAD|STORE)_FAST", it.opname)) > 1:
            steps += zip(parts, it.argval, strict=True)
        elif it.opname == "BINARY_OP" and it.argrepr == "[]":
            steps.append(("BINARY_SUBSCR", None))
        elif it.opname != "EXTENDED_ARG":
            steps.append((parts[0] if parts else it.opname, it.argval))
    return steps


def places_of(function: Any, args: Sequence[Any]) -> list[Place]:
    """`args` are its first arguments."""
    chains = _Chains()
    chains.follow(function, args)
    return chains.places


class _Chains:
    """Follows names, attributes and items through code, as far as nothing has to be computed."""

    def __init__(self) -> None:
        self.places: list[Place] = []
        self._seen: set[tuple[int, ...]] = set()

    def follow(self, function: Any, args: Sequence[Any]) -> None:
        while isinstance(function, functools.partial):
            function, args = function.func, [*function.args, *args]
        if type(function) is MethodType:
            function, args = function.__func__, [function.__self__, *args]
        if type(function) not in (FunctionType, staticmethod):
            return
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        call = id(function), *map(id, args)
        if code and call not in self._seen and code_levels.is_users_file(code.co_filename):
            self._seen.add(call)
            self._scan(function, args)

    def _scan(self, function: Any, args: Sequence[Any]) -> None:
        code, stack = function.__code__, list[Any]()
        names = code.co_varnames[: code.co_argcount]
        variables = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        variables |= zip(names, args, strict=False)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def pop() -> Any:
            return stack.pop() if stack else MISSING

        for operation, name in _steps_of(code):
            if operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
                stack.append(name)
            elif operation == "LOAD_GLOBAL":
                stack.append(self._get(function, function.__globals__, name))
            elif operation == "LOAD_DEREF" and name in cells:
                stack.append(self._get(function, cells[name], name))
            elif operation in ("LOAD_FAST", "LOAD_DEREF"):
                stack.append(variables.get(name, MISSING))
            elif operation in ("STORE_FAST", "STORE_DEREF"):
                variables[name] = pop()
            elif operation in ("LOAD_ATTR", "BINARY_SUBSCR"):
                key = name if operation == "LOAD_ATTR" else pop()
                stack.append(self._get(function, pop(), key))
            else:
                stack.clear()

    def _get(self, reader: Any, owner: Any, key: Any) -> Any:
        is_namespace = issubclass(type(owner), type | ModuleType)
        is_opaque = owner is MISSING or issubclass(type(owner), _VALUES)
        if is_opaque or type(key) not in (str, int) or (is_namespace and not _is_users(owner)):
            return MISSING
        value, is_fixed = _read(owner, key), is_namespace or owner is reader.__globals__
        if issubclass(type(value), _VALUES):
            self.places.append(Place(owner, key, reader.__qualname__, is_fixed))
        elif type(value) is classmethod:
            self.follow(value.__func__, [owner if is_namespace else type(owner)])
        else:
            is_method = type(value) is FunctionType and value is _read(type(owner), key)
            self.follow(value, [owner] * is_method)
        return value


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

"""What an instruction names, how its result is used, and which objects a store may write."""

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from refold._state.layouts import MISSING, Usage, attributes_of
from refold._torch import private

_IGNORED = frozenset(dis.opmap[it] for it in ("CACHE", "EXTENDED_ARG", "NOP") if it in dis.opmap)
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# The low bits of these arguments are flags.
_SHIFTS = {
    "LOAD_GLOBAL": int(sys.version_info >= (3, 11)),
    "LOAD_ATTR": int(sys.version_info >= (3, 12)),
    "LOAD_SUPER_ATTR": 2,
}
_MOST_CANDIDATES = 4096
_LOOK_AHEAD = 12


class Instruction(NamedTuple):
    offset: int
    operation: str
    argument: int

    def name_in(self, code: CodeType) -> str:
        return code.co_names[self.argument >> _SHIFTS.get(self.operation, 0)]

    def variable_in(self, code: CodeType) -> str:
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        names = (*code.co_varnames, *cells) if sys.version_info >= (3, 11) else code.co_cellvars
        return (*names, *code.co_freevars)[self.argument]


def instructions(data: bytes, offset: int) -> Iterator[Instruction]:
    """From `offset` on. `dis` takes longer over a model's code than the whole trace."""
    while offset and data[offset - 2] == dis.EXTENDED_ARG:
        offset -= 2
    argument = 0
    for at in range(offset, len(data), 2):
        operation = data[at]
        argument = argument << 8 | data[at + 1]
        if operation not in _IGNORED:
            yield Instruction(at, dis.opname[operation], argument)
        if operation != dis.EXTENDED_ARG:
            argument = 0


def use_of_result(code: CodeType, following: Iterator[Instruction]) -> Usage:
    """What the instructions after a load do with its value."""

    def appends(it: Instruction | None) -> bool:
        is_load = it is not None and it.operation in ATTRIBUTE_LOADS
        return is_load and it is not None and it.name_in(code) in ("append", "extend")

    ahead = list(itertools.islice(following, 1))
    if not ahead:
        return Usage.ANY
    is_attribute = ahead[0].operation in ATTRIBUTE_LOADS
    if appends(ahead[0]):
        return Usage.APPEND
    is_store = ahead[0].operation == "STORE_ATTR"
    if is_store or (is_attribute and ahead[0].name_in(code) != "setdefault"):
        return Usage.ATTRIBUTES
    # `d[key].append` or `d.setdefault(key, []).append`, where the key is worked out above `d`.
    height = 1
    ahead += itertools.islice(following, _LOOK_AHEAD)
    for it, after in itertools.pairwise(ahead):
        if "JUMP" in it.operation or it.operation.startswith(("COPY", "SWAP", "RETURN", "STORE")):
            break
        opcode = dis.opmap[it.operation]
        height += dis.stack_effect(opcode, it.argument if opcode >= dis.HAVE_ARGUMENT else None)
        if height <= 1:
            takes_item = it.operation == ("CALL" if is_attribute else "BINARY_SUBSCR")
            return Usage.APPEND_TO_ITEMS if takes_item and appends(after) else Usage.ANY
    return Usage.ANY


def follows_a_singleton(code: CodeType, offset: int) -> bool:
    it = next(instructions(code.co_code, offset - 2))
    is_constant = it.operation == "LOAD_CONST" and it.offset < offset
    return is_constant and any(code.co_consts[it.argument] is own for own in (None, True, False))


def writes_in_place(it: Instruction) -> bool:
    # The arguments of BINARY_OP from 13 to 25 are `+=` and its kin.
    is_operator = it.operation == "BINARY_OP" and 13 <= it.argument <= 25
    return is_operator or it.operation.startswith("INPLACE_")


def strings_in(constants: tuple) -> Iterator[str]:
    for constant in constants:
        if type(constant) is tuple:
            yield from strings_in(constant)
        elif type(constant) is str:
            yield constant


# How a value on the stack was found: a variable, and then attributes, with None for any item.
Way = tuple[str | None, ...] | None


def _step(stack: list[Way], it: dis.Instruction, jumps: bool) -> list[Way]:
    name, effect = it.opname, dis.stack_effect(it.opcode, it.arg, jump=jumps)
    # What lies below the known part is unknown.
    stack = [None] * max(8 - effect - len(stack), 0) + stack
    if name.startswith("STORE_") and name.endswith(("FAST", "DEREF", "GLOBAL", "NAME")):
        stored = it.argval if type(it.argval) is tuple else (it.argval,)
        stack = [None if way and way[0] in stored else way for way in stack]
    if name == "STORE_FAST_LOAD_FAST":
        return [*stack[:-1], (it.argval[1],)]
    if name.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")):
        names = it.argval if type(it.argval) is tuple else (it.argval,)
        return stack + ([(it,) for it in names] if len(names) == effect else [None] * effect)
    if name == "LOAD_ATTR" and effect == 0:
        return [*stack[:-1], stack[-1] and (*stack[-1], it.argval)]
    if name == "BINARY_SUBSCR":
        return [*stack[:-2], stack[-2] and (*stack[-2], None)]
    if name in ("COPY", "SWAP") and (depth := it.argval) <= len(stack):
        if name == "SWAP":
            stack[-1], stack[-depth] = stack[-depth], stack[-1]
        return stack + [stack[-depth]] * effect
    only_pushes = name in ("LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL") or (
        name.startswith("BUILD_") and effect == 1
    )
    only_pops = name.startswith(("POP_", "STORE_", "DELETE_", "JUMP", "NOP", "EXTENDED", "KW_"))
    made = effect if only_pushes else 0 if only_pops else max(effect + 1, 1)
    if name.startswith(("ROT_", "DUP_", "END_", "SEND")):
        return []
    return stack[: len(stack) + effect - made] + [None] * made


def _merged(a: list[Way] | None, b: list[Way]) -> list[Way]:
    pairs = zip(reversed(a or b), reversed(b), strict=False)
    return [] if a == [] else [x if x == y else None for x, y in pairs][::-1]


@functools.lru_cache(maxsize=1024)
def _stacks(code: CodeType) -> dict[int, list[Way]]:
    """The top of the stack before each instruction."""
    stacks: dict[int, list[Way]] = {}
    stack: list[Way] | None = []
    for it in dis.get_instructions(code):
        jumped = stacks.get(it.offset)
        stack = (jumped or []) if stack is None else _merged(jumped, stack)
        stacks[it.offset] = stack = stack[-16:]
        if it.opcode in dis.hasjrel and it.argval > it.offset:
            stacks[it.argval] = _merged(stacks.get(it.argval), _step(stack, it, True))
        ends = it.opname.startswith(("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE"))
        ends = ends or it.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE"))
        stack = None if ends else _step(stack, it, False)
    return stacks


def way_to_operand(code: CodeType, offset: int, depth: int) -> Way:
    stack = _stacks(code)[offset]
    return stack[-depth] if depth <= len(stack) else None


def way_just_before(code: CodeType, data: bytes, offset: int) -> Way:
    """For `a.b.c` alone, and at a glance. It takes no account of jumps, so it is only a guess."""
    names: list[str] = []
    for at in range(offset - 2, -1, -2):
        if data[at] in _IGNORED:
            continue
        it = next(instructions(data, at))
        if it.operation.endswith("LOAD_FAST_LOAD_FAST"):
            it = it._replace(operation="LOAD_FAST", argument=it.argument & 15)
        if it.operation in ("LOAD_FAST", "LOAD_DEREF") and sys.version_info >= (3, 11):
            return it.variable_in(code), *reversed(names)
        if it.operation != "LOAD_ATTR":
            break
        names.append(it.name_in(code))
    return None


def _attribute(owner: Any, name: str) -> Any:
    """`MISSING` if only code can tell."""
    kind = type(owner)
    if issubclass(kind, torch.Tensor) and name not in attributes_of(owner):
        return None
    if name == "__dict__":
        return attributes_of(owner)
    bases = owner.__mro__ if issubclass(kind, type) else kind.__mro__
    on_class = next((vars(base)[name] for base in bases if name in vars(base)), MISSING)
    if name == "__class__":
        return kind
    if type(on_class).__name__ in ("member_descriptor", "Shield"):
        return getattr(owner, name, MISSING)
    tables = [attributes_of(owner)]
    if issubclass(kind, torch.nn.Module):
        tables += private.tables_of(owner)
    found = next((table[name] for table in tables if name in table), on_class)
    return MISSING if hasattr(type(on_class), "__get__") else found


def _items(container: Any) -> list[Any] | None:
    kind = type(container)
    if issubclass(kind, torch.Tensor):
        return []
    if kind in (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential):
        return list(private.children(container).values())
    if kind.__module__ == "numpy":
        return [container]
    if kind not in (list, tuple, dict) or len(container) > _MOST_CANDIDATES:
        return None
    return list(container.values() if kind is dict else container)


def candidates(frame: FrameType, way: Way) -> list[Any] | None:
    """The objects that the operand may be, or None if it may be any. No code of theirs runs."""
    if way is None or way[0] is None:
        return None
    variables = frame.f_locals
    values = [variables[way[0]] if way[0] in variables else frame.f_globals.get(way[0], MISSING)]
    for step in way[1:]:
        found = [_items(it) if step is None else [_attribute(it, step)] for it in values]
        if any(it is None for it in found):
            return None
        values = [value for group in found for value in group or ()]
        if any(value is MISSING for value in values):
            return None
    return values


def ends_in_a_call(frame: FrameType) -> bool:
    """Whether the f-string that the frame is building goes straight into a statement's call."""
    last = "FORMAT"
    for it in instructions(frame.f_code.co_code, frame.f_lasti):
        name = it.operation
        if name in ("POP_TOP", "RETURN_VALUE"):
            return last.startswith("CALL")
        is_method = name in ATTRIBUTE_LOADS and last.startswith(("FORMAT", "BUILD_STRING"))
        if is_method or name.startswith(("STORE", "COPY", "COMPARE")) or "JUMP" in name:
            return False
        last = name
    return False


@functools.lru_cache(maxsize=1024)
def caught_at(code: CodeType, offset: int) -> frozenset[str]:
    """The names in the `except` clauses around an instruction. A bare one gives `Exception`."""
    table = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    names: set[str] = set()
    while entry := next((it for it in table if it.start <= offset < it.end), None):
        offset = entry.target
        handler = list(instructions(code.co_code, offset))
        if handler[0].operation != "PUSH_EXC_INFO":
            continue
        if handler[1].operation == "POP_TOP":
            names.add("Exception")
        clause: list[str] = []
        for it in handler[1:]:
            if it.operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR"):
                clause.append(it.name_in(code))
            elif it.operation.startswith(("LOAD_FAST", "LOAD_DEREF")):
                clause.append("Exception")
            elif it.operation == "CHECK_EXC_MATCH":
                names.update(clause)
            elif it.operation in ("RERAISE", "WITH_EXCEPT_START"):
                break
            elif it.operation != "BUILD_TUPLE":
                clause = []
    return frozenset(names)

"""A body's nodes name the modules and lines of its first copy. Each call records its own."""

import zlib
from collections.abc import Iterable
from typing import Any

# The key of that record in a call's `meta["custom"]`, which survives saving and lowering.
KEY = "refold_copy"

# A node's `nn_module_stack` and `stack_trace`.
Site = tuple[dict[str, Any], str | None]


def site_of(node: Any) -> Site:
    return node.meta.get("nn_module_stack", {}), node.meta.get("stack_trace")


def without_record(meta: dict[str, Any]) -> dict[str, Any]:
    """The record is a label, and no annotation of the user's."""
    if not isinstance(custom := meta.get("custom"), dict) or KEY not in custom:
        return meta
    return {**meta, "custom": {key: value for key, value in custom.items() if key != KEY}}


def _name(stack: dict[str, Any], trace: str | None) -> str:
    return f"{next(reversed(stack), '')} {zlib.crc32((trace or '').encode()):x}"


def record(first: Iterable[Site], own: Iterable[Site]) -> dict[str, Any]:
    """For each site of the first copy, this one's stack, and its trace if that differs."""
    pairs = {(id(a[0]), id(a[1])): (a, b) for a, b in zip(first, own, strict=False)}
    return {_name(*a): [b[0], None if a[1] == b[1] else b[1]] for a, b in pairs.values()}


def look_up(recorded: dict[str, Any], site: Site) -> Site | None:
    if (found := recorded.get(_name(*site))) is None:
        return None
    return {key: tuple(entry) for key, entry in found[0].items()}, found[1] or site[1]


def common_stack(stacks: Iterable[dict[str, Any]]) -> dict[str, Any]:
    first, *others = {id(stack): stack for stack in stacks}.values()
    return {key: entry for key, entry in first.items() if all(key in other for other in others)}

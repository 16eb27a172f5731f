"""Puts a failed guard in words, without giving a secret away."""

import os
from typing import Any, NamedTuple

from refold._state import layouts
from refold._state.layouts import MISSING, Match
from refold._state.queries import ENVIRONMENT

_LONGEST = 40
# Values as short as "1" or "true" are in every environment.
_SHORTEST_SECRET = 6


class Miss(NamedTuple):
    """As `RecompileReason`, with how far off the call is, from 0 to 1."""

    place: str
    aspect: str
    old: str
    new: str
    distance: float = 0.0


def _is_from_environment(text: str | bytes) -> bool:
    text = os.fsdecode(text)
    return any(
        it == text or len(it) >= _SHORTEST_SECRET and it in text for it in os.environ.values()
    )


def shown(value: Any, is_secret: bool = False) -> str:
    if value is MISSING or (is_secret and value is None):
        return "absent"
    kind = type(value)
    if is_secret or (isinstance(value, str | bytes) and value and _is_from_environment(value)):
        return "a hidden value"
    if layouts.of_class(kind).match is not Match.VALUE:
        return f"a {kind.__name__}"
    if isinstance(value, str | bytes) and len(value) > _LONGEST:
        return f"{value[: _LONGEST // 2]!r}... of length {len(value)}"
    is_huge = isinstance(value, int) and value.bit_length() > 128
    return "a huge integer" if is_huge else repr(value)


def miss_from(row: tuple, sources: list[str], secrets: frozenset[str]) -> Miss:
    """For a row of `Guards.explain`. `secrets` were in the environment at the time of the trace."""
    share, path, reader, what, old, new = row
    was_secret = type(old) is str and any(
        it == old or len(it) >= _SHORTEST_SECRET and it in old for it in secrets
    )
    is_secret = path.startswith(ENVIRONMENT)
    sides = {
        "class": lambda: (f"a {old.__name__}", shown(new, is_secret)),
        "identity": lambda: (f"one {old.__name__}", "another"),
        "alias": lambda: (f"the same object as {old}", "another"),
        "same": lambda: ("an object of its own", f"the same as {new or 'the model'}"),
        "length": lambda: (f"of length {old}", f"of length {new}"),
        "key": lambda: (f"with the key {shown(old, was_secret)}", f"with {shown(new)}"),
    }.get(what, lambda: (shown(old, is_secret or was_secret), shown(new, is_secret)))()
    aspect = f"read at {sources[reader]}" if reader else "value"
    return Miss(path or "the compiled object", aspect, *sides, 1 - share)

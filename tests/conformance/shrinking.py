"""Makes a failing program smaller, greedily: the first simpler one that still fails is kept."""

import time
from dataclasses import replace

from programs import Scope, Sizes


def _without(items, index):
    return items[:index] + items[index + 1 :]


def _without_copy(program, copy):
    scope = program.scope
    if scope:
        start, stop = (edge - (edge > copy) for edge in (scope.start, scope.stop))
        scope = Scope(scope.context, start, stop) if start < stop else None
    return replace(
        program,
        lines=tuple(_without(line, copy) for line in program.lines),
        steps=tuple(Sizes(step.rows, _without(step.lengths, copy)) for step in program.steps),
        scope=scope,
    )


def _simpler(program):
    """Those changes come first that make the later trials cheaper."""
    for option in ("dynamic", "decomposes", "trains", "input_needs_gradient", "lifts_numbers"):
        if value := getattr(program, option):
            yield replace(program, **{option: type(value)()})
    if program.scope:
        yield replace(program, scope=None)
    for index in range(len(program.lines)):
        yield replace(program, lines=_without(program.lines, index))
    if program.copies > 2:
        for copy in reversed(range(program.copies)):
            yield _without_copy(program, copy)
    if len(program.steps) > 1:
        for index in reversed(range(len(program.steps))):
            yield replace(program, steps=_without(program.steps, index))


def shrink(program, still_fails, seconds):
    """The smallest failing program that is found in this much time."""
    deadline = time.monotonic() + seconds
    while True:
        for candidate in _simpler(program):
            if time.monotonic() >= deadline:
                return program
            if still_fails(candidate):
                program = candidate
                break
        else:
            return program

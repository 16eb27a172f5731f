"""Tells whether a trace has found a program that is compiled already."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from refold import _core
from refold._trace.scopes import Scope


class _Summary(NamedTuple):
    """Programs with one `digest` are equal, once their `inputs` are matched up in order."""

    digest: bytes
    inputs: list[str]
    node_count: int


class Fingerprint:
    """It is worked out only once there is another to compare it with."""

    def __init__(
        self,
        program: _core.TracedProgram,
        scopes: list[Scope],
        static: dict[str, bool],
        settings: object,
    ) -> None:
        self._known: _Summary | Callable[[], _Summary] = functools.partial(
            _summarise, program, scopes, static, settings
        )

    @property
    def summary(self) -> _Summary:
        if not isinstance(known := self._known, _Summary):
            known = self._known = known()
        return known


def _summarise(
    program: _core.TracedProgram, scopes: list[Scope], static: dict[str, bool], settings: object
) -> _Summary:
    """Inputs count in the order of their first use, so those that no node takes do not."""
    store, parts, inputs = program.store, list[Any](), list[str]()
    numbers: dict[Any, int] = {}
    counts: list[int] = []
    metas: dict[int, int] = {}
    storages: dict[int, int] = {}

    def define(value: _core.TracedValue) -> None:
        numbers[value] = len(numbers)
        if value.meta >= 0 and value.meta not in metas:
            metas[value.meta] = len(metas)
            parts.append(store.meta_to_python(value.meta))
        storage = storages.setdefault(value.storage, len(storages))
        parts.append((metas.get(value.meta), storage, value.scalar))

    def use(argument: Any) -> Any:
        if type(argument) is list or type(argument) is tuple:
            return [use(item) for item in argument]
        if type(argument) is not _core.TracedValue:
            return argument
        if argument not in numbers:
            define(argument)
            inputs.append(argument.name)
            parts.append(static.get(argument.name))
        return (numbers[argument],)

    def add_graph(number: int) -> None:
        given, nodes, outputs = program.graph(number)
        counts.append(len(nodes))
        for value in given:
            if number != program.root:
                define(value)
            elif value.meta < 0:
                use(value)
        for target, args, more, results, _, scope, _ in nodes:
            is_call = type(target) is str
            keywords = () if is_call or not more else use(list(more.items()))
            parts.append((target if is_call else id(target), use(args), keywords, scope))
            for body in more if is_call else ():
                add_graph(body)
            for result in results:
                define(result)
        parts.append(use(outputs))

    add_graph(program.root)
    guards = [guard[:2] for guard in store.guards()]
    ranges = [(name, *limits) for name, _, *limits in store.symbols()]
    text = repr((parts, scopes, guards, ranges, settings))
    return _Summary(
        hashlib.sha256(text.encode(errors="surrogatepass")).digest(), inputs, sum(counts)
    )

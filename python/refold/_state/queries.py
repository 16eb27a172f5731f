"""What each call asks again, since its state cannot be walked: memos and the environment."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from refold._state import code_levels, diversions
from refold._state.code_levels import Level
from refold._state.layouts import Usage
from refold._state.watch import Watch

# A message never shows what lies on a path that starts so.
ENVIRONMENT = "os.environ"
_MEMO: Any = type(functools.cache(id))


class _Memo:
    """Asks a memo only while it must still have the entry. A guard is no place to compute one."""

    def __init__(self, memo: Any) -> None:
        self._memo, self._misses = memo, 0

    def call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = self._memo(*args, **kwargs)
        self._misses = self._memo.cache_info().misses
        return result

    def look_up(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        _, misses, most, size = self._memo.cache_info()
        may_have_lost = misses != self._misses and most is not None and size >= most
        if misses < self._misses or may_have_lost or not size:
            raise LookupError
        return self._memo(*args, **kwargs)


class Queries:
    def __init__(self, watch: Watch, as_key: Callable[[Any], Any]) -> None:
        """`as_key` gives the real value of a stand-in, or raises `LookupError` if it has none."""
        self._watch, self._footprint, self._as_key = watch, watch.walk.footprint, as_key
        self._asked: set[object] = set()
        self._memos: dict[int, _Memo] = {}
        variables = type(os.environ)
        watch.on_start[id(variables.__getitem__.__code__)] = self._read_variable
        for method in (variables.__iter__, variables.__len__):
            watch.on_start[id(method.__code__)] = self._read_environment

    @contextlib.contextmanager
    def following_memos(self) -> Iterator[None]:
        with diversions.hooked(_MEMO, "__call__", self._call_memo):
            yield

    def ask(
        self,
        frame: FrameType,
        label: str,
        key: object,
        ask: Callable[[], Any],
        first: Callable[[], Any] | None = None,
    ) -> Any:
        """Runs `ask` for real, now and in each later call. `first`, which may write, is for now."""
        with self._watch.outside(may_write=first is not None and key not in self._asked):
            answer = (first or ask)()
        if key not in self._asked:
            self._asked.add(key)
            with self._watch.paused():
                self._watch.walk.locate(frame)
                self._footprint.add_query(label, ask, answer)
        return answer

    def _read_variable(self, frame: FrameType) -> None:
        variables, name = frame.f_locals["self"], frame.f_locals["key"]
        if isinstance(name, str | bytes):
            ask = functools.partial(variables.get, name)
            self.ask(frame, f"{ENVIRONMENT}[{name!r}]", (ENVIRONMENT, name), ask)

    def _read_environment(self, frame: FrameType) -> None:
        self.ask(frame, ENVIRONMENT, ENVIRONMENT, lambda: "=".join(os.environ))

    def _call_memo(self, memo: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It runs for real, so that it keeps its entries and never holds a stand-in."""
        code, frame = getattr(memo.__wrapped__, "__code__", None), sys._getframe(1)
        files = (it.co_filename for it in (code, frame.f_code) if it is not None)
        if all(code_levels.level_of_file(file) is not Level.WATCHED for file in files):
            return NotImplemented
        # One that the call has made ends with it.
        if not self._watch.walk.knows(memo):
            return NotImplemented
        try:
            args, kwargs = self._as_key((args, kwargs))
        except LookupError:
            with self._watch.paused():
                self._footprint.add_root(memo.__name__, memo.__wrapped__, Usage.ANY)
            return memo.__wrapped__(*args, **kwargs)
        for argument in (*args, *kwargs.values()):
            self._footprint.pin(argument)
        own = self._memos.setdefault(id(memo), _Memo(memo))
        ask, first = (functools.partial(it, args, kwargs) for it in (own.look_up, own.call))
        key = memo, args, tuple(map(type, args)), *kwargs.items()
        return self.ask(frame, f"{getattr(memo, '__name__', 'a memo')}(...)", key, ask, first)

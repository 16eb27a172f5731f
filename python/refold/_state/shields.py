"""Hides from other threads what a trace puts in a module's attributes, which has no data."""

import threading
from typing import Any

from torch import nn

from refold._state.layouts import MISSING, attributes_of
from refold._state.writes import put_item, put_on_class
from refold._torch import private


class Shield:
    """Stands on a module's class for one name. The walk looks through it, at `shadowed`."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name, self._tracer = kind, name, threading.get_ident()
        if name in vars(kind):
            self.shadowed = vars(kind)[name]
        # By a module's id: the module, what other threads see, and whether they have put it there.
        self.hidden: dict[int, tuple[nn.Module, Any, bool]] = {}

    def _hides(self, module: Any) -> bool:
        return id(module) in self.hidden and threading.get_ident() != self._tracer

    def __get__(self, module: Any, kind: type) -> Any:
        if module is not None:
            own = attributes_of(module).get(self._name, MISSING)
            value = self.hidden[id(module)][1] if self._hides(module) else own
            if value is not MISSING:
                return value
        if not hasattr(self, "shadowed"):
            return getattr(super(self._kind, kind if module is None else module), self._name)
        bind = getattr(type(self.shadowed), "__get__", None)
        return bind(self.shadowed, module, kind) if bind else self.shadowed

    def __set__(self, module: Any, value: Any) -> None:
        if self._hides(module):
            self.hidden[id(module)] = module, value, True
        else:
            put_item(dict)(attributes_of(module), self._name, value)

    def __delete__(self, module: Any) -> None:
        self.__set__(module, MISSING)


class Shields:
    def __init__(self) -> None:
        self._shields: dict[tuple[type, str], Shield] = {}

    def cover(self, module: nn.Module, name: str) -> None:
        """Before the trace writes the attribute."""
        kind = type(module)
        if (kind, name) not in self._shields:
            on_class = next((vars(it)[name] for it in kind.__mro__ if name in vars(it)), None)
            if hasattr(type(on_class), "__set__") and type(on_class) is not Shield:
                return
            self._shields[kind, name] = Shield(kind, name)
            put_on_class(kind, name, self._shields[kind, name])
        tables = (attributes_of(module), *private.tables_of(module))
        value = next((table[name] for table in tables if name in table), MISSING)
        self._shields[kind, name].hidden.setdefault(id(module), (module, value, False))

    def remove(self) -> None:
        """After the trace's writes are undone. Those of other threads take effect."""
        for (kind, name), shield in reversed(self._shields.items()):
            hidden, shield.hidden = shield.hidden, {}
            for module, value, is_written in hidden.values():
                if is_written:
                    shield.__set__(module, value)
            if vars(kind).get(name) is shield:
                put_on_class(kind, name, getattr(shield, "shadowed", MISSING))
        self._shields.clear()

"""The compiled bodies of this process, which every graph may use."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from refold._torch import private


class Table:
    """Holds compiled code and no weights. When it is full, it forgets the key used longest ago."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # By frame and input, the floats that a graph has been guarded on.
        self.fixed_floats: dict[Hashable, float] = {}
        self._variants: OrderedDict[Hashable, list[Any]] = OrderedDict()
        self._lock = threading.Lock()

    def variants(self, key: Hashable) -> list[Any]:
        """The functions for this key, which differ in their guards. The caller may add one."""
        with self._lock:
            # `torch._dynamo.reset()` resets what is listed there, and then empties the list.
            private.resettable_backends[id(self)] = self
            found = self._variants.setdefault(key, [])
            self._variants.move_to_end(key)
            while len(self._variants) > self.capacity:
                self._variants.popitem(last=False)
            del found[:-_MOST_VARIANTS]
            return found

    def __len__(self) -> int:
        return len(self._variants)

    def reset(self) -> None:
        with self._lock:
            self._variants.clear()
            self.fixed_floats.clear()


_MOST_VARIANTS = 8
TABLE = Table(capacity=256)

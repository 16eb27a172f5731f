"""`torch.vmap`. Its markers become nodes, as in `torch.export`.

Between them a tensor's metadata hides its batch dimensions, so no rule applies. Each call there is
asked of PyTorch, on batched fake tensors that shadow the traced ones.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from refold._torch import private

if TYPE_CHECKING:
    from refold._trace.session import Session

_OPEN, _CLOSE, ADD_DIMENSION, REMOVE_DIMENSION, _LOAD = private.vmap_markers()
MARKERS = frozenset((_OPEN, _CLOSE, ADD_DIMENSION, REMOVE_DIMENSION, _LOAD))


def unbatched(tensor: torch.Tensor) -> torch.Tensor:
    while private.is_batched(tensor):
        tensor = private.untransformed(tensor)
    return tensor


class Batching:
    def __init__(self, session: "Session") -> None:
        self._session, self._recorder = session, session.recorder
        # The batch size and the randomness of each `vmap` that is open.
        self.levels: list[tuple] = []
        # By a traced tensor's id.
        self.shadows: dict[int, torch.Tensor] = {}

    def on_marker(self, marker: Any, args: tuple, _kwargs: dict) -> Any:
        if marker is ADD_DIMENSION or marker is REMOVE_DIMENSION:
            return self._session.ask_pytorch(marker, args, {})
        if marker is _OPEN:
            self.levels.append(args)
        level = [] if marker is _LOAD else [len(self.levels)]
        result = self._recorder.assume(marker, args, {}, level)
        if marker is _CLOSE:
            self.levels.pop()
        if not self.levels:
            self.shadows.clear()
        self._recorder.set_batching(bool(self.levels))
        return result

    @contextlib.contextmanager
    def entered(self, fake: Callable[[Any], Any]) -> Iterator[None]:
        """Really opens the levels, for one call on the shadows."""
        with contextlib.ExitStack() as stack:
            for size, randomness in self.levels:
                _OPEN(fake(size), randomness)
                stack.callback(_CLOSE)
            yield

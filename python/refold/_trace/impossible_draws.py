"""`if torch.rand([]) < rate` with a rate of 0, as models that can drop layers ask in training."""

from collections.abc import Callable
from typing import Any

import torch

from refold import _core
from refold._trace.operators import aten


class ImpossibleDraws:
    """A tensor is known by its metadata, storage and count of writes, since a factory's result
    reaches Python as another object."""

    def __init__(self, recorder: _core.Recorder) -> None:
        self._recorder = recorder
        self._uniform: set[tuple] = set()
        # For a comparison that is false, its draw.
        self._false: dict[tuple, torch.Tensor] = {}
        # They are outputs, so that they are made and later draws are those of eager execution.
        self.kept: list[torch.Tensor] = []

    def _key(self, value: Any) -> tuple | None:
        is_number = self._uniform and isinstance(value, torch.Tensor) and value.dim() == 0
        return self._recorder.facts(value) if is_number else None

    def handler_for(self, otherwise: Callable[..., Any] | None) -> Callable[..., Any]:
        def handle(op: Any, args: tuple, kwargs: dict) -> Any:
            if op is aten.is_nonzero.default and (key := self._key(args[0])) in self._false:
                self.kept.append(self._false[key])
                return False
            result = (otherwise or self._recorder.record)(op, args, kwargs)
            is_bound = op is aten.lt.Scalar and type(args[1]) in (int, float) and args[1] <= 0
            if op is aten.rand.default and not args[0] and not result.is_complex():
                self._uniform.add(self._recorder.facts(result))
            elif is_bound and self._key(args[0]) in self._uniform:
                self._false[self._recorder.facts(result)] = args[0]
            return result

        return handle

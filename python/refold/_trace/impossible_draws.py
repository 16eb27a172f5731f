"""`if torch.rand([]) < rate` with a rate of 0, as models that can drop layers ask in training."""

from collections.abc import Callable
from typing import Any

import torch

from refold import _core
from refold._trace.operators import aten


class ImpossibleDraws:
    def __init__(self, recorder: _core.Recorder) -> None:
        self._recorder = recorder
        self._uniform: set[int] = set()
        # By the id of a comparison that is false, its draw.
        self._false: dict[int, torch.Tensor] = {}
        # They are outputs, so that they are made and later draws are those of eager execution.
        self.kept: list[torch.Tensor] = []

    def _is_unwritten(self, tensor: torch.Tensor) -> bool:
        return not self._recorder.facts(tensor)[2]

    def handler_for(self, otherwise: Callable[..., Any] | None) -> Callable[..., Any]:
        def handle(op: Any, args: tuple, kwargs: dict) -> Any:
            is_false = op is aten.is_nonzero.default and id(args[0]) in self._false
            if is_false and self._is_unwritten(args[0]):
                self.kept.append(self._false[id(args[0])])
                return False
            result = (otherwise or self._recorder.record)(op, args, kwargs)
            if op is aten.rand.default and not args[0]:
                self._uniform.add(id(result))
            elif op is aten.lt.Scalar and id(args[0]) in self._uniform:
                if type(args[1]) in (int, float) and args[1] <= 0 and self._is_unwritten(args[0]):
                    self._false[id(result)] = args[0]
            return result

        return handle

"""A model that catches an error must not get its result from the other branch."""

import contextlib
import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch

from refold._state import bytecode, code_levels
from refold._trace import varying

if TYPE_CHECKING:
    from refold._trace.strict import StrictSession

# The operators that raise for some data, by the start of their names.
_MAY_RAISE = (
    *("index", "_index", "_unsafe_index", "gather", "scatter", "take", "put", "embedding"),
    *("one_hot", "nll_loss", "cross_entropy", "binary_cross_entropy", "multinomial", "bincount"),
    *(
        "linalg_",
        "_linalg_",
        "cholesky",
        "inverse",
        "pinverse",
        "matrix_power",
        "triangular_solve",
        "lu_",
        "svd",
        "repeat_interleave",
        "_assert",
    ),
    *("bernoulli", "normal", "poisson", "floor_divide", "remainder", "fmod", "max_unpool"),
)
# No operator raises these for its data.
_OTHER_ERRORS = frozenset(
    ("TypeError", "KeyError", "AttributeError", "ImportError", "ModuleNotFoundError")
    + ("StopIteration", "NameError", "OSError", "KeyboardInterrupt", "NotImplementedError")
)


def may_raise(op: Any) -> bool:
    return (
        op.namespace != "aten"
        or op.__name__.endswith("_mode")
        or op.__name__.startswith(_MAY_RAISE)
    )


@functools.lru_cache(maxsize=1024)
def may_catch(code: CodeType) -> bool:
    """Whether it has an `except` for an error that an operator could raise."""
    starts = (it.start for it in dis.Bytecode(code).exception_entries)  # type: ignore[attr-defined]
    return any(bytecode.caught_at(code, start) - _OTHER_ERRORS for start in starts)


class CaughtErrors:
    def __init__(self, session: "StrictSession") -> None:
        self._session = session
        # The frame that has called the model.
        self.outermost: FrameType | None = None
        self._suppressed: list[set[str]] = []
        self._raised: list[tuple[Callable[..., Any], Any, type]] = []
        on_start = session.watch.on_start
        on_start[id(contextlib.suppress.__enter__.__code__)] = self._begin_suppressing
        on_start[id(contextlib.suppress.__exit__.__code__)] = self._end_suppressing

    def _begin_suppressing(self, frame: FrameType) -> None:
        kinds = vars(frame.f_locals["self"]).values()
        self._suppressed.append({kind.__name__ for group in kinds for kind in group})

    def _end_suppressing(self, _frame: FrameType) -> None:
        del self._suppressed[-1:]

    def refuse_if_caught(self, what: object) -> None:
        """For what only the compiled code can raise, where no `except` of the model's is."""
        names = set[str]().union(*self._suppressed)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.outermost:
            if code_levels.is_users_file(frame.f_code.co_filename):
                names |= bytecode.caught_at(frame.f_code, frame.f_lasti)
            frame = frame.f_back
        if names - _OTHER_ERRORS:
            self._session.cannot_follow(f"a try around {what}, which raises for some data")

    def note(self, function: Any, args: tuple, kwargs: dict | None, error: BaseException) -> None:
        if self._session.failure is None:
            self._raised.append((function, (args, kwargs or {}), type(error)))

    def confirm(self) -> None:
        """The trace has ended well, so the model caught each. Real tensors must raise it too."""
        session = self._session
        if self._raised and session.has_stand_ins():
            session.fix_numbers("the model catches an error")

        def real(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            made = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=value.device
            )
            memory: Any = made.untyped_storage()
            memory.fill_(0)
            return made

        for function, arguments, kind in self._raised:
            args, kwargs = varying.replaced(arguments, real)
            try:
                with torch.random.fork_rng(devices=[]):
                    function(*args, **kwargs)
            except Exception as error:
                if type(error) is kind:
                    continue
            name = getattr(function, "__name__", function)
            session.cannot_follow(f"code that catches the {kind.__name__} of {name}")

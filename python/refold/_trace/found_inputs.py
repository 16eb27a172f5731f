"""The inputs of a compile's program. Each is found when the call first touches it."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from refold import _core
from refold._torch import private
from refold._trace import declarations, lifted_floats, tensors, varying
from refold._trace.fakes import INT64_MAX
from refold._trace.varying import SymbolicFloat, Varying

if TYPE_CHECKING:
    from refold._trace.strict import StrictSession

_EVERY_SIZE = 2**64 - 1
_LARGEST_SYMBOL = 2**62


@dataclass
class Found:
    """A tensor of the footprint. `step` gives it in the prologue."""

    path: str
    tensor: torch.Tensor
    step: int
    meta: tensors.Meta
    # A parameter of a module, whose sizes never turn dynamic.
    is_weight: bool
    is_written: bool = False


def _as_tensor(number: float) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


@functools.cache
def _is_known(dtype: torch.dtype) -> bool:
    return _core.knows_dtype(str(dtype).removeprefix("torch."))


def _why_not_plain(tensor: torch.Tensor) -> str:
    """Even a subclass that overrides nothing gives results of its own class."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind.__torch_function__ is not private.no_torch_function:
        return f"a tensor of the subclass {kind.__name__}"
    return tensors.why_not_plain(tensor)


class FoundInputs:
    def __init__(
        self, session: "StrictSession", draft: _core.Draft, is_dynamic: bool, fixes_sizes: bool
    ) -> None:
        self._session, self._recorder, self._draft = session, session.recorder, draft
        self._is_dynamic, self._fixes_sizes = is_dynamic, fixes_sizes
        self._script = session.numbers.prologue
        self.tensors: list[Found] = []
        # Real tensors that no place of the footprint holds, such as literals.
        self.constants: list[torch.Tensor] = []
        # The prologue's step for each input of the program, by its name.
        self.steps: dict[str, int] = {}
        # The inputs that stay from call to call, and whether each is a leaf.
        self.static: dict[str, bool] = {}
        # The steps of the draft's inputs, in its order.
        self.draft_steps: list[int] = []
        self.symbols: dict[str, Any] = {}
        self.hints: dict[str, int] = {}
        # By a real tensor's id, and the other way round.
        self.stand_ins: dict[int, torch.Tensor] = {}
        self.first_stand_ins: dict[int, torch.Tensor] = {}
        self.originals: dict[int, torch.Tensor] = {}
        self._for_numbers: dict[int, Any] = {}

    def _add(self, step: int, tensor: torch.Tensor | None, meta: tuple, storage: int) -> Any:
        name = f"t{len(self.steps)}"
        self.steps[name] = step
        return name, self._session.inputs.add_tensor(name, tensor, meta, storage)

    def lift(self, tensor: torch.Tensor, is_literal: bool = False) -> None:
        if isinstance(tensor, tensors.TracedTensor):
            raise tensors.escaped()
        session, footprint = self._session, self._session.walk.footprint
        node = footprint.find(tensor)
        path = footprint.path(node) if node >= 0 else "a tensor"
        with private.NoTorchFunction():
            if reason := _why_not_plain(tensor):
                session.cannot_follow(f"{path}, which is {reason}")
            meta, storage = tensors.meta_of(tensor), private.storage_id(tensor)
            if not _is_known(meta.dtype):
                session.cannot_follow(f"{path}, whose dtype is {meta.dtype}")
            if node < 0:
                self.constants.append(tensor)
                self._add(self._script.constant(tensor), tensor, meta, storage)
                return
            is_in_table = footprint.is_in_table(node)
            is_weight = is_in_table and isinstance(tensor, torch.nn.Parameter)
            found = Found(path, tensor, self._script.node(node), meta, is_weight)
            self.tensors.append(found)
            symbolic = meta if is_weight else self._with_symbols(found, is_in_table)
            if symbolic is meta or symbolic == meta:
                name, _ = self._add(found.step, tensor, meta, storage)
                if is_in_table:
                    self.static[name] = tensor.is_leaf
            else:
                _, stand_in = self._add(found.step, None, symbolic, storage)
                self.first_stand_ins[id(tensor)] = stand_in
                self.replace(tensor, stand_in)

    def is_made(self, tensor: torch.Tensor) -> bool:
        """By the call. It is no input, and stands for none."""
        return type(tensor) is tensors.TracedTensor and id(tensor) not in self.originals

    def replace(self, tensor: torch.Tensor, stand_in: torch.Tensor) -> None:
        self.stand_ins[id(tensor)], self.originals[id(stand_in)] = stand_in, tensor
        self._recorder.replace(tensor)

    def _with_symbols(self, found: Found, is_buffer: bool) -> tensors.Meta:
        marks = _EVERY_SIZE if self._is_dynamic and not is_buffer else 0
        for marked in private.marked_dynamic(found.tensor):
            marks |= sum(1 << dimension for dimension in marked)
        sizes, strides, offset = self._draft.add_tensor(
            found.path, found.tensor, found.meta, None if self._fixes_sizes else marks
        )
        self.draft_steps.append(found.step)
        for name, hint, least in self._draft.symbols(len(self.symbols)):
            if name in sizes:
                read = operator.methodcaller("size", sizes.index(name))
            elif name in strides:
                read = operator.methodcaller("stride", strides.index(name))
            else:
                read = operator.methodcaller("storage_offset")
            self._add_symbol(name, hint, least, self._script.call(read, found.step))
        return found.meta._replace(sizes=sizes, strides=strides, offset=offset)

    def _add_symbol(self, name: str, hint: int, least: int, step: int) -> None:
        symbol = declarations.Symbol("AUTO", hint, least, INT64_MAX, name)
        self._session.inputs.declarations.add_symbol(name, symbol)
        self.symbols[name], self.hints[name] = self._recorder.add_scalar_input(name, name), hint
        self.steps[name] = step

    def as_size(self, number: Varying) -> Any:
        """Its symbol, or its value where that is 0 or 1, as for a size."""
        if abs(number._value) >= _LARGEST_SYMBOL:
            return varying.plain(number)
        if number._value < -1:
            return -self.as_size(self._session.numbers.apply(operator.neg, number))
        if number._step not in self._for_numbers:
            with self._session.watch.paused():
                script, step = self._script, number._step
                script.expect(
                    script.call(operator.lt, step, script.constant(_LARGEST_SYMBOL)), True
                )
                script.expect(script.call(operator.ge, step, script.constant(-1)), True)
                made = self._draft.add_integer(number._path, number._value)
                self.draft_steps.append(step)
                for name, hint, least in self._draft.symbols(len(self.symbols)):
                    self._add_symbol(name, hint, least, step)
                self._for_numbers[step] = self.symbols[made] if type(made) is str else made
        return self._for_numbers[number._step]

    def made_by(self, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """An input that each call makes anew."""
        with self._session.outside():
            meta, step = tensors.meta_of(make()), self._script.call(make)
        with self._session.watch.paused(), self._session.on_real_tensors():
            return self._add(step, None, meta, -1 - step)[1]

    def _float_tensor(self, number: Varying) -> torch.Tensor:
        if number._step not in self._for_numbers:
            meta = tensors.Meta(torch.float64, torch.device("cpu"), (), (), 0, False)
            step = self._script.call(_as_tensor, number._step)
            with self._session.watch.paused(), self._session.on_real_tensors():
                self._for_numbers[number._step] = self._add(step, None, meta, -1 - step)[1]
        return self._for_numbers[number._step]

    def call_with_stand_ins(self, function: Any, args: tuple, kwargs: dict | None) -> Any:
        floats = []

        def stand_in(value: Any) -> Any:
            if type(value) is SymbolicFloat:
                floats.append(value)
            elif isinstance(value, Varying):
                return self.as_size(value)
            return self.stand_ins.get(id(value), value)

        def call(*args: Any, **kwargs: Any) -> Any:
            return self._recorder.call_as_given(function, args, kwargs)

        args, kwargs = varying.replaced((args, kwargs or {}), stand_in)
        result = NotImplemented
        if floats:
            with self._session.following_functions():
                result = lifted_floats.call(function, args, kwargs, self._float_tensor)
        if result is NotImplemented:
            args, kwargs = (
                varying.replaced((args, kwargs), varying.plain) if floats else (args, kwargs)
            )
            result = call(*args, **kwargs)
        return self.originals.get(id(result), result)

"""A boundary is a contract: each function is compiled for the results that the program promises.

A compiler may give others. So what a function really returns is checked in its first call. A
dtype, a device, strides or shared memory are mended from then on. For anything else, the function
runs uncompiled.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refold import _core
from refold._fx.examples import example, is_plain_tensor
from refold._report import logs
from refold._torch import private

Run = Callable[..., Sequence[Any]]


def relaid(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A copy with these strides."""
    once = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    memory = torch.empty_strided(once.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return memory.copy_(once).expand(tensor.shape)


def copy_of(tensor: Tensor) -> Tensor:
    return relaid(tensor, tensor.stride())


def _has_strides(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return not tensor.numel() or all(size == 1 or a == b for size, a, b in dimensions)


def _storages(values: Sequence[Any]) -> list[int | None]:
    return [private.storage_key(it) if is_plain_tensor(it) else None for it in values]


def separated(results: Sequence[Any], positions: Sequence[int], operands: Sequence[Any]) -> list:
    """The results, with a copy of each at `positions` that shares its memory with anything."""
    results = list(results)
    taken = {*_storages([*operands, *(it for at, it in enumerate(results) if at not in positions)])}
    for at in positions:
        if not is_plain_tensor(results[at]):
            continue
        if private.storage_key(results[at]) in taken:
            results[at] = copy_of(results[at])
        taken.add(private.storage_key(results[at]))
    return results


def _new_storages(operands: list[int | None], results: list[int | None]) -> list[int]:
    """The positions of the results that share their memory with nothing."""
    counts, taken = Counter(results), {None, *operands}
    return [at for at, it in enumerate(results) if it not in taken and counts[it] == 1]


def results_to_keep_apart(module: fx.GraphModule) -> list[int]:
    """Those of a whole graph that have memory of their own, as its examples say."""
    outputs = private.tree_leaves(module.graph.output_node().args)
    results = _storages([example(it) if isinstance(it, fx.Node) else it for it in outputs])
    inputs = _storages([example(it) for it in module.graph.find_nodes(op="placeholder")])
    return _new_storages(inputs, results)


def keeping_apart(compiled: Run, positions: list[int]) -> Run:
    """Inductor returns an input that it has written in the place of the value that it wrote."""
    if not positions:
        return compiled
    return lambda *operands: separated(compiled(*operands), positions, operands)


class Promise(NamedTuple):
    """What the program says of one result. Sizes are expressions in the function's symbols."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    # None if nothing depends on it.
    requires_grad: bool | None
    # Equal for results that share memory, and None for a view of an operand.
    storage: int | None

    @staticmethod
    def of(tensor: Tensor, requires_grad: bool | None, storage: int | None) -> "Promise":
        sizes, strides = (
            tuple(it.node.expr if isinstance(it, torch.SymInt) else it for it in extents)
            for extents in (tensor.shape, tensor.stride())
        )
        return Promise(tensor.dtype, tensor.device, sizes, strides, requires_grad, storage)


class Contract:
    """Its `run` is the function, held to its promises, which are by the results' positions.

    The first arguments are the values of `symbols`. The results at `apart` are checked for shared
    memory in each call. A function that `writes` to its operands cannot be run a second time.
    """

    def __init__(
        self,
        name: str,
        compiled: Run,
        uncompiled: Run,
        promises: dict[int, Promise],
        symbols: list[sympy.Symbol],
        apart: list[int],
        writes: bool,
    ) -> None:
        self._name, self._function, self._uncompiled = name, compiled, uncompiled
        self._promises, self._symbols, self._writes = promises, symbols, writes
        self._apart = [at for at in apart if at in promises]
        self._strided, self._strides_at = self._evaluator("strides")
        self._mends: dict[int, Callable[[Tensor], Tensor]] | None = None

    def _evaluator(self, field: str) -> tuple[list[int], Callable[..., list[tuple[int, ...]]]]:
        """The results whose sizes or strides follow from the symbols, and how."""
        known, count = set(self._symbols), len(self._symbols)
        rows = {at: getattr(promise, field) for at, promise in self._promises.items()}
        rows = {at: row for at, row in rows.items() if sympy.Tuple(*row).free_symbols <= known}
        function = private.function_of(self._symbols, list(rows.values()))
        return list(rows), lambda arguments: function(*arguments[:count])

    def run(self, *arguments: Any) -> Sequence[Any]:
        results = self._function(*arguments)
        if self._mends is None:
            results = self._check(results, arguments)
        if self._mends:
            results = [self._mends.get(at, _same)(it) for at, it in enumerate(results)]
        for at, strides in zip(self._strided, self._strides_at(arguments), strict=True):
            if results[at].stride() != strides and not _has_strides(results[at], strides):
                results = (*results[:at], relaid(results[at], strides), *results[at + 1 :])
        return separated(results, self._apart, arguments) if self._apart else results

    def _check(self, results: Sequence[Any], arguments: tuple[Any, ...]) -> Sequence[Any]:
        eager = functools.cache(lambda: self._without_data(arguments))
        if (breach := self._breach(results, arguments, eager)) and not self._writes:
            logs.warn(
                f"refold runs {self._name} uncompiled: compiled, {breach}. "
                "To compile it, try another inner compiler or other options"
            )
            self._function = self._uncompiled
            results = self._function(*arguments)
            breach = self._breach(results, arguments, eager)
        if breach:
            raise _core.Error(
                f"refold cannot go on after {self._name}: {breach}. "
                "torch.compile without refold compiles the graph whole"
            )
        storages = _storages(results)
        promised = Counter(promise.storage for promise in self._promises.values())
        alone = _new_storages(_storages(arguments), storages)
        mends: dict[int, Callable[[Tensor], Tensor]] = {}
        for at, promise in self._promises.items():
            result, is_new = results[at], promise.storage is not None
            if is_new and promised[promise.storage] == 1 and at not in (*alone, *self._apart):
                self._apart = [*self._apart, at]
            has_surplus = promise.requires_grad is False and result.requires_grad
            if (result.dtype, result.device) != promise[:2] or (has_surplus and is_new):
                _core.log(f"result {at} of {self._name} is mended to be as the program has it")
                mends[at] = functools.partial(_mended, promise)
        self._mends = mends
        return results

    def _breach(self, results: Sequence[Any], arguments: tuple[Any, ...], eager: Callable) -> str:
        """What cannot be mended. The program may promise a view or a gradient too many, so where
        one is missing, `eager()` decides."""
        positions, sizes_at = self._evaluator("sizes")
        sizes = dict(zip(positions, sizes_at(arguments), strict=True))
        strides = dict(zip(self._strided, self._strides_at(arguments), strict=True))
        operands, storages = {*_storages(arguments)}, _storages(results)
        for at, promise in self._promises.items():
            result = results[at]
            if not isinstance(result, Tensor) or result.dim() != len(promise.sizes):
                return f"its result {at} is not a tensor of rank {len(promise.sizes)}"
            if result.shape != sizes.get(at, result.shape):
                return f"its result {at} has the sizes {list(result.shape)}, not {list(sizes[at])}"
            kinds = {(it.is_floating_point, it.is_complex) for it in (result.dtype, promise.dtype)}
            is_exact = not promise.dtype.is_floating_point
            if len(kinds) > 1 or (is_exact and result.dtype != promise.dtype):
                return f"its result {at} has the dtype {result.dtype}, not {promise.dtype}"
            if promise.requires_grad and not result.requires_grad and eager()[at].requires_grad:
                return f"its result {at} has lost its gradient"
            is_recorded = result.grad_fn is not None and promise.requires_grad is False
            if is_recorded and torch.is_grad_enabled() and eager()[at].has_history:
                return f"its result {at} needs a gradient, which what follows would not compute"
            if promise.storage is None:
                if storages[at] not in operands and eager()[at].is_view:
                    return f"its result {at} is not a view of its operand"
                is_laid_out = _has_strides(result, strides.get(at, result.stride()))
                if storages[at] in operands and not (is_laid_out and result.dtype == promise.dtype):
                    return f"its result {at} is another view of its operand than the program's"
                continue
            group = [k for k, it in self._promises.items() if it.storage == promise.storage]
            if len(group) > 1 and result.numel():
                if storages[at] in operands:
                    return f"its results {group} share their memory with an operand"
                if storages[at] != storages[group[0]] and (
                    eager()[at].storage == eager()[group[0]].storage
                ):
                    return f"its results {group} do not share their memory"
        return ""

    def _without_data(self, arguments: tuple[Any, ...]) -> list["_Seen"]:
        """What the uncompiled function returns, found with no effect on anything."""
        mode = private.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        fakes = [
            mode.from_tensor(it, static_shapes=True) if torch.is_tensor(it) else it
            for it in arguments
        ]
        with mode, private.without_hooks():
            results = self._uncompiled(*fakes)
        operands = {*_storages(fakes)} - {None}
        return [
            _Seen(
                getattr(it, "requires_grad", False),
                getattr(it, "grad_fn", None) is not None,
                storage in operands,
                storage,
            )
            for it, storage in zip(results, _storages(results), strict=True)
        ]


class _Seen(NamedTuple):
    requires_grad: bool
    has_history: bool
    is_view: bool
    storage: int | None


def _same(result: Any) -> Any:
    return result


def _mended(promise: Promise, result: Tensor) -> Tensor:
    result = result.detach() if promise.requires_grad is False else result
    return result.to(promise.device, promise.dtype)

"""Calls that no rule covers, which are asked of PyTorch's fake kernels."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from refold import _core
from refold._torch import ambient, private
from refold._trace import tensors
from refold._trace.batching import unbatched
from refold._trace.fakes import INT64_MAX, Fakes
from refold._trace.operators import aten

if TYPE_CHECKING:
    from refold._trace.session import Session

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NO_KERNEL = (
    private.DataDependentOutput,
    private.DynamicOutputShape,
    private.UnsupportedOperator,
    NotImplementedError,
)


def _is_alias(tensor: torch.Tensor, other: Any) -> bool:
    if not isinstance(other, torch.Tensor):
        return False
    return private.storage_id(unbatched(tensor)) == private.storage_id(unbatched(other))


class FakeKernels:
    def __init__(self, session: "Session") -> None:
        self._session, self._recorder = session, session.recorder
        self._store = self._recorder.store
        self._fakes: Fakes | None = None
        self._guard_count = 0
        self._answers: dict[Any, list[Any]] = {}

    def ask(self, op: Any, args: tuple, kwargs: dict | None) -> Any:
        kwargs, batches = kwargs or {}, self._session.batching
        if torch.Tag.inplace_view in getattr(op, "tags", ()) and op is not aten.detach_.default:
            self._session.cannot_follow(f"{op}, which changes a tensor's metadata in place")
        storages: dict[int, int] = {}

        def key(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                meta, storage, _ = self._recorder.facts(value)
                return meta, storages.setdefault(storage, len(storages))
            return tuple(map(key, value)) if isinstance(value, list | tuple) else repr(value)

        call = op, key(args), tuple(kwargs), key([*kwargs.values()]), self._session.scopes.current
        results, fakes = None if batches.levels else self._answers.get(call), list[Any]()
        if results is None:
            symbol_count = len(self._store.symbols())
            results, fakes = self._run(op, args, kwargs)
            if len(self._store.symbols()) == symbol_count and not batches.levels:
                self._answers[call] = results
        try:
            traced = self._recorder.assume(op, args, kwargs, results)
        except _core.Error as error:
            if error is self._session.failure:
                raise
            self._session.cannot_follow(f"{op}: {error}")
        if batches.levels:
            made = map(id, private.pytree.tree_leaves(traced))
            batches.shadows.update(zip(made, fakes, strict=False))
        return traced

    def _current_fakes(self) -> Fakes:
        """Its symbols have the ranges that are known now, unless shadows need the old ones."""
        count = len(self._store.guards())
        is_stale = count != self._guard_count and not self._session.batching.shadows
        if self._fakes is None or is_stale:
            self._fakes, self._guard_count = Fakes(self._store, {}), count
        return self._fakes

    def _run(self, op: Any, args: tuple, kwargs: dict) -> tuple[list[Any], list[Any]]:
        """The results as the recorder takes them, and as PyTorch gave them."""
        session, storages = self._session, dict[int, torch.Tensor]()

        def fake(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if id(value) in session.batching.shadows:
                    return session.batching.shadows[id(value)]
                return fakes.tensor(*self._recorder.facts(value)[:2], storages)
            if isinstance(value, _SYMBOLIC):
                node: Any = value.node
                return fakes.value(self._recorder.scalar_to_python(node.number))
            return value

        layouts_are_known = all(
            self._recorder.has_known_layout(value)
            for value in args
            if isinstance(value, torch.Tensor)
        )
        # In inference mode, autocast does not reach the parts of a fake composite.
        with session.outside(), ambient.outside_inference_mode():
            fakes = self._current_fakes()
            env = fakes.shape_env
            args, kwargs = private.pytree.tree_map(fake, (args, kwargs))
            guards_before = len(env.guards)
            try:
                with (
                    fakes.mode,
                    private.PythonDispatcher(),
                    session.scopes.autocasting(),
                    session.batching.entered(fake),
                ):
                    results = private.pytree.tree_leaves(op(*args, **kwargs))
            except (GuardOnDataDependentSymNode, *_NO_KERNEL) as error:
                reason = str(error).partition("\n")[0]
                session.cannot_follow(f"{op}, whose fake kernel says: {reason}")
            except (RuntimeError, ValueError):
                if not layouts_are_known:
                    session.cannot_follow(f"{op} on strides that depend on the kernel that runs")
                raise
            finally:
                env.pending_fresh_unbacked_symbols.clear()
            passed = list(args)
            if isinstance(op, private.OpOverload):
                schema = private.schema(op)
                passed += [
                    kwargs.get(parameter.name) for parameter in schema.arguments[len(args) :]
                ]
                results = results if schema.returns else []
            described = [self._describe_result(op, result, passed, fakes) for result in results]
            guards = [self._text_of(guard.expr, fakes) for guard in env.guards[guards_before:]]
        for guard in guards:
            self._recorder.scalar_node(guard).expect_true()
        return described, results

    def _describe_result(self, op: Any, result: Any, passed: list[Any], fakes: Fakes) -> Any:
        def to_python(value: Any) -> Any:
            return self._text_of(value.node.expr, fakes) if isinstance(value, _SYMBOLIC) else value

        if not isinstance(result, torch.Tensor):
            if isinstance(result, str):
                self._session.cannot_follow(f"{op}, which returns a string")
            return to_python(result)
        if result.layout is not torch.strided or result.is_nested or result.is_quantized:
            self._session.cannot_follow(f"{op}, which returns a tensor that is not dense")
        meta = tensors.meta_of(result)
        meta = meta._replace(
            sizes=tuple(map(to_python, meta.sizes)),
            strides=tuple(map(to_python, meta.strides)),
            offset=to_python(meta.offset),
        )
        shares = [_is_alias(result, argument) for argument in passed]
        if any(
            _is_alias(result, item) for a in passed if isinstance(a, list | tuple) for item in a
        ):
            self._session.cannot_follow(f"{op}, whose result aliases an item of a list")
        return meta, shares.index(True) if any(shares) else -1

    def _text_of(self, expression: sympy.Basic, fakes: Fakes) -> str:
        """In our symbols' names. One that the kernel has made becomes a new symbol of ours."""
        names = {value.node.expr: name for name, value in fakes.symbols.items()}
        for symbol in expression.free_symbols - names.keys():
            name = names[symbol] = f"v{len(self._store.symbols())}_"
            known = fakes.shape_env.var_to_range[symbol]
            low, high = (
                int(bound) if abs(bound) < INT64_MAX and symbol.is_integer else limit
                for bound, limit in ((known.lower, -INT64_MAX - 1), (known.upper, INT64_MAX))
            )
            self._recorder.add_symbol(name, None, low, high, not symbol.is_integer)
            make: Callable[..., Any] = fakes.shape_env.create_symintnode
            make = make if symbol.is_integer else fakes.shape_env.create_symfloatnode
            fakes.symbols[name] = make(symbol, hint=None)
        renamed = {s: sympy.Symbol(names[s], **s.assumptions0) for s in expression.free_symbols}
        return sympy.srepr(expression.xreplace(renamed))

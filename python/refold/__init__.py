"""Finds the repeated regions of a model's graph, so that each is compiled once.

PyTorch is imported only by the calls that need it. See docs/python.md.
"""

import difflib
import functools
import importlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, overload

from refold import _core
from refold._api import stock
from refold._core import Error, FormatError, IoError, LimitError, TraceError, UsageError
from refold._report import logs
from refold._report.logs import set_logs
from refold._report.recording import record
from refold._report.report import Body, Mismatch, Refusal, Report, Side
from refold._report.telemetry import (
    add_metrics_sink,
    add_user_context_hook,
    set_trace_directory,
    user_context,
)
from refold._torch import moved

__all__ = [
    "Body",
    "Error",
    "FormatError",
    "IoError",
    "LimitError",
    "Mismatch",
    "Refusal",
    "Report",
    "Side",
    "TraceError",
    "UsageError",
    "add_metrics_sink",
    "add_user_context_hook",
    "analyze",
    "backend",
    "compile",
    "decompose",
    "export",
    "fold",
    "inline",
    "record",
    "set_logs",
    "set_trace_directory",
    "user_context",
]

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module
    from typing_extensions import Unpack

__version__: str = _core.version

_Program = TypeVar("_Program")
_Callable = TypeVar("_Callable", bound=Callable[..., Any])


class _CompileArguments(TypedDict, total=False):
    inner: str | Callable[..., Any]
    backend: str | Callable[..., Any]
    mode: str | None
    options: Mapping[str, Any] | None
    dynamic: bool | None
    fullgraph: bool
    disable: bool
    repeats_only: bool
    recompile_limit: int
    job_id: str | None


def analyze(
    program: Any,
    args: tuple | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    min_nodes: int = 4,
    pure: Iterable[str] = (),
    model: str = "",
    lift_numbers: bool = False,
) -> Report:
    """Says what is shared in a file, an `ExportedProgram` or an FX graph module, and what is not.

    With `args`, it traces a module as `export` does, and builds no FX graph.
    `min_nodes` is the smallest region that is worth a call. `pure` names custom operators that have
    no effects and return fresh tensors. `model` chooses among the models of one archive.
    With `lift_numbers`, a number that differs between copies becomes an operand.
    """
    logs.connect()
    pure, examples = _names(pure), () if args is None else args

    def again(other: Any) -> Report:
        return analyze(other, min_nodes=min_nodes, pure=pure, lift_numbers=lift_numbers)

    if args is not None or kwargs is not None:
        return moved.or_else(
            lambda: _load("export").analyze(
                program, examples, kwargs, dynamic_shapes, min_nodes, pure, lift_numbers
            ),
            lambda: again(stock.export(program, examples, kwargs, dynamic_shapes)),
            stock.EXPORTS,
            "export",
        )
    if isinstance(program, str | bytes | os.PathLike):
        return Report(
            _core.fold_file(os.fsencode(program), b"", model, pure, min_nodes, lift_numbers)
        )
    return moved.or_else(
        lambda: _load("programs").analyze(program, min_nodes, pure, lift_numbers),
        lambda: stock.through_file(program, again),
        "refold.analyze saves the program to a file first",
    )


def fold(
    program: _Program, *, min_nodes: int = 4, pure: Iterable[str] = (), lift_numbers: bool = False
) -> _Program:
    """Returns an `ExportedProgram` or FX graph module in which repeats call one body.

    The argument stays as it was, and shares its weights with the result.
    """
    logs.connect()
    return moved.or_else(
        lambda: _load("programs").fold(program, min_nodes, _names(pure), lift_numbers),
        lambda: program,
        "refold.fold returns its argument; `refold fold` still folds a saved program",
    )


# The name is also that of an argument of `export`.
_fold = fold


def export(
    model: "Module",
    args: tuple,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    fold: bool = False,
    fallback: bool = True,
) -> "ExportedProgram":
    """Returns the `ExportedProgram` that non-strict `torch.export.export` would, much sooner.

    With `fold`, repeats call one body. What refold cannot trace goes to PyTorch's tracer with a
    warning, or raises `TraceError` without `fallback`. See docs/export.md.
    """
    logs.connect()

    def theirs() -> Any:
        program = stock.export(model, args, kwargs, dynamic_shapes)
        return _fold(program) if fold else program

    return moved.or_else(
        lambda: _load("export").export(model, args, kwargs, dynamic_shapes, fold, fallback),
        theirs if fallback else None,
        stock.EXPORTS,
        "export",
    )


def decompose(program: _Program, table: Mapping[Any, Any] | None = None) -> _Program:
    """Returns what `program.run_decompositions(table)` does, flat. Each body is lowered once."""
    logs.connect()
    exported: Any = program
    return moved.or_else(
        lambda: _load("decompose").decompose(program, table),
        lambda: exported.run_decompositions(table),
        "refold.decompose is run_decompositions, which is slower and keeps any calls",
    )


def inline(program: _Program) -> _Program:
    """Returns an `ExportedProgram` or FX graph module in which each call is its body's nodes."""
    from refold._emit.inline import inline

    return inline(program)


def backend(
    inner: str | Callable[..., Any] = "inductor",
    *,
    min_nodes: int = 16,
    pure: Iterable[str] = (),
    split: bool = True,
) -> Callable[..., Any]:
    """A `torch.compile` backend with which `inner` compiles each repeated block once.

    With `split`, each distinct body goes to `inner` as a graph of its own. Without, `inner` gets
    one graph that calls its bodies.
    """
    from refold._compile.backend import Backend

    return Backend(inner, min_nodes, _names(pure), split)


def _load(module: str) -> Any:
    """Importing a module may itself miss a private name."""
    return importlib.import_module(f"refold._api.{module}")


@overload
def compile(model: "ExportedProgram", **arguments: "Unpack[_CompileArguments]") -> "Module": ...
@overload
def compile(model: _Callable, **arguments: "Unpack[_CompileArguments]") -> _Callable: ...  # type: ignore[overload-cannot-match, unused-ignore]
@overload
def compile(
    model: None = None, **arguments: "Unpack[_CompileArguments]"
) -> Callable[[_Callable], _Callable]: ...
def compile(model: Any = None, **arguments: Any) -> Any:
    """Compiles a module, a function or an `ExportedProgram` in about the time of one layer.

    It takes the arguments of `torch.compile`, and without a model it is a decorator. What refold
    cannot trace stays local, with a warning, or is a `TraceError` with `fullgraph`. `repeats_only`
    leaves eager what does not repeat. See docs/compile.md.
    """
    known = list(_CompileArguments.__annotations__)
    for name in arguments.keys() - known:
        (nearest,) = difflib.get_close_matches(name, known, 1, 0)
        raise TypeError(f"compile takes no argument {name!r}. The nearest is {nearest!r}")
    if "inner" in arguments and "backend" in arguments:
        raise UsageError("give either inner or backend, which mean the same")
    if model is None:
        return functools.partial(compile, **arguments)
    if arguments.pop("disable", False):
        return model
    inner = arguments.pop("backend", None) or arguments.pop("inner", "inductor")
    return _compile_with(model, "inductor" if inner == "refold" else inner, **arguments)


def _compile_with(
    model: Any,
    inner: str | Callable[..., Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    repeats_only: bool = False,
    recompile_limit: int = 8,
    job_id: str | None = None,
) -> Any:
    def ours() -> Any:
        from refold._compile import function, module

        chosen = function.Options(
            inner, mode, options, dynamic, fullgraph, repeats_only, recompile_limit, job_id
        )
        return module.wrap(model, chosen)

    def theirs() -> Any:
        return stock.compile(model, backend=inner, mode=mode, options=options, dynamic=dynamic)

    return moved.or_else(
        ours, None if fullgraph else theirs, stock.COMPILES, *moved.uses_of_compile(inner)
    )


def _names(operators: Iterable[str]) -> list[str]:
    return [operators] if isinstance(operators, str) else list(map(str, operators))

"""What the recorder must know of an operator of PyTorch, or of a function on sizes."""

import enum
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from refold._torch import private
from refold._trace import batching

aten = torch.ops.aten

# Their schemas promise a view at most. With nothing to do, they return the argument itself.
_MAY_RETURN_SELF = frozenset(
    [
        "alpha_dropout",
        "atleast_1d",
        "atleast_2d",
        "atleast_3d",
        "conj",
        "conj_physical",
        "contiguous",
        "dropout",
        "feature_alpha_dropout",
        "feature_dropout",
        "flatten",
        "positive",
        "real",
        "resolve_conj",
        "resolve_neg",
        "sum_to_size",
        "to",
        "type_as",
    ]
)


class Form(enum.IntEnum):
    """How results are returned, as the recorder's `ResultForm`."""

    NOTHING = 0
    ONE = 1
    LIST = 2
    TUPLE = 3


class Parameter(NamedTuple):
    name: str
    is_written: bool = False
    default: Any = None


class Description(NamedTuple):
    name: str
    parameters: list[Parameter]
    # For each result, the parameter that it aliases, or -1.
    aliases: list[int]
    form: Form = Form.ONE
    is_random: bool = False
    is_ordered: bool = False
    may_return_self: bool = False
    handler: Callable[..., Any] | None = None


def _describe_function(function: Callable[..., Any]) -> Description:
    name = function.__name__
    if function in batching.MARKERS:
        parameters = [Parameter(name) for name in inspect.signature(function).parameters]
        form = Form.NOTHING if name.startswith("lazy") else Form.ONE
        return Description(f"{function.__module__}.{name}", parameters, [], form)
    is_unary = name in ("neg", "pos", "abs", "sym_not", "sym_float", "_sym_sqrt", "sym_sqrt")
    count = 3 if function is torch.sym_ite else 2
    count = 1 if is_unary or function.__module__ in ("math", "builtins") else count
    return Description(f"{function.__module__}.{name}", [Parameter("")] * count, [-1])


def describe(
    target: Any, handler: Callable[..., Any] | None, refuse: Callable[[str], Any]
) -> Description:
    if not isinstance(target, private.OpOverload):
        return _describe_function(target)
    schema = private.schema(target)
    lists = [isinstance(result.type, torch.ListType) for result in schema.returns]
    if len(lists) > 1 and any(lists) and handler is None:
        refuse(f"{target}, which returns a list among other results")

    def aliased(result: Any) -> int:
        marks = result.alias_info.before_set if result.alias_info else set()
        shares = (a.alias_info and a.alias_info.before_set & marks for a in schema.arguments)
        return next((position for position, found in enumerate(shares) if found), -1)

    parameters = [
        Parameter(a.name, bool(a.alias_info and a.alias_info.is_write), a.default_value)
        for a in schema.arguments
    ]
    has_no_result = not lists and not any(parameter.is_written for parameter in parameters)
    return Description(
        str(target).removesuffix(".default"),
        parameters,
        [aliased(result) for result in schema.returns],
        Form.TUPLE if len(lists) > 1 else Form(len(lists) + any(lists)),
        torch.Tag.nondeterministic_seeded in target.tags,
        has_no_result or private.effect_of(target) is not None,
        target.namespace == "aten" and target.overloadpacket.__name__ in _MAY_RETURN_SELF,
        handler,
    )

"""What calling an FX node's target may do, besides computing its results.

Only PyTorch's own tensor functions and Python's operators are trusted. They write where their names
or their `inplace` and `out` arguments say so, with the few exceptions that are listed here.
"""

import functools
import inspect
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

_PYTHON_MODULES = {"_operator", "operator", "math", "builtins"}
_WRITING_OPERATORS = {
    "setitem",
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "iand",
    "ior",
    "ixor",
    "ilshift",
    "irshift",
    "imatmul",
}
_PURE_BUILTINS = {"getattr", "abs", "round", "min", "max", "pow"}
_PLAIN_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag", "shape", "values", "indices"}
# These act on autograd's state, on a tensor's metadata, or outside the graph.
_STATEFUL = {
    "backward",
    "register_hook",
    "retain_grad",
    "requires_grad_",
    "detach_",
    "set_",
    "resize_",
    "resize_as_",
    "t_",
    "transpose_",
    "squeeze_",
    "unsqueeze_",
    "as_strided_",
    "swapaxes_",
    "swapdims_",
    "share_memory_",
    "record_stream",
    "numpy",
    "tolist",
    "item",
    "pin_memory",
    "delitem",
    "manual_seed",
    "seed",
}
_RANDOM_PARTS = (
    "rand",
    "dropout",
    "bernoulli",
    "multinomial",
    "normal",
    "uniform",
    "poisson",
    "exponential",
    "cauchy",
    "geometric",
    "binomial",
    "gumbel",
    "rrelu",
    "_standard_gamma",
    "dirichlet",
    "fractional_max_pool",
    "attention",
    "lstm",
    "gru",
    "rnn_",
)
_NORM_ARGUMENTS = ("input", "weight", "bias", "running_mean", "running_var", "training")


@dataclass
class Behaviour:
    """`refusal` says why the node must stay in the caller, if it must."""

    name: str
    refusal: str = ""
    written: list[Any] = field(default_factory=list)
    is_random: bool = False
    has_rule: bool = False


@functools.cache
def _tensor_functions() -> frozenset[Any]:
    listed = torch.overrides.get_overridable_functions()
    compiled = (
        torch._C._VariableFunctions,
        torch._C._nn,
        torch._C._fft,
        torch._C._linalg,
        torch._C._special,
    )
    return frozenset(
        [
            *(function for functions in listed.values() for function in functions),
            *(
                getattr(space, name)
                for space in compiled
                for name in dir(space)
                if name[:2] != "__"
            ),
            torch.sym_int,
            torch.sym_float,
            torch.sym_max,
            torch.sym_min,
            torch.sym_not,
        ]
    )


def _named_arguments(node: fx.Node) -> dict[str, Any]:
    if inspect.isfunction(node.target):
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        return bound.arguments
    return dict(node.kwargs)


def _written_by_function(node: fx.Node, name: str, named: dict[str, Any]) -> list[Any]:
    written = [named.get("out")]
    operator_name = name.strip("_")
    if (
        named.get("inplace")
        or operator_name in _WRITING_OPERATORS
        or (
            name.endswith("_")
            and not name.endswith("__")
            and operator_name not in ("and", "or", "not", "is")
        )
    ):
        written.append(node.args[0] if node.args else list(node.kwargs.values()))
    if "batch_norm" in name or "instance_norm" in name:
        if not inspect.isfunction(node.target):
            named = dict(zip(_NORM_ARGUMENTS, node.args, strict=False)) | named
        if named.get("training", named.get("use_input_stats", True)) is not False:
            written += [named.get("running_mean"), named.get("running_var")]
    if named.get("max_norm") is not None:
        written.append(named.get("weight"))
    return written


def _draws(name: str, named: dict[str, Any]) -> bool:
    if name == "scaled_dot_product_attention":
        return named.get("dropout_p", 0) != 0
    is_off = named.get("training") is False or named.get("p", 1) == 0
    return any(part in name for part in _RANDOM_PARTS) and not ("dropout" in name and is_off)


def _of_function(node: fx.Node) -> Behaviour:
    target = node.target
    if isinstance(target, str):
        name, label, is_known = target, f"Tensor.{target}", hasattr(torch.Tensor, target)
    else:
        name, module = (
            getattr(target, "__name__", repr(target)),
            getattr(target, "__module__", None),
        )
        # Two functions can have one name, so a compiled one is told apart by its owner too.
        label = f"{module or 'torch'}.{getattr(target, '__qualname__', name)}".replace(
            "_VariableFunctionsClass.", ""
        )
        if module in _PYTHON_MODULES:
            is_known = module != "builtins" or name in _PURE_BUILTINS
        else:
            is_known = inspect.isroutine(target) and target in _tensor_functions()
    if not is_known:
        return Behaviour(label, "is not one of PyTorch's tensor functions, so it may do anything")
    if (
        name in _STATEFUL
        or name.startswith(("_fused_", "_foreach_", "_amp_", "_assert"))
        or (name == "getattr" and node.args[1] not in _PLAIN_ATTRIBUTES)
    ):
        return Behaviour(label, "acts on more than the contents of its results")
    named = _named_arguments(node)
    if name == "scaled_dot_product_attention" and len(node.args) > 4:
        named["dropout_p"] = node.args[4]
    return Behaviour(
        label, written=_written_by_function(node, name, named), is_random=_draws(name, named)
    )


def _of_operator(node: fx.Node, pure: Collection[str]) -> Behaviour:
    schema, name = node.target._schema, str(node.target)
    if name.removesuffix(".default") in pure or name in pure:
        return Behaviour(name)
    given = {argument.name: argument.default_value for argument in schema.arguments}
    given |= dict(zip(given, node.args, strict=False)) | dict(node.kwargs)
    written = [
        given[a.name]
        for a in schema.arguments
        if a.alias_info is not None and a.alias_info.is_write
    ]
    is_off = (
        given.get("train") is False
        or given.get("dropout_p") == 0
        or ("train" in given and given.get("p") == 0)
    )
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags and not is_off
    return Behaviour(
        name, "has no rule in refold, and was not declared pure", written, is_random, has_rule=True
    )


def behaviour(node: fx.Node, pure: Collection[str]) -> Behaviour:
    if node.op == "call_module":
        return Behaviour("a module call", "may do anything")
    if isinstance(node.target, torch._ops.OpOverload):
        return _of_operator(node, pure)
    if isinstance(node.target, torch._ops.OpOverloadPacket) and str(node.target) in pure:
        return Behaviour(str(node.target))
    return _of_function(node)

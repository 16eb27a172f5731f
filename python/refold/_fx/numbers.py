"""The calls that are one ATen operator on a tensor and a number, however they were written."""

from typing import Any

import torch
from torch import fx
from torch.nn import functional

aten = torch.ops.aten

# Where the number is among the arguments, for the operators that are not arithmetic.
NUMBER_POSITIONS = {
    aten.select.int: 2,
    aten.bernoulli_.float: 1,
    aten.bernoulli.p: 1,
    aten.dropout.default: 1,
    aten.dropout_.default: 1,
}


def dropout_form(node: fx.Node) -> tuple[Any, tuple[Any, ...]] | None:
    """Dropout dispatches several operators, so watching it does not show its rate."""
    if node.target is not functional.dropout:
        return None
    defaults = {"input": None, "p": 0.5, "training": True, "inplace": False}
    given = defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
    if type(given["p"]) is not float or given["training"] is not True:
        return None
    return aten.dropout_.default if given["inplace"] else aten.dropout.default, (given["p"], True)

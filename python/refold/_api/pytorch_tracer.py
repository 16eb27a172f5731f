"""An export by PyTorch's tracer, held to refold's promise that it is right or refuses."""

from typing import Any

import torch
from torch.export import ExportedProgram

from refold import _core
from refold._api import small_sizes
from refold._torch import private
from refold._trace import fallback


def has_lost_values(program: ExportedProgram) -> bool:
    """PyTorch takes a value that it has lost track of for a constant, though it has no data."""
    examples = private.pytree.tree_leaves((program.example_inputs, dict(program.state_dict)))
    is_all_fake = any(isinstance(it, private.FakeTensor) for it in examples)
    return any(
        private.is_transformed(it) or (isinstance(it, private.FakeTensor) and not is_all_fake)
        for it in program.constants.values()
        if isinstance(it, torch.Tensor)
    )


def export_with_pytorch(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    def export(*inputs: Any) -> small_sizes.Traced:
        program = fallback.export_with_pytorch(module, *inputs)
        if has_lost_values(program):
            raise _core.TraceError(
                "torch.export.export has lost track of a value, as it does in torch.func.grad and "
                "its kin, and its program would be wrong. Write the derivative out, or use "
                "refold.compile"
            )
        return program, None

    traced = export(args, kwargs, dynamic_shapes)
    small_sizes.refuse_where_wrong(traced, module, export)
    return traced[0]

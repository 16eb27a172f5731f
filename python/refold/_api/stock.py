"""What stands in for refold's calls where a private name has moved."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from refold._core import Error
from refold._report.report import Report

EXPORTS = "torch.export.export is used, which is slower"
COMPILES = "torch.compile is used, which is slower to compile"


def export(model: Any, args: tuple, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Any:
    import torch

    from refold._torch import private

    try:
        from refold._api.pytorch_tracer import export_with_pytorch

        program = export_with_pytorch(model, args, dict(kwargs or {}), dynamic_shapes)
    except private.Missing:
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    return program


def compile(model: Any, **options: Any) -> Any:
    import torch

    is_exported = isinstance(model, torch.export.ExportedProgram)
    return torch.compile(model.module() if is_exported else model, **options)


def through_file(program: Any, analyze: Callable[[Path], Report]) -> Report:
    import torch

    if not isinstance(program, torch.export.ExportedProgram):
        raise Error("with this PyTorch, refold can analyse only an ExportedProgram")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.pt2")
        torch.export.save(program, path)
        return analyze(path)

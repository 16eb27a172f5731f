"""Compiles a plan as one graph that calls its bodies with `invoke_subgraph`."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from refold._compile.inner import Inner
from refold._emit.invocations import folded_module
from refold._fx.describe import DescribedProgram
from refold._report import recording
from refold._torch import private

# A compiled body can return an operand, or one buffer twice: a result that is also saved for the
# backward pass, or `x` and `x * 1`. Inductor takes each for new memory that it may write over.
_SEPARATE_BUFFERS = {
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    "joint_graph_constant_folding": False,
}


def _identifier() -> str:
    """Unique within one tracing context, and the same in each process for PyTorch's disk caches."""
    context = private.TracingContext.try_get()
    count = (
        _outside_dynamo
        if context is None
        else vars(context).setdefault("refold", itertools.count())
    )
    return f"refold_{next(count)}"


_outside_dynamo = itertools.count()


@contextlib.contextmanager
def _safe_gradients() -> Iterator[None]:
    """Inductor's gradients through `invoke_subgraph` are wrong with donated buffers.

    The backward pass is compiled at once, so that these settings need not outlast the compile.
    """
    with private.autograd_config.patch(
        donated_buffer=False, force_non_lazy_backward_lowering=True, enable_autograd_cache=False
    ):
        yield
    # PyTorch takes a list that was never made for one with donated buffers, and would refuse
    # `retain_graph=True`. An entry from its autograd cache could not be corrected in this way.
    metadata = getattr(private.TracingContext.try_get(), "fw_metadata", None)
    if metadata is not None and metadata.bw_donated_idxs is None:
        metadata.bw_donated_idxs = []


def compile_one_graph(
    described: DescribedProgram, inputs: list[Any], inner: Inner, trains: bool
) -> Any:
    with recording.phase("building"):
        module = folded_module(described, _identifier, for_compiler=True)
    with (
        private.inductor_config.patch(_SEPARATE_BUFFERS),
        _safe_gradients() if trains else contextlib.nullcontext(),
    ):
        return inner.compile_whole(module, inputs, **_SEPARATE_BUFFERS)

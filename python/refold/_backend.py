"""The `torch.compile` backend: folds the captured graph, and hands it to another backend."""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch import fx

from refold import _core, _logging
from refold._describe import Description, Settings
from refold._outline import Outliner
from refold._programs import warn_if_untested
from refold._training import Training
from refold._values import example


def _needs_gradient(module: fx.GraphModule) -> bool:
    inputs = (
        example(node) for node in module.graph.nodes if node.op in ("placeholder", "get_attr")
    )
    return any(
        getattr(value, "requires_grad", False)
        for value in itertools.chain(inputs, module.parameters())
    )


def _identifiers() -> Iterator[str]:
    """Unique within one tracing context, and the same in each process for PyTorch's disk caches."""
    context = torch._guards.TracingContext.try_get()
    state = vars(context) if context is not None else {}
    return (f"refold_{number}" for number in state.setdefault("refold_bodies", itertools.count()))


@contextlib.contextmanager
def _safe_gradients() -> Iterator[None]:
    """Inductor's gradients through `invoke_subgraph` are wrong with reused or donated buffers.

    The backward pass is compiled at once, so that these settings need not outlast the compile.
    """
    with (
        torch._inductor.config.patch(allow_buffer_reuse=False),
        torch._functorch.config.patch(
            donated_buffer=False, force_non_lazy_backward_lowering=True, enable_autograd_cache=False
        ),
    ):
        yield
    # PyTorch takes a list that was never made for one with donated buffers, and would refuse
    # `retain_graph=True`. An entry from its autograd cache could not be corrected in this way.
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if metadata is not None and metadata.bw_donated_idxs is None:
        metadata.bw_donated_idxs = []


class Backend:
    """`seconds` is the time that folding has taken so far."""

    def __init__(
        self, inner: str | Callable[..., Any], min_nodes: int, pure: Collection[str]
    ) -> None:
        if min_nodes < 1:
            raise _core.UsageError(f"min_nodes must be at least 1, but is {min_nodes}")
        self.__name__ = "refold"
        self.seconds = 0.0
        self._inner, self._min_nodes, self._pure = inner, min_nodes, pure
        self._compile = torch._dynamo.lookup_backend(inner)

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        start = time.perf_counter()
        warn_if_untested()
        _logging.connect()
        turns_grad_on = any(
            node.target is torch._C._set_grad_enabled and node.args[0]
            for node in module.graph.nodes
        )
        trains = (torch.is_grad_enabled() or turns_grad_on) and _needs_gradient(module)
        has_folded = self._fold(module, trains)
        self.seconds += time.perf_counter() - start
        if not (has_folded and trains):
            return self._hand_on(module, inputs, options)
        if self._inner == "inductor":
            options["options"] = {**(options.get("options") or {}), "allow_buffer_reuse": False}
        with _safe_gradients():
            return self._hand_on(module, inputs, options)

    def _fold(self, module: fx.GraphModule, trains: bool) -> bool:
        if len(module.graph.nodes) < 2 * self._min_nodes:
            return False
        settings = Settings(
            self._min_nodes,
            self._pure,
            grad_enabled=torch.is_grad_enabled(),
            allows_data_dependence=False,
        )
        described = Description(module, settings)
        training = Training(module, described) if trains else None
        bodies = described.find_regions(
            "torch.compile", training.find_partial_gradient if training else None
        )[1]
        cloned = [training.operands_to_clone(calls) if training else set() for calls in bodies]
        outliner = Outliner(module, described, _identifiers(), keeps_examples=False)
        for calls, positions in zip(bodies, cloned, strict=True):
            outliner.outline(calls, positions)
        if bodies:
            module.recompile()
        return bool(bodies)

    def _hand_on(self, module: fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
        if self._inner != "inductor":
            return self._compile(module, inputs, **options)
        inductor = torch._TorchCompileInductorWrapper(
            options.get("mode"), options.get("options"), None
        )
        return inductor(module, inputs)


def default_backend(module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
    """What `torch.compile(backend="refold")` calls."""
    from refold import backend

    return backend()(module, inputs, **options)

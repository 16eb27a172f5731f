"""The backend that refold hands graphs to, with the user's mode and options."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from refold import _core
from refold._compile import backward_batch, kernel_batch
from refold._compile.progress import Progress
from refold._compile.table import TABLE
from refold._report import logs, recording
from refold._torch import private
from refold._torch.ambient import Ambient, current_device


class Inner:
    def __init__(
        self, name: str | Callable[..., Any], compile: Callable[..., Any], options: dict[str, Any]
    ) -> None:
        self._compile, self._options, self._name = compile, options, name
        # Inductor's registered function takes neither a mode nor options.
        self._inductor = None
        if compile is private.lookup_backend("inductor"):
            self._inductor = private.Inductor(options.get("mode"), options.get("options"), None)
        # Another compiler may run what it has made, or catch its own errors.
        self._builds_together = self._inductor is not None

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **patches: Any) -> Any:
        """`patches` win over the user's options for Inductor."""
        if self._inductor is None:
            return self._compile(module, inputs, **self._options)
        return self._with_inductor(module, inputs, private.compile_fx_inner, patches)

    def _with_inductor(
        self, module: fx.GraphModule, inputs: list[Any], lower: Any, patches: dict[str, Any]
    ) -> Any:
        assert self._inductor is not None
        if not private.inductor_knows_offsets() and _calls_as_strided(module):
            logs.warn("refold keeps a graph from Inductor, which gets as_strided wrong before 2.14")
            return private.lookup_backend("aot_eager")(module, inputs)
        config = self._inductor.config | patches
        return private.compile_fx(module, inputs, lower, config_patches=config)

    def compile_whole(self, module: fx.GraphModule, inputs: list[Any], **patches: Any) -> Any:
        part = recording.add_part(recording.TimedPart("the whole graph"))
        with recording.compiling(part, module), self.building_together():
            return self(module, inputs, **patches)

    @contextlib.contextmanager
    def building_together(self) -> Iterator[None]:
        """Around the compiles of all parts. Their kernels are built at its end."""
        if not self._builds_together:
            yield
            return
        with kernel_batch.together(self._building), backward_batch.together():
            yield

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        try:
            with recording.phase("compiling"):
                yield
        except Exception:
            # The table has functions without kernels now. What is tried next fails in Inductor.
            TABLE.reset()
            self._builds_together = False
            raise

    def _setting(self, name: str) -> Any:
        """Of Inductor, which another backend may call too."""
        given = self._options.get("options") or {}
        chosen = given if self._inductor is None else self._inductor.config
        return chosen.get(name, functools.reduce(getattr, name.split("."), private.inductor_config))

    def traits(self, inputs: list[Any], trains: bool) -> _core.Compiler:
        is_on_gpu = any(isinstance(it, torch.Tensor) and it.device.type != "cpu" for it in inputs)
        wants_graphs = (
            self._setting("triton.cudagraphs")
            or self._name == "cudagraphs"
            or (
                self._inductor is None
                and self._options.get("mode") in ("reduce-overhead", "max-autotune")
            )
        )
        return _core.Compiler(
            trains=trains,
            follows_eager_draws=bool(self._setting("fallback_random")),
            writes_cpp_wrapper=bool(self._setting("cpp_wrapper")),
            freezes_weights=bool(self._setting("freezing")) and not torch.is_grad_enabled(),
            records_cuda_graphs=bool(wants_graphs) and is_on_gpu,
        )

    @functools.cached_property
    def conditions(self) -> "Conditions":
        return Conditions(self._compile, self._options)


class ReportingInner(Inner):
    """`error` is what a compiler of the user's own has raised."""

    def __init__(
        self, name: str | Callable[..., Any], options: dict[str, Any], progress: Progress
    ) -> None:
        super().__init__(name, private.lookup_backend(name), options)
        self._progress, self._count = progress, 0
        self.error: Exception | None = None

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **patches: Any) -> Any:
        self._count += 1
        self._progress.step = f"compiling part {self._count}"
        if self._inductor is not None:
            lower = _lowering_under(_core.current_compile_id())
            return self._with_inductor(module, inputs, lower, patches)
        try:
            return super().__call__(module, inputs, **patches)
        except Exception as error:
            self.error = None if isinstance(self._name, str) else error
            raise

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        self._progress.step = "building kernels"
        with super()._building():
            yield

    def freezes(self) -> bool:
        return bool(self._setting("freezing")) and not torch.is_grad_enabled()


def _calls_as_strided(module: fx.GraphModule) -> bool:
    graphs = (it.graph for it in module.modules() if isinstance(it, fx.GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op.startswith("call_"))
    return any("as_strided" in str(node.target) for node in calls)


def _lowering_under(compile_id: str) -> Callable[..., Any]:
    """A backward graph is lowered when it is first run, under the id of its forward's compile."""

    def lower(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("is_backward") or _core.current_compile_id():
            return private.compile_fx_inner(*args, **kwargs)

        def lower_backward() -> Any:
            _core.log("compiling the backward pass of a function")
            return private.compile_fx_inner(*args, **kwargs)

        return _core.in_backward_compile(compile_id, lower_backward)

    return lower


class Conditions:
    """All that compiled code depends on besides its graph and its operands."""

    def __init__(self, compile: Callable[..., Any], options: dict[str, Any]) -> None:
        # Unlike PyTorch's disk caches, these have the custom passes too, by identity.
        configs = (private.inductor_config, private.autograd_config, private.dynamo_config)
        settings = [
            {
                name: _frozen(getattr(config, name.partition(".")[0]), name)
                for name in private.config_names(config)
            }
            for config in configs
        ]
        self._parts = (
            compile,
            _frozen(options),
            settings,
            Ambient.now(),
            torch.get_default_device(),
            current_device(),
            private.hook_graphs(),
            private.global_state(),
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Conditions) and self._parts == other._parts)

    def __hash__(self) -> int:
        return 0


def _frozen(value: Any, path: str = "") -> Any:
    """A copy of the containers, so that a later change shows. `path` leads into a group."""
    value = functools.reduce(getattr, path.split(".")[1:], value)
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_frozen(item) for item in value]
    return set(value) if isinstance(value, set) else value

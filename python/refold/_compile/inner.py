"""The backend that refold hands graphs to, with the user's mode and options."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from refold import _core, _private, _recording
from refold._fx.ambient import Ambient


class Inner:
    def __init__(
        self, name: str | Callable[..., Any], compile: Callable[..., Any], options: dict[str, Any]
    ) -> None:
        self._compile, self._options, self._name = compile, options, name
        # Inductor's registered function takes neither a mode nor options.
        self._inductor = None
        if compile is _private.lookup_backend("inductor"):
            self._inductor = _private.Inductor(options.get("mode"), options.get("options"), None)

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **patches: Any) -> Any:
        """`patches` win over the user's options for Inductor."""
        if self._inductor is None:
            return self._compile(module, inputs, **self._options)
        return self._inductor(module, inputs, config_patches=patches)

    def compile_whole(self, module: fx.GraphModule, inputs: list[Any], **patches: Any) -> Any:
        with _recording.compiling(_recording.add_part(_recording.Part("the whole graph")), module):
            return self(module, inputs, **patches)

    def _setting(self, name: str) -> Any:
        """Of Inductor, which another backend may call too."""
        given = self._options.get("options") or {}
        chosen = given if self._inductor is None else self._inductor.config
        return chosen.get(
            name, functools.reduce(getattr, name.split("."), _private.inductor_config)
        )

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


class Conditions:
    """All that compiled code depends on besides its graph and its operands."""

    def __init__(self, compile: Callable[..., Any], options: dict[str, Any]) -> None:
        # Unlike PyTorch's disk caches, these have the custom passes too, by identity.
        configs = (_private.inductor_config, _private.autograd_config, _private.dynamo_config)
        settings = [
            {
                name: _frozen(getattr(config, name.partition(".")[0]), name)
                for name in _private.config_names(config)
            }
            for config in configs
        ]
        self._parts = (
            compile,
            _frozen(options),
            settings,
            Ambient.now(),
            torch.get_default_device(),
            _private.top_hooks(True),
            _private.global_state(),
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

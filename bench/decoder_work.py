"""The work that the compile benchmarks give to a decoder, and the ways of compiling it."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

import refold

_VOCABULARY = 1000


class Work(torch.nn.Module):
    """A decoder with random weights, and one step of prefill, decoding or training."""

    def __init__(
        self, kind: str, layers: int, width: int, batch: int, tokens: int, architecture: str
    ) -> None:
        super().__init__()
        torch.manual_seed(0)
        heads = max(2, width // 64)
        config = transformers.AutoConfig.for_model(
            architecture,
            hidden_size=width,
            intermediate_size=width * 11 // 4,
            num_attention_heads=heads,
            num_hidden_layers=layers,
            vocab_size=_VOCABULARY,
        )
        self.model, self.cache = transformers.AutoModel.from_config(config), None
        self.ids = torch.randint(_VOCABULARY, (batch, 1 if kind == "decoding" else tokens))
        self.train(kind == "training")
        if kind == "decoding":
            self.cache = transformers.StaticCache(config=config, max_cache_len=tokens)
            self.cache.early_initialization(batch, heads, width // heads, torch.float32, "cpu")
            for index, layer in enumerate(self.cache.layers):
                for field in ("keys", "values", "cumulative_length"):
                    self.register_buffer(f"{field}_{index}", getattr(layer, field))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, past_key_values=self.cache, use_cache=self.cache is not None)[0]

    def step(self, compiled: Callable[[torch.Tensor], torch.Tensor]) -> None:
        with torch.set_grad_enabled(self.training):
            output = compiled(self.ids)
        if self.training:
            output.sum().backward()

    def reset(self) -> None:
        """Drops the gradients, and empties the cache."""
        self.zero_grad()
        if self.cache is not None:
            self.cache.reset()


def compile_with(method: str, work: Work) -> Any:
    """`marked` and `layers` change the model itself, so use each in a process of its own."""
    layers = next(it for it in work.model.modules() if isinstance(it, torch.nn.ModuleList))
    if method == "layers":
        for layer in layers:
            layer.compile()
        return work
    if method == "marked":
        layer_class = type(layers[0])
        layer_class.forward = torch.compiler.nested_compile_region(layer_class.forward)
    if method in ("compile", "repeats"):
        return refold.compile(work, fullgraph=True, repeats_only=method == "repeats")
    if method == "refold":
        return torch.compile(work, backend=refold.backend())
    return torch.compile(work, backend="eager" if method == "tracing" else "inductor")

"""The work that the compile benchmarks give to a decoder, and the ways of compiling it."""

from typing import Any

import torch
import transformers
from training_setups import SETUPS, Setup

import refold

_VOCABULARY = 1000
_NEW_TOKENS = 8


def _decoder(kind: str, layers: int, width: int, architecture: str) -> Any:
    """With its own weights and sizes if `architecture` is a name on the hub, as `owner/model`."""
    auto = transformers.AutoModelForCausalLM if kind == "generate" else transformers.AutoModel
    if "/" in architecture:
        return auto.from_pretrained(architecture, dtype=torch.float32)
    config = transformers.AutoConfig.for_model(
        architecture,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=max(2, width // 64),
        num_hidden_layers=layers,
        vocab_size=_VOCABULARY,
    )
    return auto.from_config(config)


class Work(torch.nn.Module):
    """A decoder, and one step of prefill, decoding or training, or one call of `generate`."""

    def __init__(
        self, kind: str, layers: int, width: int, batch: int, tokens: int, architecture: str
    ) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.model, self.cache = _decoder(kind, layers, width, architecture), None
        self.generates = kind == "generate"
        self.ids = torch.randint(_VOCABULARY, (batch, 1 if kind == "decoding" else tokens))
        self.train(kind == "training")
        if kind == "decoding":
            config = self.model.config
            heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
            head_size = config.hidden_size // config.num_attention_heads
            self.cache = transformers.StaticCache(config=config, max_cache_len=tokens)
            self.cache.early_initialization(batch, heads, head_size, torch.float32, "cpu")
            for index, layer in enumerate(self.cache.layers):
                for field in ("keys", "values", "cumulative_length"):
                    self.register_buffer(f"{field}_{index}", getattr(layer, field))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, past_key_values=self.cache, use_cache=self.cache is not None)[0]

    def layers(self) -> list[torch.nn.Module]:
        return list(next(it for it in self.model.modules() if isinstance(it, torch.nn.ModuleList)))

    def whole(self) -> Any:
        return self.model if self.generates else self

    def step(self, compiled: Any) -> None:
        if self.generates:
            compiled.generate(
                self.ids,
                attention_mask=torch.ones_like(self.ids),
                min_new_tokens=_NEW_TOKENS,
                max_new_tokens=_NEW_TOKENS,
                do_sample=False,
                pad_token_id=0,
            )
            return
        with torch.set_grad_enabled(self.training):
            output = compiled(self.ids)
        if self.training:
            output.sum().backward()

    def reset(self) -> None:
        """Drops the gradients, and empties the cache."""
        self.zero_grad()
        if self.cache is not None:
            self.cache.reset()


def make_work(
    kind: str, layers: int, width: int, batch: int, tokens: int, architecture: str
) -> Work | Setup:
    sizes = layers, width, batch, tokens
    return SETUPS[kind](*sizes) if kind in SETUPS else Work(kind, *sizes, architecture)


def compile_with(method: str, work: Work | Setup) -> Any:
    """Most methods change the model itself. `marked` changes its class, for the whole process."""
    layers = work.layers()
    if method == "layers":
        for layer in layers:
            layer.compile()
        return work.whole()
    if method == "marked":
        layer_class: Any = type(layers[0])
        layer_class.forward = torch.compiler.nested_compile_region(layer_class.forward)
    whole = work.whole()
    if method in ("compile", "repeats"):
        is_plain = isinstance(work, Work)
        return refold.compile(whole, fullgraph=is_plain, repeats_only=method == "repeats")
    backend = refold.backend() if method == "refold" else "inductor"
    whole.compile(backend="eager" if method == "tracing" else backend)
    return whole

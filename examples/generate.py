#!/usr/bin/env python3
"""Generates text with a pretrained model, and prints the times beside torch.compile's.

It needs `transformers`, and downloads the model at its first run.
"""

import argparse
import time
from collections.abc import Callable

import torch
import transformers
from torch._inductor.utils import fresh_cache

import refold


class Decoder(torch.nn.Module):
    """Takes one token, and gives the next. Its cache is in buffers, where refold can follow it."""

    def __init__(self, name: str, length: int) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        config = self.model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        self.cache = transformers.StaticCache(config=config, max_cache_len=length)
        self.cache.early_initialization(1, heads, width, torch.float32, "cpu")
        for index, layer in enumerate(self.cache.layers):
            for field in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{field}_{index}", getattr(layer, field), persistent=False)

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        return self.model(token, past_key_values=self.cache, use_cache=True).logits.argmax(-1)


def generate(
    step: Callable[[torch.Tensor], torch.Tensor], prompt: list[int], length: int
) -> tuple[list[int], list[float]]:
    """Returns the tokens, and the seconds of each step."""
    tokens, seconds = list(prompt), []
    for position in range(length - 1):
        start = time.perf_counter()
        following = int(step(torch.tensor([[tokens[position]]])))
        seconds.append(time.perf_counter() - start)
        if position + 1 == len(tokens):
            tokens.append(following)
    return tokens, seconds


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="A compiler is a program that")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(options.prompt)
    length = len(prompt) + options.tokens
    decoder = Decoder(options.model, length).eval()
    steps = {
        "eager": decoder,
        "refold.compile": refold.compile(decoder, fullgraph=True),
        "torch.compile": torch.compile(decoder, fullgraph=True),
    }
    for name, step in steps.items():
        decoder.cache.reset()
        # Neither compile may profit from the other's kernels, nor pay for loading Inductor.
        with fresh_cache():
            torch.compile(lambda x: x.sin())(torch.ones(64))
            tokens, (first, *later) = generate(step, prompt, length)
        each = sorted(later)[len(later) // 2] * 1e3
        print(f"{name}: first token after {first:.1f} s, then {each:.0f} ms each")
        print(f"  {tokenizer.decode(tokens)!r}", flush=True)


if __name__ == "__main__":
    main()

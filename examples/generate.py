#!/usr/bin/env python3
"""Generates text with a pretrained model, and prints the times beside torch.compile's.

It needs `transformers`, and downloads the model at its first run.
"""

import argparse
import time

import torch
import transformers
from torch._inductor.utils import fresh_cache

import refold

COMPILERS = {
    "eager": lambda it: it,
    "refold.compile": refold.compile,
    "torch.compile": torch.compile,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="A compiler is a program that")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--ways", nargs="+", choices=COMPILERS, default=list(COMPILERS))
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt")
    for way in options.ways:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
        model.forward = COMPILERS[way](model.forward)
        seconds = []
        # Neither compile may profit from the other's kernels, nor pay for loading Inductor.
        with fresh_cache():
            torch.compile(lambda x: x.sin())(torch.ones(64))
            for _ in range(2):
                start = time.perf_counter()
                tokens = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
                seconds.append(time.perf_counter() - start)
        print(
            f"{way}: the first answer after {seconds[0]:.1f} s, the next after {seconds[1]:.1f} s"
        )
        print(f"  {tokenizer.decode(tokens[0])!r}", flush=True)


if __name__ == "__main__":
    main()

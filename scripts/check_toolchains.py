#!/usr/bin/env python3
"""Traces a pretrained model with refold, and runs it in AOTInductor and in ONNX Runtime.

Needs transformers, onnxscript, onnxruntime and a C++ compiler. It downloads the model.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from transformers import AutoModelForCausalLM, AutoTokenizer

import refold


class Logits(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def with_aotinductor(program: ExportedProgram, folder: Path) -> Callable[[Tensor], Tensor]:
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    return torch._inductor.aoti_load_package(path)


def with_onnxruntime(program: ExportedProgram, folder: Path) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    torch.onnx.export(program, (), folder / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda tokens: torch.from_numpy(session.run(None, {"tokens": tokens.numpy()})[0])


def main() -> None:
    toolchains = {"aotinductor": with_aotinductor, "onnxruntime": with_onnxruntime}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolchain", choices=toolchains)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--fold", action="store_true", help="export folded, and decompose")
    options = parser.parse_args()
    model, tokenizer = Logits(options.model), AutoTokenizer.from_pretrained(options.model)
    texts = "The capital of France is", "A compiler that has seen one layer has seen them"
    samples = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    shapes = ({1: Dim("length", max=512)},)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        program = refold.export(
            model, (samples[0],), dynamic_shapes=shapes, fold=options.fold, fallback=False
        )
        program = refold.decompose(program) if options.fold else program
        run = toolchains[options.toolchain](program, Path(folder))
        for tokens in samples:
            got, want = run(tokens), model(tokens)
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
            print(f"{tokens.size(1)} tokens: within {(got - want).abs().max():.1e} of eager")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Exports examples/demo.pt2: six transformer layers, one of which has another residual scale.

Needs PyTorch. The archive has no region marks, and its stack traces have no paths of this machine.
"""

import argparse
import io
import zipfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

ROOT = Path(__file__).resolve().parent.parent
WIDTH, HEADS, VOCABULARY = 8, 2, 16


class Layer(nn.Module):
    def __init__(self, residual_scale: float) -> None:
        super().__init__()
        self.residual_scale = residual_scale
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.gate = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        h = self.down(functional.silu(self.gate(h)) * self.up(h))
        return x + h * self.residual_scale


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(0.25 if i == 3 else 0.5) for i in range(6))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def without_paths(contents: bytes) -> bytes:
    above_packages = Path(torch.__file__).parents[2]
    for folder in (Path(__file__).parent.absolute(), above_packages):
        contents = contents.replace(f"{folder}/".encode(), b"")
    return contents


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "examples" / "demo.pt2")
    output = parser.parse_args().output

    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (2, 5))
    shapes = {"tokens": {0: torch.export.Dim("batch", min=2, max=64)}}
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Model().eval(), (tokens,), dynamic_shapes=shapes), saved)

    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            member, contents = zipfile.ZipInfo(name), source.read(name)
            if name.endswith(".json"):
                member.compress_type, contents = zipfile.ZIP_DEFLATED, without_paths(contents)
            target.writestr(member, contents)
    # Only an archive that PyTorch still loads is a real export.
    torch.export.load(output).module()(tokens)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Exports narrow, randomly initialised models as .pt2 archives, to check refold's rules against.

Needs PyTorch, transformers and timm, and downloads nothing. Each model is saved as NAME.static.pt2,
NAME.dynamic.pt2 (with a dynamic batch) and NAME.core.pt2 (decomposed to Core ATen).
"""

import argparse
import fnmatch
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim, ExportedProgram
from torch.export.experimental import _export_forward_backward

BATCH = 3
VOCABULARY = 50
ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
TEXT = {**ENCODER, "vocab_size": VOCABULARY}
ENCODER_DECODER = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
}


@dataclass
class Example:
    """A model with its inputs, each of which has the batch as its first dimension."""

    model: nn.Module
    inputs: tuple[Tensor, ...]
    forms: tuple[str, ...] = ("static", "dynamic", "core")


class FirstOutput(nn.Module):
    """Calls a transformers model with named inputs, and keeps its first result."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


class UNet(nn.Module):
    """Goes down and up again, with most kinds of pooling, padding and resampling."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect")
        self.norm = nn.InstanceNorm2d(8, affine=True)
        self.down = nn.Conv2d(8, 16, 3, padding="same", padding_mode="circular")
        self.up = nn.ConvTranspose2d(16, 8, 3, stride=2, padding=1, output_padding=1)
        self.head = nn.Conv2d(16, 8, 3, padding=1, padding_mode="replicate")
        self.groups = nn.GroupNorm(2, 8)

    def forward(self, image: Tensor) -> Tensor:
        skip = self.norm(self.stem(image.contiguous(memory_format=torch.channels_last)))
        low = F.leaky_relu(self.down(F.max_pool2d(skip, 2) + F.avg_pool2d(skip, 2)))
        out = self.groups(self.head(torch.cat([self.up(low), skip], dim=1)))
        out = F.interpolate(F.pixel_shuffle(out, 2), scale_factor=0.5, mode="bilinear")
        out = F.interpolate(out, size=(20, 20), mode="nearest")
        grid = out.permute(0, 2, 3, 1).tanh()
        patches = F.unfold(F.grid_sample(image, grid, align_corners=False), 2, stride=2)
        return F.fold(patches, (20, 20), 2, stride=2)


class Recurrent(nn.Module):
    """An LSTM, a GRU and a plain recurrent layer in a row."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.lstm = nn.LSTM(8, 6, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(12, 6, batch_first=True)
        self.rnn = nn.RNN(6, 4, batch_first=True)
        self.cell = nn.LSTMCell(4, 4)

    def forward(self, words: Tensor) -> Any:
        states = self.rnn(self.gru(self.lstm(self.embed(words))[0])[0])[0]
        return self.cell(states[:, -1])[0]


class Classifier(nn.Module):
    """A convolutional stem, a transformer layer and a loss: the forward half of a training step."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 8, 3, groups=2),
            nn.GroupNorm(2, 8),
            nn.AvgPool2d(2),
            nn.AdaptiveAvgPool2d(2),
        )
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, VOCABULARY)

    def forward(self, image: Tensor, words: Tensor) -> Tensor:
        sequence = torch.cat([self.stem(image).flatten(2).mT, self.embed(words)], dim=1)
        return F.cross_entropy(self.head(self.layer(sequence).mean(1)), words[:, 0])


class ControlFlow(nn.Module):
    """A loop, a branch and an autocast scope."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            low = self.linear(x) @ self.linear.weight
        x = torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos() * 2, (low.float(),))
        with torch.no_grad():
            start = (torch.zeros((), dtype=torch.int64), x.detach())
            return while_loop(lambda i, _: i < 3, lambda i, v: (i + 1, v.tanh()), start)[1] + x


def tokens(length: int = 8) -> Tensor:
    return torch.randint(3, VOCABULARY, (BATCH, length))


def images(side: int) -> Tensor:
    return torch.randn(BATCH, 3, side, side)


def from_transformers(kind: str, config: dict[str, Any], **inputs: Tensor) -> Example:
    settings = transformers.AutoConfig.for_model(kind, **config)
    settings.use_cache = False
    model = transformers.AutoModel.from_config(settings)
    return Example(FirstOutput(model, list(inputs)).eval(), tuple(inputs.values()))


def text_model(kind: str, **config: Any) -> Example:
    return from_transformers(kind, {**TEXT, **config}, input_ids=tokens())


def from_timm(name: str, side: int, **config: Any) -> Example:
    return Example(timm.create_model(name, num_classes=5, **config).eval(), (images(side),))


def maxvit() -> Example:
    family = timm.models.maxxvit
    config = family.MaxxVitCfg(embed_dim=(32, 32), depths=(1, 1), block_type=("M", "M"))
    config.transformer_cfg.window_size = config.transformer_cfg.grid_size = (2, 2)
    return Example(family.MaxxVit(config, img_size=32, num_classes=5).eval(), (images(32),))


def on_meta() -> Example:
    with torch.device("meta"):
        return text_model("gpt_neox")


def crossvit() -> Example:
    example = from_timm("crossvit_9_240", 240)
    example.forms = ("dynamic",)
    return example


EXAMPLES: dict[str, Callable[[], Example]] = {
    "control_flow": lambda: Example(ControlFlow(), (torch.randn(BATCH, 8),)),
    "unet": lambda: Example(UNet().eval(), (images(16),)),
    "recurrent": lambda: Example(Recurrent().eval(), (tokens(3),)),
    "classifier": lambda: Example(
        Classifier(), (images(16), tokens()), ("static", "dynamic", "training")
    ),
    "gpt_neox_meta": on_meta,
    "falcon": lambda: text_model("falcon", alibi=True),
    "phi": lambda: text_model("phi"),
    "mistral": lambda: text_model("mistral", num_key_value_heads=1, sliding_window=4),
    "convbert": lambda: text_model("convbert", embedding_size=16, conv_kernel_size=3),
    "xlnet": lambda: from_transformers(
        "xlnet",
        {"vocab_size": VOCABULARY, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24},
        input_ids=tokens(),
    ),
    "fnet": lambda: text_model("fnet"),
    "bart": lambda: from_transformers(
        "bart",
        {**ENCODER_DECODER, "vocab_size": VOCABULARY},
        input_ids=tokens(),
        decoder_input_ids=tokens(5),
    ),
    "clip": lambda: from_transformers(
        "clip",
        {"text_config": TEXT, "vision_config": {**ENCODER, "image_size": 16, "patch_size": 8}},
        input_ids=tokens(),
        pixel_values=images(16),
    ),
    "segformer": lambda: from_transformers(
        "segformer",
        {
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "hidden_sizes": [8, 16],
            "sr_ratios": [2, 1],
        },
        pixel_values=images(32),
    ),
    "efficientnet": lambda: from_timm("test_efficientnet", 32),
    "densenet": lambda: Example(
        timm.models.DenseNet(growth_rate=4, block_config=(2, 2), num_classes=5).eval(),
        (images(32),),
    ),
    "levit": lambda: from_timm(
        "levit_128s", 64, img_size=64, embed_dim=(32, 48), depth=(1, 1), num_heads=(2, 2)
    ),
    "maxvit": maxvit,
    "crossvit_9_240": crossvit,
}


def exported_forms(example: Example) -> Iterator[tuple[str, ExportedProgram]]:
    if "static" in example.forms:
        static = torch.export.export(example.model, example.inputs)
        yield "static", static
        if "training" in example.forms:
            yield "training", _export_forward_backward(static)
    shapes = torch.export.ShapesCollection()
    for tensor in example.inputs:
        shapes[tensor] = {0: Dim.AUTO}
    dynamic = torch.export.export(example.model, example.inputs, dynamic_shapes=shapes)
    yield "dynamic", dynamic
    if "core" in example.forms:
        yield "core", dynamic.run_decompositions()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the archives go")
    parser.add_argument("--only", nargs="+", default=["*"], help=f"globs over {list(EXAMPLES)}")
    options = parser.parse_args()
    names = [n for n in EXAMPLES if any(fnmatch.fnmatch(n, glob) for glob in options.only)]
    if not names:
        parser.error(f"no model matches {options.only}")

    warnings.simplefilter("ignore")
    options.folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in names:
        torch.manual_seed(0)
        try:
            for form, program in exported_forms(EXAMPLES[name]()):
                torch.export.save(program, options.folder / f"{name}.{form}.pt2")
                print(f"{name}.{form}: {len(program.graph.nodes)} nodes", flush=True)
        except Exception as error:  # One model that PyTorch cannot export must not cost the rest.
            failures += 1
            print(f"{name}: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

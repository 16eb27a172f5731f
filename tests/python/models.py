"""Narrow models with random weights, each with its inputs."""

import torch
import transformers as hf
from torch import nn


class FirstOutput(nn.Module):
    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def tokens():
    return torch.randint(50, (3, 7))


SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}


def llama(layers=4):
    config = hf.LlamaConfig(**SIZES, num_hidden_layers=layers, vocab_size=50, use_cache=False)
    return FirstOutput(hf.LlamaModel(config), "input_ids"), (tokens(),)


def gpt2_layer_scaled():
    config = hf.GPT2Config(
        n_embd=16,
        n_layer=4,
        n_head=2,
        vocab_size=50,
        use_cache=False,
        scale_attn_by_inverse_layer_idx=True,
    )
    return FirstOutput(hf.GPT2Model(config), "input_ids"), (tokens(),)


def bert():
    config = hf.BertConfig(**SIZES, num_hidden_layers=3, vocab_size=50)
    return FirstOutput(hf.BertModel(config, add_pooling_layer=False), "input_ids"), (tokens(),)


def t5():
    config = hf.T5Config(
        d_model=16, d_kv=8, d_ff=24, num_layers=3, num_heads=2, vocab_size=50, use_cache=False
    )
    return FirstOutput(hf.T5Model(config), "input_ids", "decoder_input_ids"), (tokens(), tokens())


def vit():
    config = hf.ViTConfig(**SIZES, num_hidden_layers=3, image_size=8, patch_size=4)
    return FirstOutput(hf.ViTModel(config, add_pooling_layer=False), "pixel_values"), (
        torch.randn(2, 3, 8, 8),
    )


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[4])
    return FirstOutput(hf.ResNetModel(config), "pixel_values"), (torch.randn(2, 3, 16, 16),)


class Stack(nn.Module):
    """Four blocks, each with `middle(block, hidden, x, position)` inside it."""

    def __init__(self, middle):
        super().__init__()
        self.middle = middle
        self.blocks = nn.ModuleList(
            nn.ModuleDict(
                {"up": nn.Linear(8, 8), "down": nn.Linear(8, 8), "norm": nn.BatchNorm1d(8)}
            )
            for _ in range(4)
        )

    def forward(self, x):
        for position, block in enumerate(self.blocks):
            hidden = block["up"](x).tanh().mul(2).sin()
            hidden = self.middle(block, hidden, x, position)
            x = x + block["down"](hidden.float().cos().neg()).sigmoid()
        return x

"""Narrow real architectures with random weights, each with its inputs."""

import torch
import transformers as hf


def _sizes(layers, width):
    return {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_attention_heads": max(2, width // 64),
        "num_hidden_layers": layers,
        # Weights of the usual size would leave a narrow layer with next to no effect.
        "initializer_range": width**-0.5,
    }


def tokens(device, batch=2, length=16):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(3, 64, (batch, length), generator=generator).to(device)


def llama(device, layers=4, width=32):
    torch.manual_seed(0)
    config = hf.LlamaConfig(**_sizes(layers, width), vocab_size=64, use_cache=False, pad_token_id=0)
    return hf.LlamaForCausalLM(config).to(device).eval(), tokens(device)


def bert(device):
    config = hf.BertConfig(**_sizes(2, 32), vocab_size=64, use_cache=False)
    return hf.BertModel(config).to(device).eval(), tokens(device)


def vit(device):
    config = hf.ViTConfig(**_sizes(2, 32), image_size=16, patch_size=4)
    return hf.ViTModel(config).to(device).eval(), torch.randn(2, 3, 16, 16, device=device)


def resnet(device):
    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[16], depths=[4])
    return hf.ResNetModel(config).to(device).eval(), torch.randn(2, 3, 16, 16, device=device)

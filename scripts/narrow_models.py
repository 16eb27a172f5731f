"""Narrow, randomly initialised copies of public architectures, with example inputs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BATCH = 3


class Example(NamedTuple):
    model: nn.Module
    inputs: dict[str, Tensor]
    # The dimensions of each input that may change, besides the batch.
    free: dict[str, tuple[int, ...]]


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        result = self.model(**inputs, **self.options)
        return result if isinstance(result, Tensor) else result[0]


# Each is used where the architecture's configuration has a number of that name.
_SIZES = {
    64: "vocab_size max_position_embeddings n_positions decoder_vocab_size",
    48: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff n_inner hidden_dim dff",
    32: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim emb_dim image_size",
    16: "moe_intermediate_size shared_expert_intermediate_size",
    8: "head_dim d_kv patch_size rotary_dim sliding_window",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads num_experts "
    "decoder_attention_heads num_local_experts",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers eos_token_id "
    "num_decoder_layers num_key_value_heads num_experts_per_tok",
    1: "bos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
_SPEECH = {
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def _tokens(length: int) -> Tensor:
    return torch.randint(3, 60, (BATCH, length))


def _from_transformers(kind: str, takes: str, **config: Any) -> Example:
    import transformers

    usual = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    narrow = {n: size for n, size in sizes.items() if isinstance(usual.get(n, ""), int | None)}
    narrow |= {"use_cache": False} if "use_cache" in usual else {}
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, **narrow | config)
    )
    mask = torch.ones(BATCH, 11, dtype=torch.long)
    inputs = {
        "text": {"input_ids": _tokens(11), "attention_mask": mask},
        "tokens": {"input_ids": _tokens(11)},
        "pairs": {"input_ids": _tokens(11), "decoder_input_ids": _tokens(7)},
        "image": {"pixel_values": torch.randn(BATCH, 3, 32, 32)},
        "sound": {"input_values": torch.randn(BATCH, 201)},
    }[takes]
    return Example(
        FirstOutput(model), inputs, {} if takes == "image" else dict.fromkeys(inputs, (1,))
    )


def _from_timm(name: str, side: int = 64, **config: Any) -> Example:
    import timm

    model = timm.create_model(name, num_classes=5, **config)
    return Example(FirstOutput(model), {"x": torch.randn(BATCH, 3, side, side)}, {})


def _from_diffusers(name: str, shapes: dict[str, tuple[int, ...]], **config: Any) -> Example:
    import diffusers

    inputs = {
        key: torch.randn(BATCH, *shape) if shape else torch.arange(1, BATCH + 1)
        for key, shape in shapes.items()
    }
    return Example(FirstOutput(getattr(diffusers, name)(**config)), inputs, {})


MODELS: dict[str, Callable[[], Example]] = {}


def _add(build: Callable[..., Example], names: str, *args: Any, **config: Any) -> None:
    for name in names.split():
        MODELS[name] = functools.partial(build, name, *args, **config)


_add(
    _from_transformers,
    "mistral qwen2 qwen2_moe qwen3_moe gemma gemma3_text phi phi3 olmo olmo2 olmoe granite cohere "
    "starcoder2 stablelm gpt_neox gptj gpt_bigcode opt falcon mpt xglm persimmon nemotron glm "
    "smollm3 ctrl biogpt roberta distilbert electra mpnet ernie convbert roformer modernbert "
    "megatron-bert fnet layoutlm",
    "text",
)
_add(_from_transformers, "albert", "text", num_hidden_layers=3)
_add(_from_transformers, "codegen openai-gpt", "tokens")
# By default it rescales its weights in its first call, which refold rightly refuses.
_add(_from_transformers, "rwkv", "tokens", rescale_every=0)
_add(_from_transformers, "bart mbart marian pegasus blenderbot m2m_100 mt5 umt5", "pairs")
_add(_from_transformers, "deit beit dinov2 clip_vision_model siglip_vision_model ijepa", "image")
_add(_from_transformers, "hubert wavlm unispeech wav2vec2-conformer", "sound", **_SPEECH)

_add(
    _from_timm,
    "test_resnet test_efficientnet test_byobnet test_nfnet test_convnext mobilenetv3_small_050 "
    "regnetx_002 lcnet_035 ghostnet_050 mobilevit_xxs "
    "edgenext_xx_small repghostnet_050 starnet_s050",
)
_add(_from_timm, "eva02_tiny_patch14_224", 28, img_size=28, depth=2)
_add(_from_timm, "mixer_s16_224 cait_xxs24_224 xcit_nano_12_p16_224", 32, img_size=32)
_add(_from_timm, "poolformer_s12 pvt_v2_b0")

_BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
_LATENT = {"sample": (4, 8, 8), "timestep": ()}
_CODER = {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
_add(
    _from_diffusers,
    "UNet2DModel",
    _LATENT,
    in_channels=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    **_BLOCKS,
)
_add(
    _from_diffusers,
    "UNet2DConditionModel",
    {**_LATENT, "encoder_hidden_states": (5, 16)},
    cross_attention_dim=16,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    **_BLOCKS,
)
_add(_from_diffusers, "AutoencoderKL VQModel", {"sample": (3, 16, 16)}, **_CODER, **_BLOCKS)
_add(
    _from_diffusers,
    "DiTTransformer2DModel",
    {"hidden_states": (4, 8, 8), "timestep": (), "class_labels": ()},
    **_HEADS,
)
_add(
    _from_diffusers,
    "SD3Transformer2DModel",
    {
        "hidden_states": (16, 8, 8),
        "encoder_hidden_states": (5, 16),
        "pooled_projections": (16,),
        "timestep": (),
    },
    joint_attention_dim=16,
    caption_projection_dim=16,
    pooled_projection_dim=16,
    **_HEADS,
)

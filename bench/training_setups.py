"""The set-ups that deep models are trained with, as work for the benchmarks."""

import datetime
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers as hf
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

_VOCABULARY = 1000


class Setup:
    """A Llama, unless a subclass builds another model."""

    ranks = 1

    def __init__(self, layers: int, width: int, batch: int, tokens: int) -> None:
        torch.manual_seed(0)
        self.model = self.build(layers, width, max(2, width // 64)).train()
        self.inputs = self.draw_inputs(batch, tokens)

    def build(self, layers: int, width: int, heads: int) -> Any:
        return hf.LlamaForCausalLM(hf.LlamaConfig(**_decoder_sizes(layers, width, heads)))

    def draw_inputs(self, batch: int, tokens: int) -> dict[str, torch.Tensor]:
        ids = torch.randint(_VOCABULARY, (batch, tokens))
        return {"input_ids": ids, "labels": ids.clone()}

    def layers(self) -> list[nn.Module]:
        return [it for it in self.model.modules() if isinstance(it, hf.GradientCheckpointingLayer)]

    def whole(self) -> Any:
        """What is compiled. It is asked for once, after any layer has been."""
        return self.model

    def step(self, compiled: Any) -> torch.Tensor:
        loss = compiled(**self.inputs).loss
        loss.backward()
        return loss.detach()

    def reset(self) -> None:
        self.model.zero_grad()


def _decoder_sizes(layers: int, width: int, heads: int) -> dict[str, Any]:
    return {
        **{"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers},
        **{"num_attention_heads": heads, "num_key_value_heads": heads},
        **{"vocab_size": _VOCABULARY, "use_cache": False},
    }


class WithTrainer(Setup):
    """With checkpointing, LoRA and bfloat16."""

    _trainer: Any = None

    def build(self, layers: int, width: int, heads: int) -> Any:
        self._folder = tempfile.TemporaryDirectory()
        self._arguments = hf.TrainingArguments(
            self._folder.name,
            **{"use_cpu": True, "bf16": True, "gradient_checkpointing": True, "max_steps": 1},
            **{"save_strategy": "no", "report_to": [], "disable_tqdm": True, "optim": "sgd"},
        )
        self._make_trainer = hf.Trainer
        # By default half of each adapter starts at zero, and the other half gets no gradient.
        adapters = peft.LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False)
        return peft.get_peft_model(super().build(layers, width, heads), adapters)

    def step(self, compiled: Any) -> torch.Tensor:
        if self._trainer is not None:
            count = self._trainer.get_batch_samples(iter([self.inputs]), 1, torch.device("cpu"))[1]
            return self._trainer.training_step(self._trainer.model_wrapped, self.inputs, count)
        rows = [{"input_ids": it, "labels": it} for it in self.inputs["input_ids"]]
        self._trainer = self._make_trainer(compiled, self._arguments, train_dataset=rows)
        self._trainer.remove_callback(hf.PrinterCallback)
        return torch.tensor(self._trainer.train().training_loss)


class DataParallel(Setup):
    ranks = 2

    def draw_inputs(self, batch: int, tokens: int) -> dict[str, torch.Tensor]:
        torch.manual_seed(distributed.get_rank())
        return super().draw_inputs(batch, tokens)

    def whole(self) -> Any:
        return nn.parallel.DistributedDataParallel(self.model)


class FullySharded(DataParallel):
    def whole(self) -> Any:
        mesh = init_device_mesh("cpu", (self.ranks,))
        for module in (*self.layers(), self.model):
            fully_shard(module, mesh=mesh)
        return self.model


class TensorParallel(Setup):
    ranks = 2

    def whole(self) -> Any:
        mesh = init_device_mesh("cpu", (self.ranks,))
        columns = (*(f"self_attn.{it}_proj" for it in "qkv"), "mlp.gate_proj", "mlp.up_proj")
        plan: dict[str, Any] = dict.fromkeys(columns, parallel.ColwiseParallel())
        plan |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), parallel.RowwiseParallel())
        for layer in self.layers():
            parallel.parallelize_module(layer, mesh, plan)
        return self.model


class Mixtral(Setup):
    def build(self, layers: int, width: int, heads: int) -> Any:
        sizes = _decoder_sizes(layers, width, heads)
        return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_local_experts=4))


class Whisper(Setup):
    """Half of the layers are the encoder's."""

    def build(self, layers: int, width: int, heads: int) -> Any:
        halves = {"layers": layers // 2, "attention_heads": heads, "ffn_dim": width * 4}
        config = hf.WhisperConfig(
            **{f"{side}_{k}": v for k, v in halves.items() for side in ("encoder", "decoder")},
            **dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 0),
            **{"d_model": width, "vocab_size": _VOCABULARY, "max_source_positions": 64},
            **{"eos_token_id": 1, "use_cache": False},
        )
        return hf.WhisperForConditionalGeneration(config)

    def draw_inputs(self, batch: int, tokens: int) -> dict[str, torch.Tensor]:
        labels = super().draw_inputs(batch, tokens)["labels"]
        return {"input_features": torch.randn(batch, 80, 128), "labels": labels}


class StochasticDepth(Setup):
    """BEiT, a ViT in which each layer drops its branches at a rate of its own."""

    def build(self, layers: int, width: int, heads: int) -> Any:
        config = hf.BeitConfig(
            **{"hidden_size": width, "intermediate_size": width * 4, "num_hidden_layers": layers},
            **{"num_attention_heads": heads, "image_size": 64, "patch_size": 8},
            drop_path_rate=0.3,
        )
        return hf.BeitForImageClassification(config)

    def draw_inputs(self, batch: int, tokens: int) -> dict[str, torch.Tensor]:
        return {"pixel_values": torch.randn(batch, 3, 64, 64), "labels": torch.arange(batch) % 2}


SETUPS: dict[str, type[Setup]] = {
    "trainer": WithTrainer,
    "ddp": DataParallel,
    "fsdp": FullySharded,
    "tensor_parallel": TensorParallel,
    "mixtral": Mixtral,
    "whisper": Whisper,
    "vit": StochasticDepth,
}


def on_each_rank(kind: str, function: Callable[[], Any]) -> Any:
    """Returns what it gives on rank 0, which is this process. The others are forked, and silent."""
    ranks = SETUPS[kind].ranks if kind in SETUPS else 1
    if ranks == 1:
        return function()

    def run(rank: int) -> Any:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if rank:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        patience = datetime.timedelta(minutes=10)
        distributed.init_process_group("gloo", f"file://{folder}/store", patience, ranks, rank)
        try:
            result = function()
            distributed.barrier()
            return result
        finally:
            distributed.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        others = [fork.Process(target=run, args=(rank,)) for rank in range(1, ranks)]
        for other in others:
            other.start()
        try:
            return run(0)
        finally:
            for other in others:
                other.kill()
                other.join()

"""The set-ups that people train and serve with, through real Inductor, against eager.

Each model has four layers or more, so one layer and what surrounds the layers is about half of it.
"""

import datetime

import pytest
import torch
import transformers as hf
from real_models import BOTH_WAYS, check, gradients, llama, tokens, train
from torch import distributed, nn
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch.nn.attention import SDPBackend, sdpa_kernel

ONE_LAYER = 0.6
# Inductor rounds to bfloat16 only between kernels, where eager rounds after every operator.
BFLOAT16 = 0.08
# Below an obstacle, `compile` traces only one of the equal modules, and so compiles all it traces.
BELOW_AN_OBSTACLE = {"compile": 1.1}
BATCHES = [{"input_ids": tokens()}] * 2


@BOTH_WAYS
def test_activation_checkpointing(route):
    def scenario(compile):
        model = llama().train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return train(model, compile(model), BATCHES)

    check(scenario, route, at_most=ONE_LAYER)


@BOTH_WAYS
def test_autocast_inside_the_compiled_function(route):
    def scenario(compile):
        model = llama().train()

        def forward(input_ids):
            with torch.autocast("cpu", torch.bfloat16):
                return model(input_ids)

        return train(model, compile(forward), BATCHES)

    check(scenario, route, at_most=ONE_LAYER, tolerance=BFLOAT16)


@BOTH_WAYS
def test_dynamic_shapes(route):
    def scenario(compile):
        model = llama().train()
        batches = [{"input_ids": tokens(*sizes)} for sizes in [(3, 7), (5, 4), (2, 11)]]
        return train(model, compile(model), batches)

    check(scenario, route, at_most=ONE_LAYER, dynamic=True)


@pytest.mark.slow
@BOTH_WAYS
def test_flex_attention(route):
    """On a CPU it has no backward pass."""
    if not pick_vec_isa():
        pytest.skip(
            "Inductor found no vector unit; if there is one, set TORCHINDUCTOR_VEC_ISA_OK=1"
        )

    @torch.no_grad()
    def scenario(compile):
        return compile(llama(attn_implementation="flex_attention").eval())(tokens()).logits

    check(scenario, route, at_most=ONE_LAYER)


class MathAttention(nn.TransformerEncoderLayer):
    def forward(self, x):
        query, key, value = (x @ self.self_attn.in_proj_weight.T)[:, None].chunk(3, -1)
        with sdpa_kernel(SDPBackend.MATH):
            attended = nn.functional.scaled_dot_product_attention(query, key, value)
        x = self.norm1(x + self.self_attn.out_proj(attended[:, 0]))
        return self.norm2(x + self.linear2(self.linear1(x).tanh()))


@BOTH_WAYS
def test_attention_kernel_chosen_in_each_block(route):
    def scenario(compile):
        # After the projection, the input of each block needs a gradient.
        model = nn.Sequential(nn.Linear(8, 8), *(MathAttention(8, 1, 12) for _ in range(8)))
        return train(model, compile(lambda x: [model(x)]), [{"x": torch.randn(3, 5, 8)}] * 2)

    check(scenario, route, at_most=0.4)


@BOTH_WAYS
def test_scale_for_each_layer(route):
    def scenario(compile):
        config = hf.GPT2Config(
            **{"n_embd": 16, "n_layer": 4, "n_head": 2, "vocab_size": 50, "use_cache": False},
            **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
            initializer_range=0.2,
            scale_attn_by_inverse_layer_idx=True,
        )
        model = hf.GPT2Model(config).train()
        return train(model, compile(model), BATCHES)

    check(scenario, route, at_most=0.7 if route == "compile" else ONE_LAYER)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["static", "dynamic"])
@BOTH_WAYS
def test_pretrained_model_generates(route, cache):
    name = "distilbert/distilgpt2"
    prompt = hf.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")

    def scenario(compile):
        model = hf.AutoModelForCausalLM.from_pretrained(name).eval()
        model.forward = compile(model.forward)
        generated = model.generate(
            **prompt,
            max_new_tokens=6,
            do_sample=False,
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return generated.sequences, generated.logits

    check(scenario, route, at_most=ONE_LAYER, tolerance=1e-4)


@pytest.mark.slow
@BOTH_WAYS
def test_lora_through_peft_and_accelerate_in_bfloat16(route):
    import accelerate
    import peft

    def scenario(compile):
        # By default half of each adapter starts at zero, and the other half gets no gradient.
        adapters = peft.LoraConfig(
            r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False
        )
        model = peft.get_peft_model(llama(num_hidden_layers=10), adapters).train()
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
        compiled, seen = compile(model), []
        for _ in range(2):
            output = compiled(input_ids=tokens(), labels=tokens())
            accelerator.backward(output.loss)
            optimizer.step()
            seen.append((output.loss.detach(), output.logits.detach(), gradients(model)))
        return seen

    # The first layer has a body of its own, since its input needs no gradient.
    # Over ten layers, Inductor's own rounding moves some gradients by 40% from eager's.
    check(
        scenario,
        route,
        at_most=0.32 if route == "compile" else 0.3,
        tolerance=0.01,
        peer=torch.compile,
    )


def _train_as_rank(rank, store, route):
    def scenario(compile):
        # A bucket holds less than a layer, as in a model of real width.
        model = llama(hidden_size=256, intermediate_size=1024, initializer_range=0.05).train()
        parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        return train(model, compile(parallel), [{"input_ids": tokens(length=5 + rank)}] * 2)

    distributed.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(minutes=10), world_size=2, rank=rank
    )
    try:
        check(scenario, route, at_most=0.7)
    finally:
        distributed.destroy_process_group()


@pytest.mark.slow
@BOTH_WAYS
def test_distributed_data_parallel_with_two_processes(route, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_train_as_rank, (tmp_path / "store", route), nprocs=2)


@pytest.mark.slow
@BOTH_WAYS
def test_weights_quantised_by_torchao(route):
    from torchao import quantization

    @torch.no_grad()
    def scenario(compile):
        model = llama().eval()
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        assert type(model.lm_head.weight) not in (torch.Tensor, nn.Parameter)
        return compile(model)(tokens()).logits

    check(scenario, route, at_most=BELOW_AN_OBSTACLE.get(route, ONE_LAYER))

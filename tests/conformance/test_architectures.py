"""Real architectures through real Inductor, against eager."""

import pytest
import torch
import transformers as hf
from real_models import BOTH_WAYS, SIZES, check, llama, tokens, train

# One graph cannot hold a body that writes, so there only the pieces between writes are shared.
EACH_ROUTE = pytest.mark.parametrize(
    ("route", "at_most"), [("compile", 0.65), ("functions", 0.6), ("graph", 0.9)]
)


@torch.no_grad()
def decode(compiled, cache, steps):
    ids = tokens(length=steps)
    logits = [
        compiled(ids[:, i : i + 1].clone(), past_key_values=cache, use_cache=True).logits
        for i in range(steps)
    ]
    return logits, [(layer.keys, layer.values) for layer in cache.layers]


@EACH_ROUTE
def test_phi3_decodes_with_a_static_cache(route, at_most):
    """Its values are a slice of one fused projection, so they have a storage offset."""

    def scenario(compile):
        model = hf.Phi3ForCausalLM(hf.Phi3Config(**SIZES)).eval()
        cache = hf.StaticCache(config=model.config, max_cache_len=8)
        cache.early_initialization(3, 2, 8, torch.float32, "cpu")
        return decode(compile(model), cache, steps=4)

    check(scenario, route, at_most=at_most)


@pytest.mark.parametrize(
    ("route", "at_most"),
    [("compile", 0.6), ("functions", 0.6), pytest.param("graph", 0.9, marks=pytest.mark.slow)],
)
def test_llama_decodes_with_a_growing_cache(route, at_most):
    def scenario(compile):
        model = llama(num_key_value_heads=1).eval()
        cache = hf.DynamicCache(config=model.config)
        with torch.no_grad():
            model(tokens(length=5), past_key_values=cache, use_cache=True)
        return decode(compile(model), cache, steps=4)

    check(scenario, route, at_most=at_most)


@BOTH_WAYS
def test_resnet_trains_and_keeps_its_running_statistics(route):
    def scenario(compile):
        model = hf.ResNetModel(hf.ResNetConfig(embedding_size=16, hidden_sizes=[16], depths=[4]))
        batches = [{"pixel_values": torch.randn(2, 3, 16, 16)} for _ in range(2)]
        return train(model.train(), compile(model), batches)

    check(scenario, route, at_most=0.6, min_nodes=8)


@pytest.mark.parametrize("route", ["compile", "graph"])
def test_llama_trains(route):
    def scenario(compile):
        model = llama().train()
        return train(model, compile(model), [{"input_ids": tokens()}] * 2)

    check(scenario, route, at_most=0.6)


@pytest.mark.slow
@EACH_ROUTE
def test_t5_trains(route, at_most):
    def scenario(compile):
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "vocab_size": 50}
        model = hf.T5Model(hf.T5Config(**sizes, num_layers=4, dropout_rate=0.0, use_cache=False))
        batch = {"input_ids": tokens(), "decoder_input_ids": tokens(length=5)}
        return train(model.train(), compile(model), [batch] * 2)

    check(scenario, route, at_most=at_most)

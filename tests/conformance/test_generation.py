"""Pretrained models generate eager's tokens under Inductor, on refold's own tracer."""

import contextlib

import pytest
import torch
import transformers

import refold

pytestmark = pytest.mark.slow
PROMPTS = [
    "A compiler is a program that",
    "Translate English to German: the house is wonderful, and so is the garden.",
    "Once upon a time",
]


@contextlib.contextmanager
def compiles():
    records = []
    torch._dynamo.utils.counters.clear()
    with refold.add_metrics_sink(records.append):
        yield records
    assert not torch._dynamo.utils.counters["frames"]


def counts_of_compiles(model, compiled, inputs, **options):
    """After each of the inputs."""
    options = {"max_new_tokens": 12, "do_sample": False, **options}
    want, counts = [model.generate(**it, **options) for it in inputs], []
    compiled = compiled(model)
    with compiles() as records:
        for given, tokens in zip(inputs, want, strict=True):
            assert torch.equal(compiled.generate(**given, **options), tokens)
            counts.append(len(records))
    return counts


def as_a_module(model):
    return refold.compile(model, fullgraph=True)


def by_its_forward(model):
    model.forward = refold.compile(model.forward, fullgraph=True)
    return model


def load(kind, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = kind.from_pretrained(name, dtype=torch.float32)
    return model, [tokenizer(it, return_tensors="pt") for it in PROMPTS]


def test_a_decoder():
    model, inputs = load(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
    first, *_, last = counts_of_compiles(model, as_a_module, inputs)
    assert first <= 2 and last <= 3


def test_t5():
    model, inputs = load(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")
    assert counts_of_compiles(model, by_its_forward, inputs[:2])[0] > 0


def test_whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    inputs = [{"input_features": features}]
    options = {"language": "en", "min_new_tokens": 8}
    assert counts_of_compiles(model, as_a_module, inputs, **options)[0] > 0

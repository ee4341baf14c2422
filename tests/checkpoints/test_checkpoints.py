"""Trained models of other kinds than the causal LMs that the fast path takes."""

import pytest
import torch
import transformers

from tests.support.helpers import DEVICE, moved, stat

pytestmark = pytest.mark.real_checkpoint


def tokens(count):
    return torch.randint(1000, 2000, (2, count))


def text():
    return {"input_ids": tokens(9), "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long()}


def image():
    return {"pixel_values": torch.rand(1, 3, 224, 224)}


MODELS = {
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", text),
    "openai-community/gpt2": ("AutoModelForCausalLM", text),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", lambda: text() | {"decoder_input_ids": tokens(4)}),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", image),
    "timm/resnet18.a1_in1k": ("AutoModelForImageClassification", image),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        lambda: {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": tokens(4)[:1]},
    ),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_logits_match_the_cpu_eagerly_and_compiled(name):
    loader, make_inputs = MODELS[name]
    model, inputs = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32), make_inputs()
    expected = model(**inputs).logits
    model.to(DEVICE)
    for forward in (model, torch.compile(model, backend="webgpu")):
        torch.webgpu.reset_stats()
        torch.testing.assert_close(forward(**moved(inputs, DEVICE)).logits.cpu(), expected, atol=1e-3, rtol=1e-4)
        assert stat("dispatches") > 0


def test_a_pipeline_takes_the_device():
    def answers(device):
        fill = transformers.pipeline("fill-mask", "google-bert/bert-base-uncased", device=device)
        return [each["token_str"] for each in fill("The capital of France is [MASK].")]

    assert answers(DEVICE) == answers("cpu")
    assert stat("dispatches") > 0

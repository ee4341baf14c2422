"""Files that earlier releases saved open whole.

In old_files, version-1.zip was written by commit 4181495 with transformers 5.16.1, and gguf-1.zip by 50554fa.
They also hold what is expected: that release's draws and tokens, or what PyTorch's CPU gave. Never write one again: add
another for a new release.
"""

import zipfile
from pathlib import Path

import pytest
import torch
import torchwick
import transformers

from tests.support import sparse_models
from tests.support.helpers import DEVICE, assert_same, stat

FOLDER = Path(__file__).parent / "old_files"


def opened(name, archive="version-1.zip", **options):
    with zipfile.ZipFile(FOLDER / archive) as files, files.open(name) as file:
        return torch.load(file, **options)


def draws(generator=None):
    options = {"device": DEVICE, "generator": generator}
    return [
        torch.rand(5, **options),
        torch.randn(7, **options),
        torch.randint(1000, (6,), **options),
        torch.randperm(9, **options),
        torch.empty(20, device=DEVICE).bernoulli_(0.5, generator=generator),
    ]


def test_a_generators_state_goes_on_with_the_same_draws():
    saved = opened("generators.pt")
    torch.webgpu.set_rng_state(saved["state"])
    assert_same(draws(), saved["draws"], 1e-3)
    assert_same(draws(torch.Generator(DEVICE).set_state(saved["own_state"])), saved["own_draws"], 1e-3)


def test_tensors_keep_their_device_and_share_their_memory():
    saved = opened("tensors.pt")
    base, view, *_ = saved["stored"]
    assert {each.device.type for each in saved["stored"]} == {DEVICE}
    assert_same(saved["stored"], saved["expected"], 0)
    base.zero_()
    assert not view.any()


@pytest.mark.parametrize("name", ["dense", "window", "experts", "quantised", "gguf"])
def test_an_optimized_model_goes_on_from_its_cache_on_the_fast_path(name):
    saved = opened(f"{name}.pt", weights_only=False)
    model, text, expected = saved["model"], saved["text"], saved["expected"]
    count = expected.shape[1] - text.shape[1]
    assert_same(model.generate(text, past_key_values=saved["cache"], max_new_tokens=count, do_sample=False), expected)
    assert saved["cache"].get_seq_length() == expected.shape[1] - 1
    assert 0 < stat("dispatches") < 50 * count


@pytest.mark.parametrize("name", ["llama.gguf", "qwen3_5_text.gguf", "gemma3_text.gguf", "deepseek_v2.gguf"])
def test_a_written_gguf_file_gives_the_same_tokens_and_logits(name, tmp_path):
    """DeepSeek-V2's has a key that its model ignored, and that is refused in other programs' files."""
    expected = opened("expected.pt", "gguf-1.zip")[name]
    with zipfile.ZipFile(FOLDER / "gguf-1.zip") as files:
        path = files.extract(name, tmp_path)
    model = torchwick.load(path, torch.float32).cpu()
    assert [torchwick.load_tokenizer(path).encode(expected["text"])] == expected["tokens"].tolist()
    assert_same(model(expected["tokens"]).logits[0, -1], expected["logits"], 1e-4)
    assert (model.generation_config.top_k, model.generation_config.repetition_penalty) == (20, 1.25)


@sparse_models.NEWER
def test_a_cache_with_a_latents_keys_in_full_goes_on():
    """Up to 50554fa, the fast path returned what `expand_kv` gives."""
    reference, model = sparse_models.pair("deepseek-v3", kv_lora_rank=16)
    tokens, options = torch.arange(3, 20)[None], {"max_new_tokens": 6, "do_sample": False}
    stored = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        latents = reference(tokens[:, :-2], use_cache=True).past_key_values.layers
        for number, (layer, latent) in enumerate(zip(reference.model.layers, latents, strict=True)):
            stored.update(*(each.to(DEVICE) for each in layer.self_attn.expand_kv(latent.keys, latent.values)), number)
    reply = model.generate(tokens.to(DEVICE), past_key_values=stored, **options)
    assert reply.tolist() == reference.generate(tokens, **options).tolist()
    assert_same(stored.layers[1].keys[:, :, :15], latents[1].keys, 1e-4)

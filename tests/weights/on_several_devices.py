"""The cases of test_device_map.py, which runs them in a process that has three devices on one adapter."""

import io

import peft
import pytest
import torch
import torchwick
from torchwick._hf import drafts
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT

from tests.support.checkpoints_on_disk import saved, saved_as_gguf
from tests.support.families import IMAGE, IMAGE_END, IMAGE_START, image_inputs, text_model, vision_model
from tests.support.generation import PADDED, PROMPT, assert_same_cache, generate
from tests.support.helpers import DEVICE, assert_same, moved, stat, tiny_model
from tests.support.host_memory import in_host
from tests.support.hybrids import assert_same_state
from tests.support.mtp_heads import add_to_checkpoint, checkpoint_tensors, with_head
from tests.support.quantized_cache import compare as compare_in_8_bits

KEEPING = {"return_dict_in_generate": True}
SIZES = {"vocab_size": 258, "intermediate_size": 96, "head_dim": 32, "num_hidden_layers": 5}
HYBRID = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}


def devices_of(model):
    found = [{each.device.index for each in layer.parameters()} for layer in model.get_decoder().layers]
    assert all(len(each) == 1 for each in found)
    return [each.pop() for each in found]


def spread(source, **options):
    model = torchwick.load(source, torch.float32, device_map="auto", **options)
    assert set(devices_of(model)) - {model.device.index}
    return model


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    reference = tiny_model("Qwen3", **SIZES, tie_word_embeddings=False)
    folder = saved(tmp_path_factory.mktemp("plain"), reference)
    return reference, spread(folder), folder


def test_layers_are_split_and_generate_on_the_fast_path(plain):
    reference, model, _ = plain
    assert devices_of(model) == [0, 1, 1, 2, 2]
    assert all(torch.webgpu.memory_allocated(number) > 10**5 for number in range(3))
    with torch.no_grad():
        assert_same(model(PADDED.to(DEVICE)).logits, reference(PADDED).logits, 1e-4)
    actual, expected = (generate(each, PADDED, **KEEPING) for each in (model, reference))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    cache, longer = actual[CACHE_ARGUMENT], torch.cat([expected.sequences, PADDED[:, -3:]], dim=1)
    assert [layer.keys.device.index for layer in cache.layers] == devices_of(model)
    mask = {"attention_mask": (longer != 0).cummax(1).values.long()}
    expected = generate(reference, longer, **mask, **KEEPING)
    actual = generate(model, longer, **moved(mask, DEVICE), **{CACHE_ARGUMENT: cache})
    assert actual.tolist() == expected.sequences.tolist()
    assert_same_cache(cache, expected[CACHE_ARGUMENT])

    costs = []
    for count in (2, 3):
        torch.webgpu.reset_stats()
        generate(model, PADDED, max_new_tokens=count)
        costs.append(torch.tensor([stat(name) for name in ("readbacks", "dispatches", "bytes_uploaded")]))
    readbacks, dispatches, uploaded = (costs[1] - costs[0]).tolist()
    # The token, and the copies from 0 to 1, from 1 to 2, from 0 to 2 and back.
    assert readbacks == 5
    assert 0 < dispatches < 16 * 5
    assert uploaded < 8192


@pytest.mark.slow
@pytest.mark.parametrize("way", ["gguf", "quantize", "pickle", "adapter"])
def test_each_kind_of_source(plain, way, tmp_path):
    reference, _, source = plain
    if way == "gguf":
        source = saved_as_gguf(tmp_path / "a.gguf", reference, kind="Q4_0")
    elif way == "pickle":
        source = saved(tmp_path, reference)
        (source / "model.safetensors").unlink()
        torch.save(reference.state_dict(), source / "pytorch_model.bin")
    elif way == "adapter":
        config = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "down_proj"])
        peft.get_peft_model(torchwick.load(source), config).save_pretrained(source := tmp_path)
    options = {"quantize": "q8_0"} if way == "quantize" else {}
    alone = torchwick.load(source, torch.float32, **options)
    assert set(devices_of(alone)) == {0}
    assert generate(spread(source, **options)).tolist() == generate(alone).tolist()


def test_each_device_keeps_within_max_memory(plain, capsys):
    reference, _, folder = plain
    before = [torch.webgpu.memory_allocated(number) for number in range(3)]
    with torch.webgpu.device(1):
        model = spread(folder, max_memory=200_000)
    assert "on webgpu:1" in capsys.readouterr().err
    assert model.device.index == 1
    assert all(0 < torch.webgpu.memory_allocated(number) - before[number] <= 200_000 for number in range(3))
    assert {model.get_parameter(name).device.index for name in in_host(model)} == {0, 1, 2}
    assert generate(model).tolist() == generate(reference).tolist()


@pytest.mark.slow
def test_an_8_bit_cache(plain):
    reference, _, folder = plain
    compare_in_8_bits(reference, spread(folder, cache_dtype="q8_0"), torch.randint(1, 211, (1, 9)), max_new_tokens=4)


@pytest.mark.slow
def test_a_hybrid_drafts_with_its_head(tmp_path):
    reference, head = with_head("qwen3.5", **HYBRID)
    model = spread(add_to_checkpoint(saved(tmp_path, reference), checkpoint_tensors(head)))
    expected = generate(reference, **KEEPING)
    for switches in ({}, {"use_mtp": True, "num_assistant_tokens": 3}):
        with drafts.always_the_most():
            actual = generate(model, **KEEPING, **switches)
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert_same_state(actual[CACHE_ARGUMENT], expected[CACHE_ARGUMENT])
    assert 0 < stat("drafts_accepted") < stat("drafts_checked")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "gemma-4", "granite-4", "phi-3"])
def test_other_families(name, tmp_path):
    deeper = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
    reference = text_model(name, **deeper if name == "gemma-4" else {})
    assert generate(spread(saved(tmp_path, reference))).tolist() == generate(reference).tolist()


@pytest.mark.slow
def test_a_prompt_with_an_image(tmp_path):
    reference, prompt = vision_model("qwen3-vl"), torch.tensor([[5, IMAGE_START, *[IMAGE] * 4, IMAGE_END, 9]])
    model, inputs = spread(saved(tmp_path, reference), vision=True), image_inputs("qwen3-vl", prompt)
    assert generate(model, prompt, **moved(inputs, DEVICE)).tolist() == generate(reference, prompt, **inputs).tolist()


@pytest.mark.slow
def test_it_learns_is_saved_and_moves_like_any_model(plain):
    reference, _, folder = plain
    model = spread(folder)
    for each in (model, reference):
        each(PROMPT.to(each.device), labels=PROMPT.to(each.device)).loss.backward()
    assert_same(*([weight.grad for weight in each.parameters()] for each in (model, reference)), 1e-4)
    torch.save(model, file := io.BytesIO())
    again, expected = torch.load(io.BytesIO(file.getvalue()), weights_only=False), generate(reference).tolist()
    assert devices_of(again) == devices_of(model)
    assert generate(again).tolist() == expected
    assert devices_of(torchwick.optimize(again, quantize="q8_0")) == devices_of(model)
    assert generate(again).shape == generate(reference).shape
    assert generate(model.to("webgpu:2")).tolist() == generate(model.cpu()).tolist() == expected

"""A checkpoint gives the model that transformers makes of it, wherever its weights go and however it stores them."""

import json
import logging

import pytest
import safetensors.torch
import torch
import torchwick
import transformers

from tests.support.checkpoints_on_disk import saved
from tests.support.families import TEXT, VISION, text_model, vision_model
from tests.support.helpers import tiny_model
from tests.support.host_memory import in_host
from tests.support.packed import as_fp8, repacked

WAYS = ["whole", "spilled", "quantize", "fp8"]
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}


def small(**overrides):
    return tiny_model("Llama", intermediate_size=96, **overrides)


def both_ways(way, folder, model, settings=None, edit=lambda tensors: None):
    """What `load` and transformers make of a checkpoint with other settings and tensors."""
    for name, store in [("plain", saved), ("fp8", lambda path, model: repacked(path, model, FP8, as_fp8(32)))]:
        file = store(folder / name, model) / "model.safetensors"
        edit(tensors := {name: each.clone() for name, each in safetensors.torch.load_file(file).items()})
        safetensors.torch.save_file(tensors, file, {"format": "pt"})
        config = file.with_name("config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | (settings or {})))
        file.with_name("generation_config.json").unlink()
    options = {"spilled": {"max_memory": 0}, "quantize": {"quantize": "q8_0"}}.get(way, {})
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")
    return lambda: torchwick.load(folder / ("fp8" if way == "fp8" else "plain"), **options), reference


def assert_same_model(model, reference, tolerance=0.0):
    for listing in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        ours, theirs = dict(listing(model)), dict(listing(reference))
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance / 10, check_device=False)
        assert {each.device.type for each in ours.values()} <= {"webgpu"}
    assert model.generation_config.to_diff_dict() == reference.generation_config.to_diff_dict()
    assert not model.training and not hasattr(model.config, "quantization_config")


def tolerance_of(way):
    return 0.07 if way in ("quantize", "fp8") else 0.0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("stored", ["another", "the same", "only that"])
def test_a_stored_output_layer_under_a_config_that_says_tied(way, stored, tmp_path):
    def edit(tensors):
        if stored != "another":
            tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"].clone()
        if stored == "only that":
            del tensors["model.embed_tokens.weight"]

    load, reference = both_ways(way, tmp_path, small(num_hidden_layers=1), {"tie_word_embeddings": True}, edit)
    assert_same_model(model := load(), reference, tolerance_of(way))
    model.tie_weights()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (stored != "another")
    assert way != "spilled" or in_host(model) == {name for name, each in model.named_parameters() if each.dim() > 1}


@pytest.mark.parametrize("way", WAYS)
def test_unused_tensors_are_listed_and_a_config_may_hold_the_generation_settings(way, tmp_path, caplog, monkeypatch):
    load, reference = both_ways(way, tmp_path, small(), {"num_hidden_layers": 1, "repetition_penalty": 1.3})
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    assert_same_model(model := load(), reference, tolerance_of(way))
    assert "model.layers.1.mlp.up_proj.weight" in caplog.text
    assert model.generation_config.repetition_penalty == 1.3


@pytest.mark.parametrize("way", WAYS)
def test_a_missing_or_misshapen_tensor_is_refused(way, tmp_path):
    for cause, edit in [
        (r"lacks 1 .* model\.norm\.weight", lambda tensors: tensors.pop("model.norm.weight")),
        ("its config", lambda tensors: tensors.update({"model.norm.weight": torch.ones(5)})),
        ("its config", lambda tensors: tensors.update({"lm_head.weight": torch.ones(5, 64)})),
    ]:
        file = tmp_path / ("fp8" if way == "fp8" else "plain") / "model.safetensors"
        load, _ = both_ways(way, tmp_path, small(num_hidden_layers=1))
        edit(tensors := {name: each.clone() for name, each in safetensors.torch.load_file(file).items()})
        safetensors.torch.save_file(tensors, file)
        with pytest.raises(OSError, match=cause):
            load()


@pytest.mark.parametrize("way", ["whole", "spilled"])
def test_the_weights_dtype_stands_in_for_the_configs_and_some_modules_stay_in_f32(way, tmp_path):
    load, reference = both_ways(way, tmp_path, text_model("gpt-oss", torch.float16), {"dtype": None})
    assert {each.dtype for each in reference.parameters()} == {torch.float16, torch.float32}
    assert_same_model(load(), reference)


def test_running_out_of_memory_is_not_called_damage(tmp_path, monkeypatch):
    def place(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(torchwick._weights.quantized, "place", place)
    with pytest.raises(torch.OutOfMemoryError, match="does not fit on the device: no room"):
        torchwick.load(saved(tmp_path, small()), quantize="q8_0")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TEXT, *(f"vision {each}" for each in VISION)])
def test_every_family_spills_unchanged(name, tmp_path):
    vision = name.startswith("vision")
    original = vision_model(name.removeprefix("vision ")) if vision else text_model(name)
    reference = type(original).from_pretrained(saved(tmp_path, original, max_shard_size="100KB"), dtype=torch.bfloat16)
    assert_same_model(torchwick.load(tmp_path, torch.bfloat16, vision=vision, max_memory=0), reference)

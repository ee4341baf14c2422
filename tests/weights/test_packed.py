"""Quantised safetensors checkpoints, against what transformers and their own libraries make of them on the CPU."""

import copy

import pytest
import torch
import torchwick
import transformers
from packaging.version import Version

from tests.support.checkpoints_on_disk import saved
from tests.support.families import EXPERTS, vision_model
from tests.support.gguf_files import compare
from tests.support.helpers import assert_same, stat, tiny_model
from tests.support.packed import WIDE, as_fp8, formats_of, repacked, saved_in_mxfp4


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.20"), reason="it cannot expand them on the CPU")
@pytest.mark.usefixtures("gpu_kernels")
@pytest.mark.parametrize(("family", "tile"), [("Qwen3", 128), ("Qwen3Moe", 32)])
def test_block_scaled_fp8(family, tile, tmp_path):
    original = tiny_model(family, **WIDE | {"num_key_value_heads": 4} | (EXPERTS if "Moe" in family else {}))
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [tile, tile]}
    folder = repacked(tmp_path, original, settings, as_fp8(tile))
    expanded = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(tile, tile))
    reference = type(original).from_pretrained(folder, quantization_config=expanded, dtype=torch.float32)
    model = torchwick.load(folder)
    assert stat("bytes_uploaded") < 1.1 * (folder / "model.safetensors").stat().st_size
    assert formats_of(model) == {f"FP8/{tile}"}
    assert_same(list(model.state_dict().values()), list(reference.state_dict().values()), 1e-6)
    compare(model, reference)


def test_a_checkpoint_with_a_tower_gives_its_text_model_or_all_of_it(tmp_path):
    original = vision_model("qwen3.5")
    folder = repacked(tmp_path, original, {"quant_method": "fp8", "weight_block_size": [32, 32]}, as_fp8(32))
    text, whole = torchwick.load(folder), torchwick.load(folder, vision=True)
    assert_same(list(whole.state_dict().values()), list(original.state_dict().values()), 0.05)
    assert_same(list(text.model.state_dict().values()), list(whole.get_decoder().cpu().state_dict().values()), 0)
    assert formats_of(text) == {"FP8/32"}


def test_mxfp4(tmp_path):
    reference, model = saved_in_mxfp4(tmp_path), torchwick.load(tmp_path)
    assert formats_of(model) == {"MXFP4"}
    compare(model, reference)


@pytest.mark.parametrize(
    ("scheme", "block_type"), [("W4A16", "INT4/128"), ("W4A16_ASYM", "INT4/128"), ("FP8_DYNAMIC", "FP8/128")]
)
def test_compressed_tensors(scheme, block_type, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    original = tiny_model("Llama", torch.bfloat16, **WIDE)
    settings = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    reference = copy.deepcopy(original).float()
    quantization.apply_quantization_config(original, settings)
    for name, layer in original.named_modules():
        if hasattr(layer, "weight_scale"):
            rules, groups = (
                layer.quantization_scheme.weights,
                layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1)),
            )
            scale, zero = quantization.utils.calculate_qparams(groups.amin(-1), groups.amax(-1), rules)
            layer.weight_scale.data.copy_(scale)
            layer.weight_zero_point.data.copy_(zero)
            levels = quantization.quantize(layer.weight, layer.weight_scale, layer.weight_zero_point, rules)
            exact = quantization.dequantize(levels.float(), layer.weight_scale.float(), zero.float(), rules)
            reference.get_submodule(name).weight.data = exact
    compressor = library.ModelCompressor.from_pretrained_model(original)
    compressor.compress_model(original)
    compressor.update_config(saved(tmp_path, original))
    model = torchwick.load(tmp_path, torch.float32)
    assert formats_of(model) == {block_type}
    assert_same(list(model.state_dict().values()), list(reference.state_dict().values()), 1e-6)


def without_scales(values):
    return {"weight": values.to(torch.float8_e4m3fn)}


def with_few_scales(values):
    return without_scales(values) | {"weight_scale_inv": torch.ones(1, 1)}


def test_damage_and_a_second_quantisation_are_refused(tmp_path):
    original, settings = tiny_model("Qwen3"), {"quant_method": "fp8", "weight_block_size": [32, 32]}
    for pack, cause in [(without_scales, "without their scales"), (with_few_scales, "q_proj.weight: its scales have")]:
        with pytest.raises(OSError, match=cause):
            torchwick.load(repacked(tmp_path / pack.__name__, original, settings, pack))
    with pytest.raises(OSError, match="already quantised"):
        torchwick.load(repacked(tmp_path / "whole", original, settings, as_fp8(32)), quantize="q4_0")

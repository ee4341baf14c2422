"""The settings and tensors that quantising programs write: each gives the right weights, or is refused by name."""

import json

import pytest
import safetensors.torch
import torch
import torchwick

from tests.support.gptq import GPTQ, gptq, integers, words, written
from tests.support.packed import formats_of

# As GPTQModel 7.7 and transformers write them, with what AutoGPTQ and AutoRound add.
GPTQMODEL = GPTQ | {"method": "gptq", "format": "gptq", "checkpoint_format": "gptq", "pack_dtype": "int32"}
GPTQMODEL |= {"sym": False, "desc_act": False, "lm_head": False, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
DESCRIPTIVE = {"dataset": "c4", "damp_percent": 0.1, "true_sequential": True, "backend": "auto", "batch_size": 1}
DESCRIPTIVE |= {"model_file_base_name": "model", "is_marlin_format": False, "exllama_config": {"version": 1}}
AUTOROUND = {"autoround_version": "0.5.1", "iters": 200, "minmax_lr": 0.005, "enable_minmax_tuning": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
DIVIDING = {"quant_method": "fp8", "bits": 8, "weight_scale_semantics": "inverse", "group_size": -1}


def fp8(tile=(32, 32), dtype=torch.float8_e4m3fn, store=lambda scales: scales, name="weight_scale_inv", **more):
    def pack(shape):
        rows, columns = (torch.arange(size) // (side or size) for size, side in zip(shape, tile, strict=True))
        levels, scales = torch.randn(shape).to(dtype), torch.randint(-6, -2, (rows[-1] + 1, columns[-1] + 1)).exp2()
        parts = {"weight": levels, name: store(scales)} | {name: make(shape[0]) for name, make in more.items()}
        return parts, levels.float() * scales[rows][:, columns]

    return pack


def compressed(bits=4, zeros_as=None):
    def pack(shape):
        levels, zeros, scales, values = integers(shape, bits, 32, zeros_as and 0)
        parts = {"weight_packed": words(levels, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
        return parts | ({"weight_zero_point": (zeros - 2 ** (bits - 1)).to(zeros_as)} if zeros_as else {}), values

    return pack


def tensors_config(form="pack-quantized", outer=None, **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "observer": "minmax"} | weights
    settings = {"quant_method": "compressed-tensors", "version": "0.21.0", "format": form, "transform_config": {}}
    return settings | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}} | (outer or {})


def transformed(location):
    rotation = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
    return tensors_config(outer={"transform_config": {"config_groups": {"R4": rotation}}})


def widest_apart(usual, other):
    return lambda shape: (other if shape[1] == 96 else usual)(shape)


def assert_loads_as(folder, reference, **options):
    model = torchwick.load(folder, **options)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-6, atol=0, check_device=False)
    return model


SECOND = {"format": "gptq_v2", "checkpoint_format": "gptq_v2"}
MX = tensors_config("mxfp8-quantized", type="float", num_bits=8, scale_dtype="torch.uint8")
RIGHT = {
    "descriptive": (GPTQ | DESCRIPTIVE | AUTOROUND, gptq(bias=torch.zeros), {"INT4/32"}),
    "borrows": (GPTQMODEL, gptq(lowest_zero=0), {"INT4/32"}),
    "v2": (GPTQMODEL | SECOND, gptq(less=0, lowest_zero=0), {"INT4/32"}),
    "planar": (GPTQ | {"format": "gptq_p"}, gptq(less=0), {"INT4/32"}),
    **{
        f"words of {dtype}": (GPTQMODEL | {"pack_dtype": str(dtype)[6:]}, gptq(dtype=dtype, lowest_zero=0), {"INT4/32"})
        for dtype in (torch.int8, torch.int16, torch.int64)
    },
    "2 bits": (GPTQMODEL | {"bits": 2}, gptq(2, lowest_zero=0), {"INT4/32"}),
    "8 bits, asymmetric": (GPTQMODEL | {"bits": 8}, gptq(8, lowest_zero=0), set()),
    "a layer's own bits": (
        GPTQMODEL | {"dynamic": {r"+:.*down_proj": {"bits": 8, "group_size": -1}, "-:.*lm_head": {}}},
        widest_apart(gptq(), gptq(8, 96, lowest_zero=None)),
        {"INT4/32", "Q8_0"},
    ),
    "a short last group": (GPTQ | {"group_size": 64}, gptq(group=64, has_index=False), {"INT4/32"}),
    "dividing rows": (DIVIDING, fp8((1, 0), store=lambda scales: 1 / scales[:, 0]), {"FP8/32"}),
    "dividing a tensor": (DIVIDING, fp8((0, 0), store=lambda scales: 1 / scales[0, 0]), {"FP8/32"}),
    "a layer's own tiles": (
        DIVIDING | FP8 | {"dynamic": {".*down_proj": {"weight_block_size": [16, 96]}}},
        widest_apart(fp8(store=torch.reciprocal), fp8((16, 96), store=torch.reciprocal)),
        {"FP8/32"},
    ),
    "exponent bytes": (FP8 | {"scale_fmt": "ue8m0"}, fp8(store=lambda each: (each.log2() + 127).byte()), {"FP8/32"}),
    "e8m0": (FP8 | {"fmt": "e4m3"}, fp8(store=lambda each: each.to(torch.float8_e8m0fnu)), {"FP8/32"}),
    "e5m2": (FP8 | {"format": "float8_e5m2"}, fp8(dtype=torch.float8_e5m2), set()),
    "fnuz": (FP8, fp8(dtype=torch.float8_e4m3fnuz), set()),
    "static activations": (FP8 | {"activation_scheme": "static"}, fp8(input_scale=torch.ones), {"FP8/32"}),
    "mxfp8": (MX, fp8((1, 32), store=lambda each: (each.log2() + 127).byte(), name="weight_scale"), {"FP8/32"}),
    "8-bit integers": (tensors_config(num_bits=8), compressed(8), {"Q8_0"}),
    "unpacked zero points": (tensors_config(symmetric=False), compressed(zeros_as=torch.int8), {"INT4/32"}),
    "a transform of weights alone": (transformed("weight_input"), compressed(), {"INT4/32"}),
}


@pytest.mark.parametrize("case", RIGHT)
def test_weights_are_those_that_the_checkpoint_stands_for(case, tmp_path):
    settings, pack, formats = RIGHT[case]
    assert formats_of(assert_loads_as(tmp_path, written(tmp_path, settings, pack))) == formats


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
REFUSED = {
    "setting rotation": (GPTQMODEL | {"rotation": "hadamard"}, gptq()),
    "setting hadamard_config": (GPTQ | AUTOROUND | {"hadamard_config": {"block_size": 32}}, gptq()),
    "setting adapter": (GPTQMODEL | {"adapter": {"rank": 8}}, gptq()),
    "setting is_marlin_format": (GPTQ | {"is_marlin_format": True}, gptq()),
    "setting permutation": (GPTQ | {"dynamic": {".*": {"permutation": "shuffle"}}}, gptq()),
    "format is bitblas": (GPTQ | {"format": "bitblas"}, gptq()),
    "several formats": (GPTQMODEL | {"format": "gptq_v2"}, gptq()),
    "bits is 3": (GPTQ | {"dynamic": {".*down_proj": {"bits": 3}}}, gptq()),
    "zero points of 0": (GPTQ, gptq(lowest_zero=0)),
    "its scales have shape": (GPTQ | {"group_size": 16}, gptq(has_index=False)),
    r"proj\.bias belongs": (GPTQ, gptq(bias=torch.ones)),
    r"proj\.pre_quant_scale belongs": (GPTQ, gptq(pre_quant_scale=torch.ones)),
    r"proj\.weight_zero_point belongs": (FP8, fp8(weight_zero_point=torch.ones)),
    "version is gemv": (AWQ | {"version": "GEMV"}, gptq()),
    "backend is llm-awq": (AWQ | {"backend": "llm-awq"}, gptq()),
    "qweight has dtype torch.int16": (AWQ, gptq(dtype=torch.int16, has_index=False)),
    "weight_scale_semantics is direct": (FP8 | {"weight_scale_semantics": "direct"}, fp8()),
    "expert_dtype is fp4": (FP8 | {"expert_dtype": "fp4"}, fp8()),
    "weight_scale_inv has dtype torch.int32": (FP8, fp8(store=torch.Tensor.int)),
    "transform_config has R4": (transformed("input"), compressed()),
    "sparse-24": (tensors_config(outer={"sparsity_config": {"format": "sparse-24-bitmask"}}), compressed()),
    "lacks its weight_zero_point": (tensors_config(symmetric=False), compressed()),
    "quantised by modelopt": ({"quant_method": "modelopt"}, fp8(name="weight_scale")),
    r"proj\.weight_scale belongs": (None, fp8(name="weight_scale")),
    "has dtype torch.int8": (None, fp8(dtype=torch.int8)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_be_misread_is_refused_by_name(cause, tmp_path):
    written(tmp_path, *REFUSED[cause])
    with pytest.raises(OSError, match=cause):
        torchwick.load(tmp_path)


def test_scales_of_an_activation_function_are_refused_and_those_of_the_kv_cache_are_not(tmp_path):
    reference, file = written(tmp_path, GPTQ, gptq()), tmp_path / "model.safetensors"
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(tensors | {"model.layers.0.self_attn.k_scale": torch.ones(1)}, file)
    assert_loads_as(tmp_path, reference)
    safetensors.torch.save_file(tensors | {"model.layers.0.mlp.act_fn.scales": torch.ones(96)}, file)
    with pytest.raises(OSError, match=r"act_fn\.scales"):
        torchwick.load(tmp_path)


def test_settings_may_lie_in_a_file_of_their_own(tmp_path):
    reference, file = written(tmp_path, None, gptq(less=0)), tmp_path / "quantize_config.json"
    file.write_text(json.dumps({"bits": 4, "group_size": 32} | SECOND), encoding="utf-8-sig")
    assert_loads_as(tmp_path, reference)
    written(tmp_path, GPTQMODEL, gptq())
    with pytest.raises(OSError, match="disagree on the quantisation's format"):
        torchwick.load(tmp_path)
    file.write_text(json.dumps(GPTQMODEL | {"rotation": "random"}))
    with pytest.raises(OSError, match="setting rotation"):
        torchwick.load(tmp_path)

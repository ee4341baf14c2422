"""The benchmark's random GGUF files, in tiny versions of its shapes."""

import json

import fast_path
import gguf
import models
import pytest
import setups
import torch
import torchwick
import transformers

from tests.support.helpers import DEVICE, stat
from tests.support.llama_tools import needs_llama_cpp, run

SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 512}
WINDOWS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_key_value_heads": 2}
CASES = {
    "qwen2.5-0.5b": ("Q4_K_M", {"Q4_K", "Q6_K"}, TWO_LAYERS),
    "qwen3.6-35b-a3b": (
        "Q4_0",
        {"Q4_0", "Q6_K"},
        TWO_LAYERS
        | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 16, "moe_intermediate_size": 64}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
    "gpt-oss-20b": ("MXFP4", {"MXFP4", "Q8_0"}, WINDOWS | {"num_key_value_heads": 2, "num_local_experts": 8}),
    "gemma-4-26b-a4b": (
        "Q4_0",
        {"Q4_0", "Q6_K"},
        WINDOWS
        | {"num_key_value_heads": 2, "head_dim": 32, "num_experts": 16, "moe_intermediate_size": 64}
        | {"per_layer_config": {1: {"head_dim": 64, "num_key_value_heads": 1}}},
    ),
    "qwen3.8-27b": (
        "IQ2_IQ3",
        {"IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "Q6_K"},
        {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
        | {"num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
}
if "qwen3.8-flash-next" in models.SHAPES and hasattr(transformers.cache_utils, "DynamicCompressedLayer"):
    CASES["qwen3.8-flash-next"] = (
        "Q4_0",
        {"Q4_0", "Q6_K", "F16"},
        CASES["qwen3.6-35b-a3b"][2]
        | {"shared_expert_intermediate_size": 64, "hc_lowrank": 32, "indexer_budget": 8, "eos_token_id": 0}
        | {"ple_layer_ids": [1], "ple_embed_dim": 256, "heads_per_ngram": 2, "ngram_vocab_size_base": 50},
    )
LENGTH = 20

pytestmark = pytest.mark.slow


@pytest.fixture(params=CASES)
def setup(request, monkeypatch, tmp_path):
    quantization, _, sizes = CASES[request.param]
    config = models.SHAPES[request.param]
    monkeypatch.setitem(models.SHAPES, request.param, type(config)(**config.to_dict() | SMALL | sizes))
    for module in (setups, fast_path):
        monkeypatch.setattr(module, "random_tokens", lambda length: models.random_tokens(length) % 511 + 1)
    models.write_gguf(request.param, torch.float32, quantization, tmp_path / "model.gguf")
    return setups.Setup(request.param, torch.float32, quantization, "cpu", tmp_path)


def check_logits(setup):
    with torch.no_grad():
        setups.write_references(setup, (LENGTH,))
    setup.device = DEVICE
    model = torchwick.load(setup.gguf, setup.dtype, **setup.load_options)
    fast_path.checked_decode(setup, model, LENGTH)
    assert stat("dispatches") > 0


def test_a_file_gives_the_logits_of_the_streamed_reference(setup):
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(setup.gguf).tensors}
    assert kinds == {"F32", *CASES[setup.shape][1]}
    check_logits(setup)


def test_the_check_allows_for_an_8_bit_cache(setup):
    setup.dtype, setup.cache_dtype, setup.max_memory = torch.bfloat16, "q8_0", "512KiB"
    check_logits(setup)


@needs_llama_cpp
def test_llama_cpp_runs_a_file(setup):
    if setup.shape == "qwen3.8-flash-next":
        pytest.skip("conda-forge's llama.cpp is older than this model")
    report = run("llama-bench", "-m", setup.gguf, "-p", 16, "-n", 2, "-r", 1, "-t", 1, "-dev", "none", "-o", "json")
    assert [each["avg_ts"] > 0 for each in json.loads(report.stdout)] == [True, True]

"""Each GGUF architecture. A model is written, and then llama.cpp and `load` must both find that model in the file."""

import gguf
import numpy as np
import pytest
import torch
import torchwick
from gguf_files import add_byte_level_tokenizer, random_blocks, write_gguf
from torchwick._extension import native
from torchwick._weights import quantized
from torchwick._weights.gguf.architectures import ARCHITECTURES

from tests.support.families import vision_model
from tests.support.gguf_files import PROMPT, compare
from tests.support.gguf_models import (
    EVERY_MODEL,
    model_named,
    tokenizer,  # noqa: F401 - a fixture.
)
from tests.support.helpers import DEVICE, assert_same
from tests.support.llama_tools import llama_cpp_perplexity, needs_llama_cpp, perplexity, run

# Other rows have all their parts, or nearly.
LIKE_OTHERS = (
    *("smollm3", "olmo2", "glm4", "minimax_m2", "lfm2_moe", "mistral4", "nemotron_h"),
    *("olmo3", "glm4_moe", "granitemoehybrid without experts"),
)


def test_every_row_has_a_model_here():
    assert {row.model_type for row in ARCHITECTURES} == {name.split()[0] for name in EVERY_MODEL}


@needs_llama_cpp
@pytest.mark.parametrize("name", EVERY_MODEL)
@pytest.mark.slow_except(*(name for name in EVERY_MODEL if name not in LIKE_OTHERS))
def test_llama_cpp_and_load_find_the_model_in_its_file(name, tokenizer, tmp_path):
    original, path = model_named(name), tmp_path / "a.gguf"
    torchwick.save_gguf(original, path, tokenizer=tokenizer)
    expected = perplexity(original, path)
    # The tools on the PATH are older than this one. Its file is compared with the converter's.
    if name != "qwen4_exp_text":
        flags = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
        assert llama_cpp_perplexity(path, *flags) == pytest.approx(expected, rel=1e-3)
    model = torchwick.load(path)
    assert type(model) is type(original)
    assert perplexity(model.cpu(), path) == pytest.approx(expected, rel=1e-4)


@needs_llama_cpp
def test_the_text_of_a_model_with_a_tower(tokenizer, tmp_path):
    original, path = vision_model("qwen3-vl", vocab_size=512), tmp_path / "a.gguf"
    torchwick.save_gguf(original, path, tokenizer=tokenizer)
    assert gguf.GGUFReader(path).fields["general.architecture"].contents() == "qwen3vl"
    assert llama_cpp_perplexity(path) == pytest.approx(perplexity(original, path), rel=3e-3)
    assert_same(torchwick.load(path)(PROMPT.to(DEVICE)).logits, original(PROMPT).logits, 1e-4)


def quantised_by_llama_cpp(original, tokenizer, folder, *flags):
    """The model, and its twin on the CPU, which has the same weights expanded."""
    torchwick.save_gguf(original, folder / "plain.gguf", tokenizer=tokenizer)
    run("llama-quantize", *flags[:-1], folder / "plain.gguf", folder / "small.gguf", flags[-1])
    model = torchwick.load(folder / "small.gguf", torch.float32)
    original.load_state_dict(model.state_dict())
    original.generation_config = model.generation_config
    assert perplexity(original, folder / "small.gguf") == pytest.approx(
        llama_cpp_perplexity(folder / "small.gguf"), rel=0.03
    )
    return model, original


def blocks_in(path):
    return {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "flags", "formats"),
    [
        ("gpt_oss", ["MXFP4_MOE"], {"MXFP4", "Q8_0"}),
        ("qwen3_moe", ["--tensor-type", "ffn_up_exps=q5_1", "Q4_0"], {"Q4_0", "Q5_1", "Q8_0"}),
        *((name, ["--pure", "Q8_0"], {"Q8_0"}) for name in ("gemma4_text", "gemma2", "olmo3", "smollm3", "lfm2_moe")),
        *((name, ["--pure", "Q4_0"], {"Q4_0"}) for name in ("glm4", "glm4_moe", "minimax_m2", "granitemoehybrid")),
        *((name, ["--pure", "Q5_1"], {"Q5_1"}) for name in ("nemotron_h", "nemotron_h with experts")),
    ],
)
@pytest.mark.slow_except("gpt_oss-*")
def test_quantised_files_take_the_fast_path_and_are_written_back_as_they_were(
    name, flags, formats, tokenizer, tmp_path, monkeypatch
):
    # Gemma 4's table for all layers then needs two tensors.
    monkeypatch.setattr(quantized, "MOST_ELEMENTS", 150 * 128)
    sizes = {"hidden_size_per_layer_input": 32} if name == "gemma4_text" else {}
    model, reference = quantised_by_llama_cpp(model_named(name, **sizes), tokenizer, tmp_path, *flags)
    assert {*map(native.block_format, model.parameters())} == {None, *formats}
    compare(model, reference)
    torchwick.save_gguf(model, tmp_path / "again.gguf")
    assert blocks_in(tmp_path / "again.gguf") == blocks_in(tmp_path / "small.gguf")

    model.cpu().load_state_dict(reference.state_dict())
    assert_same(model(PROMPT).logits, reference(PROMPT).logits, 1e-4)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["deepseek_v3", "mistral4", "kimi_linear"])
@pytest.mark.slow_except("deepseek_v3")
def test_a_quantised_latent(name, tokenizer, tmp_path):
    model, reference = quantised_by_llama_cpp(model_named(name), tokenizer, tmp_path, "--pure", "Q8_0")
    matrices = {key: each for key, each in model.named_parameters() if key.endswith(("proj", "proj.weight"))}
    assert {key.split(".")[-2] for key, each in matrices.items() if not native.block_format(each)} == {"kv_b_proj"}
    compare(model, reference)


@needs_llama_cpp
def test_nvfp4_with_a_factor_for_each_matrix(tokenizer, tmp_path):
    def pack(writer):
        add_byte_level_tokenizer(writer, tokenizer, "gpt-2")
        for name in [each for each in writer.tensors[0] if each.endswith(("attn_output.weight", "_exps.weight"))]:
            shape = writer.tensors[0].pop(name).shape
            writer.add_tensor(name, random_blocks("NVFP4", shape, 1.0), raw_dtype=gguf.GGMLQuantizationType.NVFP4)
            factors = np.linspace(0.05, 0.3, shape[0] if len(shape) == 3 else 1, dtype="f4")
            writer.add_tensor(name.replace("weight", "scale"), factors)

    original = model_named("qwen3_moe", moe_intermediate_size=64)
    model = torchwick.load(path := write_gguf(tmp_path / "a.gguf", original, adjust=pack), torch.float32)
    assert native.block_format(model.model.layers[0].mlp.experts.gate_up_proj) == "NVFP4/scaled"
    assert perplexity(model, path) == pytest.approx(llama_cpp_perplexity(path), rel=0.02)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_queries_keys_and_values_in_one_tensor(name, tmp_path):
    def fuse(writer):
        tensors = writer.tensors[0]
        for first in [each for each in tensors if ".attn_q." in each]:
            parts = [tensors.pop(first.replace("_q.", f"_{kind}.")).tensor for kind in "qkv"]
            writer.add_tensor(first.replace("_q.", "_qkv."), np.concatenate(parts))

    original = model_named(name, rope_parameters=None)
    model = torchwick.load(write_gguf(tmp_path / "a.gguf", original, adjust=fuse))
    assert_same(list(model.state_dict().values()), list(original.state_dict().values()), 0)

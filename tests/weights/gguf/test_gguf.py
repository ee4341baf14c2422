"""GGUF files of tiny models, against the models that they were written from."""

import struct

import huggingface_hub
import numpy as np
import pytest
import torch
import torchwick
from gguf_files import write_gguf
from torchwick._extension import native

from tests.support.experts import mixture
from tests.support.gguf_files import PROMPT, ROPES, add_ternary, compare
from tests.support.helpers import DEVICE, assert_same, stat, tiny_model
from tests.support.quantized import rounded


def dense(family, **overrides):
    return tiny_model(family, intermediate_size=96, **overrides)


@pytest.mark.parametrize(
    ("family", "kind"), [("Qwen2", "Q8_0"), ("Qwen3", "Q5_1"), ("Qwen3Moe", "Q4_0"), ("Llama", "Q4_1")]
)
def test_weights_stay_quantised_and_give_the_same_logits(tmp_path, family, kind):
    reference = mixture("qwen3") if family == "Qwen3Moe" else dense(family, tie_word_embeddings=family == "Qwen2")
    path = write_gguf(tmp_path / "model.gguf", reference, kind)
    model = torchwick.load(path, torch.float32)
    assert stat("bytes_uploaded") < 1.05 * path.stat().st_size
    assert type(model) is type(reference)
    for name, parameter in reference.named_parameters():
        is_quantised = parameter.dim() > 1 and not name.endswith("mlp.gate.weight")
        assert native.block_format(model.get_parameter(name)) == (kind if is_quantised else None)
        if is_quantised:
            parameter.data = rounded(parameter, kind)
    compare(model, reference)


@pytest.mark.parametrize("rope", ROPES)
def test_rope_scaling(tmp_path, rope):
    parameters = {"rope_type": rope, "rope_theta": 5e5, **ROPES[rope]}
    reference = dense("Llama", rope_parameters=parameters, max_position_embeddings=16384)
    model = torchwick.load(write_gguf(tmp_path / "model.gguf", reference))
    torch.testing.assert_close(model.model.rotary_emb.inv_freq.cpu(), reference.model.rotary_emb.inv_freq)
    assert_same(model(PROMPT.to(DEVICE)).logits, reference(PROMPT).logits, 1e-4)


def test_the_old_key_for_linear_scaling(tmp_path):
    path = write_gguf(
        tmp_path / "a.gguf", dense("Llama"), adjust=lambda writer: writer.add_float32("llama.rope.scale_linear", 4)
    )
    compare(
        torchwick.load(path), dense("Llama", rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0})
    )


@pytest.mark.parametrize(
    ("kind", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16), ("Q8_0", torch.bfloat16)]
)
def test_the_dtype_follows_the_file(tmp_path, kind, dtype):
    reference = dense("Qwen3")
    model = torchwick.load(write_gguf(tmp_path / "model.gguf", reference, kind))
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert_same(model.lm_head.weight, rounded(reference.lm_head.weight, kind).to(dtype))


def test_only_a_plain_file_can_be_quantised(tmp_path):
    model = torchwick.load(write_gguf(tmp_path / "plain.gguf", dense("Llama")), quantize="q4_0")
    assert native.block_format(model.model.layers[0].mlp.up_proj.weight) == "Q4_0"
    with pytest.raises(ValueError, match="already quantised"):
        torchwick.load(write_gguf(tmp_path / "small.gguf", dense("Llama"), "Q8_0"), quantize="q4_0")


def test_a_split_file_opens_from_any_shard_and_needs_them_all(tmp_path):
    reference = dense("Qwen3")
    write_gguf(tmp_path / "modèle [1].gguf", reference, split_max_tensors=9)
    first, second, third = sorted(tmp_path.iterdir())
    for shard in (first, third):
        compare(torchwick.load(shard), reference)
    second.unlink()
    with pytest.raises(OSError, match=r"00002-of-00003\.gguf is missing"):
        torchwick.load(first)


def test_a_repository_and_a_quantisation_name_choose_a_file(tmp_path, monkeypatch):
    """The hub's own cache layout stands in for the hub."""
    commit, repository = "0" * 40, tmp_path / "models--owner--tiny-GGUF"
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    write_gguf(snapshot / "tiny-q8_0.gguf", dense("Llama"), "Q8_0")
    write_gguf(snapshot / "tiny.Q4_0.gguf", dense("Llama"), "Q4_0", split_max_tensors=12)
    (snapshot / "mmproj-Q4_0.gguf").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("Q8_0", "q4_0"):
        assert native.block_format(torchwick.load(f"owner/tiny-GGUF:{name}").lm_head.weight) == name.upper()
    with pytest.raises(OSError, match=r"no Q6_K file.*: tiny-q8_0\.gguf, tiny\.Q4_0\.gguf$"):
        torchwick.load("owner/tiny-GGUF:Q6_K")


def refusal(path):
    with pytest.raises(OSError) as caught:
        torchwick.load(path)
    assert str(path) in str(caught.value)
    assert stat("bytes_uploaded") == 0
    return str(caught.value)


def number_at(place, value):
    return lambda data: data[: place(data)] + struct.pack("<Q", value) + data[place(data) + 8 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>" + data, "not a GGUF file"),
        (lambda data: data[:300], "truncated"),
        (lambda data: data[:-40], "truncated: tensor output.weight"),
        (lambda data: data[:4] + b"\x63\0\0\0" + data[8:], "version 99"),
        (number_at(lambda _: 8, 2**60), "damaged"),
        (number_at(lambda _: 16, 2**60), "damaged"),
        (number_at(lambda _: 24, 2**63), "past its end"),
        (number_at(lambda data: data.index(b"general.tags") + 20, 2**40), "past its end"),
        (number_at(lambda data: data.index(b"token_embd.weight") + 21, 2**62), "tensor token_embd.weight"),
        (number_at(lambda data: data.index(b"output_norm.weight") + 34, 64), "overlap"),
        (number_at(lambda data: data.index(b"output_norm.weight") + 34, 4), "output_norm.weight is damaged"),
    ],
)
def test_damaged_files_are_refused_before_any_upload(tmp_path, damage, cause):
    path = write_gguf(tmp_path / "model.gguf", dense("Llama"), "Q8_0", lambda writer: writer.add_tags(["a", "b"]))
    path.write_bytes(damage(path.read_bytes()))
    assert cause in refusal(path)


@pytest.mark.parametrize(
    ("adjust", "cause"),
    [
        (lambda writer: writer.add_string("general.architecture", "mamba"), "architecture is mamba"),
        (add_ternary, "tensor extra.weight has the block type TQ1_0"),
        (lambda writer: writer.add_tensor("extra.weight", np.zeros(4, "f4")), "tensor extra.weight has no place"),
        (lambda writer: writer.tensors[0].pop("blk.1.ffn_up.weight"), "tensor blk.1.ffn_up.weight is missing"),
        (lambda writer: writer.add_feed_forward_length(128), "tensor blk.0.ffn_gate.weight has shape [96, 64]"),
        (lambda writer: writer.add_block_count(2**31), "block_count is 2147483648"),
        (lambda writer: writer.add_string("llama.embedding_length", "wide"), "embedding_length is of type str"),
        (lambda writer: writer.add_rope_dimension_count(8), "RoPE over part of a head"),
        (lambda writer: writer.add_layer_norm_rms_eps(float("nan")), "layer_norm_rms_epsilon is nan"),
        (lambda writer: writer.add_rope_freq_base(0.0), "freq_base is 0.0"),
        (lambda writer: writer.add_rope_scaling_factor(-2.0), "scaling.factor is -2.0"),
        (lambda writer: writer.add_head_count_kv(3), "share 3 heads of keys"),
        (lambda writer: writer.add_head_count_kv([2, 1]), "for each layer, which is not supported"),
        (lambda writer: writer.add_value_length(8), "different sizes are not supported"),
        (lambda writer: writer.add_eos_token_id(211), "end token 211"),
        (lambda writer: writer.add_float32("general.sampling.top_p", 7.0), "top_p is 7.0"),
        (lambda writer: writer.add_expert_count(4), "lacks llama.expert_used_count"),
        (lambda writer: writer.add_type("adapter"), "only whole models are supported"),
    ],
)
def test_unsupported_contents_are_refused_before_any_upload(tmp_path, adjust, cause):
    assert cause in refusal(write_gguf(tmp_path / "model.gguf", dense("Llama"), adjust=adjust))


def test_a_missing_file_is_named(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.gguf")

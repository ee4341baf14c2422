"""What single rows of the table of architectures take for granted, honour or refuse."""

import re

import pytest
import torch
import torchwick
import transformers
from torchwick._weights import tables
from torchwick._weights.gguf import host_tables, plan_loading
from torchwick._weights.gguf.file import GgufFile

from tests.support.gguf_files import PROMPT
from tests.support.gguf_headers import changed
from tests.support.gguf_models import model_named, tokenizer  # noqa: F401 - a fixture.
from tests.support.helpers import assert_same


@pytest.fixture(scope="module")
def config_with(tokenizer, tmp_path_factory):
    """The config that a model's file gives with these keys of its architecture."""
    folder = tmp_path_factory.mktemp("rows")

    def read(name, keys):
        if not (path := folder / f"{name}.gguf").exists():
            torchwick.save_gguf(model_named(name), path, tokenizer=tokenizer)
        architecture = GgufFile(path).value("general.architecture", str)
        return plan_loading(changed(path, {f"{architecture}.{key}": each for key, each in keys.items()})).model.config

    return read


@pytest.mark.parametrize(
    ("name", "keys", "setting", "value"),
    [
        ("smollm3", {"attention.rope_pattern": [True, False, True, True]}, "no_rope_layers", [1, 0, 1, 1]),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping", 50),
        ("gemma2", {"attention.sliding_window": None}, "sliding_window", 4096),
        ("gemma2", {}, "_attn_implementation", "eager"),
        ("granitemoehybrid", {"rope.scaling.finetuned": True}, "position_embedding_type", "rope"),
        ("nemotron_h", {"attention.layer_norm_rms_epsilon": None}, "layer_norm_epsilon", pytest.approx(1e-3)),
    ],
)
def test_a_key_is_honoured(config_with, name, keys, setting, value):
    assert getattr(config_with(name, keys), setting) == value


def test_mistral_4_has_its_temperature_unless_a_key_gives_another(config_with):
    for stored, scale in {None: 0.1, 0.0: 0.0}.items():
        config = config_with("mistral4", {"attention.temperature_scale": stored})
        assert config.rope_parameters["llama_4_scaling_beta"] == scale


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma2", "attn_logit_softcapping", 0.0),
        ("glm4", "rope.dimension_sections", [2, 1, 1, 0]),
        ("minimax_m2", "expert_gating_func", 1),
        ("minimax_m2", "expert_weights_scale", 2.0),
        ("mistral4", "expert_gating_func", 2),
        ("mistral4", "rope.scaling.factor", None),
        ("kimi_linear", "expert_weights_norm", False),
        ("nemotron_h", "attention.head_count_kv", [1, 2, 0]),
        ("nemotron_h", "attention.layer_norm_epsilon", 0.5),
        ("qwen4_exp_text", "attention.compress_ratios", [0, 0]),
        ("qwen4_exp_text", "ple.layers", [0, 1]),
        ("qwen4_exp_text", "ple.head_offsets", [0, 100]),
        ("qwen4_exp_text", "ple.head_vocab_sizes", [53, 0]),
        ("qwen4_exp_text", "ple.layer_multipliers", [1, 3, 2**63]),
    ],
)
def test_a_key_is_refused_by_name(config_with, name, key, value):
    with pytest.raises(OSError, match=re.escape(key)):
        config_with(name, {key: value})


def test_a_model_type_that_transformers_lacks_is_named(config_with, monkeypatch):
    config_with("smollm3", {})
    monkeypatch.delitem(transformers.CONFIG_MAPPING._mapping, "smollm3")
    with pytest.raises(OSError, match=f"smollm3 model, which transformers {transformers.__version__} lacks"):
        config_with("smollm3", {})


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gemma2", {"tie_word_embeddings": False}, "no output layer but its embedding"),
        ("gemma2", {"attn_logit_softcapping": None}, "without attn_logit_softcapping"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("nemotron_h with experts", {"hybrid_override_pattern": "M-E"}, "both plain MLPs and experts"),
        ("granitemoehybrid", {"layer_types": ["attention"] * 2}, "needs a Mamba layer"),
        ("kimi_linear", {"linear_num_heads": 2}, "linear_num_heads"),
        ("qwen4_exp_text", {"ple_embed_dim": 128}, "ple_embed_dim"),
        ("qwen4_exp_text", {"output_gate_type": "silu"}, "a setting that such a file cannot hold"),
    ],
)
@pytest.mark.slow_except("gemma2-*")
def test_a_model_that_llama_cpp_would_change_is_not_written(name, settings, cause, tokenizer, tmp_path):
    with pytest.raises(ValueError, match=cause):
        torchwick.save_gguf(model_named(name, **settings), tmp_path / "a.gguf", tokenizer=tokenizer)


def test_the_token_that_parts_n_grams_need_not_end_a_reply(tokenizer, tmp_path):
    original = model_named("qwen4_exp_text")
    original.generation_config.eos_token_id = None
    torchwick.save_gguf(original, path := tmp_path / "a.gguf", tokenizer=tokenizer)
    model = plan_loading(GgufFile(path)).model
    assert model.model.layers[0].ple.ple_embedding.eos_token_id == 9
    assert model.generation_config.eos_token_id == [tokenizer.eos_token_id]


@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.slow_except("None")
def test_a_table_on_the_host_is_written_in_pieces_and_stays_there(quantize, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "LARGE", 1)
    monkeypatch.setattr(host_tables, "_PIECE_ELEMENTS", 1000)
    original = model_named("qwen4_exp_text")
    ((path, table),) = tables.large_tables(original).items()
    tables.keep_on_host(original, path, tables.Rows(dict(zip("abc", table.weight.data.chunk(3), strict=True))))
    torchwick.save_gguf(original, tmp_path / "a.gguf", tokenizer=tokenizer, quantize=quantize)
    model = torchwick.load(tmp_path / "a.gguf", torch.float32)
    rows = model.get_submodule(path).rows
    assert rows.block_type == (quantize and quantize.upper())
    assert_same(rows[torch.arange(len(rows))], table.weight.data, 0.01 if quantize else 0)
    if not quantize:
        assert_same(model.cpu()(PROMPT).logits, original(PROMPT).logits, 1e-4)

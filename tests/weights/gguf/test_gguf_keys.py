"""Each key of a GGUF header is honoured, refused by name, or known to change nothing."""

import json
import math
import pickle
import re

import gguf
import numpy as np
import pytest
import torch
import torchwick
from gguf_files import write_gguf
from torchwick._cli.parsers import settings_for
from torchwick._extension import native
from torchwick._weights import gguf as reading
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.writing import add_key

from tests.support.families import text_model
from tests.support.gguf_files import PROMPT
from tests.support.gguf_headers import changed
from tests.support.gguf_models import DELTA, EVERY_MODEL, YARN, model_named
from tests.support.helpers import DEVICE, assert_same, tiny_model
from tests.support.llama_tools import SOURCE, needs_llama_cpps_source, small_tokenizer

KINDS = gguf.TokenType
BYTES = [(f"<0x{n:02X}>", KINDS.BYTE) for n in range(256)]
PIECES = [("<unk>", KINDS.UNKNOWN), ("<s>", KINDS.CONTROL), ("</s>", KINDS.CONTROL), *BYTES, ("\u2581", KINDS.NORMAL)]


@pytest.fixture(scope="module")
def llama():
    return tiny_model("Llama", num_hidden_layers=1, vocab_size=272, max_position_embeddings=256)


@pytest.fixture
def with_keys(llama, tmp_path):
    """A file with SentencePiece's vocabulary, unless the keys say otherwise."""

    def write(keys, tokens=PIECES):
        texts, kinds = zip(*tokens, strict=True)
        own = {"model": "llama", "tokens": texts, "token_type": [*map(int, kinds)], "scores": [0.0] * len(texts)}

        def add(writer):
            for key, value in ({f"tokenizer.ggml.{key}": each for key, each in own.items()} | keys).items():
                add_key(writer, key, list(value) if isinstance(value, tuple) else value)

        return write_gguf(tmp_path / f"{len([*tmp_path.iterdir()])}.gguf", llama, adjust=add)

    return write


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.a_setting_of_next_year", 0),
        ("llama.attention.causal", False),
        ("llama.attention.sliding_window", 8),
        ("llama.attention.temperature_scale", 0.1),
        ("llama.attention.rope_pattern", [False]),
        ("llama.logit_scale", 0.5),
        ("llama.hidden_activation", "relu"),
        ("llama.pooling_type", 4),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.rope.scaling.attn_factor", 1.2),
        ("prism.hadamard.version", 1),
        ("general.sampling.mirostat", 2),
        ("general.sampling.xtc_probability", 0.5),
        ("general.sampling.penalty_last_n", 64),
        ("general.sampling.sequence", "top_k;temperature;penalties"),
        ("tokenizer.ggml.remove_extra_whitespaces", True),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(with_keys, key, value):
    path = with_keys({"general.sampling.penalty_repeat": 1.1, "general.sampling.temp": 0.7, key: value})
    with pytest.raises(OSError, match=f"its {re.escape(key)} is .*not supported"):
        (torchwick.load_tokenizer if key.startswith("tokenizer") else torchwick.load)(path)


def test_a_tensor_of_rope_that_the_architecture_lacks_is_refused(llama, tmp_path):
    name = "rope_factors_long.weight"
    with pytest.raises(OSError, match=name):
        torchwick.load(write_gguf(tmp_path / "a.gguf", llama, adjust=lambda to: to.add_tensor(name, np.ones(8, "f4"))))


def test_the_keys_of_ordinary_files_change_nothing(with_keys):
    """As early converters, Granite's, Google's and llama-quantize write them."""
    own = {"vocab_size": 272, "tensor_data_layout": "Meta AI original pth", "use_parallel_residual": True}
    own |= {"expert_count": 0, "expert_used_count": 0, "attention.head_count_kv": [2], "ssm.conv_kernel": 4}
    own |= {"rope.scaling.type": "none", "rope.scaling.finetuned": True, "rope.scaling.original_context_length": 64}
    own |= {"attention.sliding_window": 256, "attention.causal": True, "pooling_type": 0, "vision.patch_size": 14}
    keys = {f"llama.{key}": value for key, value in own.items()}
    keys |= {"quantize.imatrix.file": "a.dat", "general.sampling.mirostat_tau": 5.0, "someone.else": 1}
    keys |= {"general.sampling.sequence": "penalties;dry;top_k;top_p;temperature", "tokenizer.ggml.clean_spaces": True}
    assert Checkpoint(with_keys(keys)).configs() == Checkpoint(with_keys({})).configs()


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"yarn_attn_factor": 1.7}, {"attention_factor": 1.7}),
        # As DeepSeek-R1-0528-Qwen3-8B has it.
        ({"yarn_attn_factor": 1 / (1 + 0.1 * math.log(4))}, {"attention_factor": 1.0}),
        ({"yarn_truncate": False}, {"truncate": False}),
        ({"yarn_log_multiplier": 1.0}, {"mscale": 1.0, "mscale_all_dim": 1.0}),
    ],
)
def test_yarns_further_settings(with_keys, keys, settings):
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 64, **keys}
    path = with_keys({f"llama.rope.scaling.{key}": value for key, value in keys.items()})
    ours = reading.plan_loading(GgufFile(path)).model.model.rotary_emb
    theirs = tiny_model("Llama", rope_parameters=YARN | settings).model.rotary_emb
    assert_same(ours.inv_freq, theirs.inv_freq)
    assert ours.attention_scaling == pytest.approx(theirs.attention_scaling)
    with pytest.raises(OSError, match="yarn_ext_factor"):
        reading.plan_loading(changed(path, {"llama.rope.scaling.yarn_ext_factor": 0.5}))


def test_a_routers_bias_shows_its_sigmoid(tmp_path):
    torchwick.save_gguf(model_named("deepseek_v3"), path := tmp_path / "a.gguf", tokenizer=small_tokenizer())
    key = "deepseek2.expert_gating_func"
    assert reading.plan_loading(changed(path, {key: None})).model.config.model_type == "deepseek_v3"
    with pytest.raises(OSError, match=key):
        reading.plan_loading(changed(path, {key: 4}))


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_qwen_3_5s_merged_projections_are_its_separate_ones(kind, tmp_path):
    def merge(writer):
        for whole, parts in {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}.items():
            halves = [writer.tensors[0].pop(f"blk.0.{part}.weight") for part in parts.split()]
            rows = np.concatenate([each.tensor for each in halves])
            writer.add_tensor(f"blk.0.{whole}.weight", rows, raw_dtype=halves[0].dtype)

    original = text_model("qwen3.5", **DELTA, intermediate_size=96)
    merged = torchwick.load(write_gguf(tmp_path / "merged.gguf", original, kind, merge), torch.float32)
    apart = torchwick.load(write_gguf(tmp_path / "apart.gguf", original, kind), torch.float32)
    assert [*map(native.block_format, merged.parameters())] == [*map(native.block_format, apart.parameters())]
    assert_same([*merged.cpu().parameters()], [*apart.cpu().parameters()], 0)


def test_suppressed_tokens_are_not_generated(llama, with_keys):
    first, second = llama(PROMPT).logits[0, -1].topk(2).indices.tolist()
    model = torchwick.load(with_keys({"tokenizer.ggml.suppress_tokens": [first, 9999]}))
    assert model.device.type == DEVICE
    assert model.cpu().generate(PROMPT, max_new_tokens=1)[0, -1] == second


def test_an_embedder_keeps_its_end_token_and_its_pooling(with_keys, tmp_path):
    keys = {"add_eos_token": True, "add_sep_token": True, "seperator_token_id": 260, "bos_token_id": 261}
    marks = [("[SEP]", KINDS.CONTROL), ("$a: start", KINDS.CONTROL)]
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"llama.pooling_type": 1}
    tokenizer = torchwick.load_tokenizer(path := with_keys(keys, PIECES + marks))
    a, b = (tokenizer.encode(text, add_special_tokens=False) for text in "ab")
    assert tokenizer.encode("a") == [261, *a, 2]
    assert tokenizer.encode("a", "b") == [261, *a, 2, 260, *b, 2]
    # The page's tokenizer takes this name for the token's text.
    first = json.loads(tokenizer.backend_tokenizer.to_str())["post_processor"]["single"][0]
    assert first["SpecialToken"]["id"] == "$a: start"
    assert Checkpoint(path).configs()[0].pooling_type == "mean"


@pytest.mark.parametrize(
    ("keys", "text", "split"),
    [
        ({}, "a<s>b", "\u2581a<s>\u2581b"),
        ({"tokenizer.ggml.add_space_prefix": False}, "a<s>b", "a<s>b"),
        ({"general.architecture": "gemma3"}, "a b", "a\u2581b"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "a<s>b", "\u2581a<s>b"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "never"}, "a", "a"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "A", "\u2581a"),
        ({"tokenizer.ggml.normalizer.strip_accents": True}, "\xe1", "\u2581a"),
        ({"tokenizer.ggml.normalizer.nfc": True}, "a\u0301", "\u2581\xe1"),
        ({}, "<|end|>\na", "<|end|>\u2581<0x0A>a"),
        ({"general.name": "Phi-3 mini"}, "<|end|>\na<s> a", "<|end|>\u2581a<s>\u2581\u2581a"),
        ({"general.architecture": "phi3"}, "<|end|>\na", "<|end|>\u2581a"),
    ],
)
def test_the_settings_of_sentence_piece(with_keys, keys, text, split):
    # The end of a turn has the wrong type, as in some real files.
    tokens = PIECES + [(each, KINDS.NORMAL) for each in ("a", "b", "\xe1", "<|end|>")]
    tokenizer = pickle.loads(pickle.dumps(torchwick.load_tokenizer(with_keys(keys, tokens))))
    assert "".join(tokenizer.tokenize(text)) == split


@pytest.mark.parametrize(
    ("marks", "ends"),
    [
        ({"</s>": KINDS.CONTROL}, ["</s>"]),
        ({"</s>": KINDS.NORMAL, "<|im_end|>": KINDS.CONTROL}, ["<|im_end|>"]),
        (dict.fromkeys(["</s>", "<turn|>"], KINDS.USER_DEFINED), ["<turn|>"]),
        (dict.fromkeys(["</s>", "<end_of_turn>", "<eos>"], KINDS.USER_DEFINED), ["<end_of_turn>", "<eos>"]),
    ],
)
def test_the_closing_tag_of_html_ends_no_reply(with_keys, marks, ends):
    tokens = [*BYTES, *marks.items()]
    assert [tokens[each][0] for each in Checkpoint(with_keys({}, tokens)).configs()[1].eos_token_id] == ends


def test_named_templates_are_chosen_and_saved(with_keys, tmp_path):
    keys = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "List of tools: {{ tools[0].a }}"}
    tokenizer, chat = torchwick.load_tokenizer(with_keys(keys)), [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "plain"
    assert tokenizer.apply_chat_template(chat, tools=[{"a": "b"}], tokenize=False) == "List of tools: b"
    assert settings_for(tokenizer, None)["tool_call_parser"] == "lfm2"
    tokenizer.save_pretrained(tmp_path / "saved")
    assert type(tokenizer).from_pretrained(tmp_path / "saved").chat_template == tokenizer.chat_template
    with pytest.raises(OSError, match="not a plain name"):
        torchwick.load_tokenizer(with_keys({"tokenizer.chat_template.../../a": "x"}))


# Each was looked up in llama.cpp's loaders. It repeats what the tensors say, or belongs to a part that is absent.
WITHOUT_EFFECT = re.compile(
    r"vocab_size|\w*feed_forward_length|expert_shared_count|leading_dense_block_count|full_attention_interval"
    r"|attention\.(recurrent_layers|layer_norm_epsilon)|ssm\.(conv_kernel|\w+_size|group_count|time_step_rank)"
    r"|rope\.scaling\.(original_context_length|finetuned|yarn_(beta_\w+|truncate|log_multiplier))"
    # The newer key comes first, where a file has both.
    r"|rope\.scale_linear"
    r"|n_deepstack_layers|deepstack_mapping|[\w.]+_token_id|tensor_data_layout|use_parallel_residual"
)
# DeepSeek has one latent for all heads, whose sizes other keys give.
OF_A_LATENT = ["attention.head_count_kv", "attention.key_length", "attention.value_length"]
ALSO_WITHOUT_EFFECT = {
    **dict.fromkeys(("deepseek2", "mistral4"), OF_A_LATENT),
    # These have no RoPE.
    "kimi-linear": [*OF_A_LATENT, "rope.freq_base"],
    **{name: ["rope.dimension_count", "rope.freq_base"] for name in ("nemotron_h", "nemotron_h_moe")},
    # Only pictures need them.
    "glm4moe": ["rope.dimension_sections"],
}


@pytest.mark.slow
@needs_llama_cpps_source
@pytest.mark.parametrize("name", EVERY_MODEL)
def test_no_key_in_llama_cpps_table_is_passed_over(name, tmp_path):
    table = re.findall(r'"\{arch\}\.([^"]+)"', (SOURCE / "gguf-py/gguf/constants.py").read_text())
    table += re.findall(r'"%s\.([^"]+)"', (SOURCE / "src/llama-arch.cpp").read_text())
    assert len(set(table)) > 150
    torchwick.save_gguf(model_named(name), path := tmp_path / "a.gguf", tokenizer=small_tokenizer())
    architecture, plain = GgufFile(path).value("general.architecture", str), Checkpoint(path).configs()[0].to_dict()

    def is_passed_over(key, value):
        try:
            return reading.plan_loading(changed(path, {f"{architecture}.{key}": value})).model.config.to_dict() == plain
        except OSError:
            return False

    passed = {key for key in set(table) if any(is_passed_over(key, value) for value in (7, 7.5))}
    assert {key for key in passed if not WITHOUT_EFFECT.fullmatch(key)} <= {*ALSO_WITHOUT_EFFECT.get(architecture, ())}

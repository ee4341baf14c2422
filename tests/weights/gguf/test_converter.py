"""Tiny checkpoints go through llama.cpp's own converter, and `load` must find the same models in its files."""

import copy
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gguf
import numpy as np
import pytest
import safetensors.torch
import sentencepiece
import tokenizers
import torch
import torchwick
import transformers
from torchwick._extension import native
from torchwick._weights import tables
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.gguf.architectures import ARCHITECTURES, architecture_in
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.header import Header

from tests.support.families import EXPERTS, QWEN_3_5, SHARED_EXPERT, VISION, image_inputs, vision_model
from tests.support.gguf_files import compare
from tests.support.gguf_models import DEEPSEEK, DELTA, EVERY_MODEL, YARN, model_named
from tests.support.helpers import DEVICE, assert_same, tiny_model
from tests.support.llama_tools import SOURCE, TEXT, llama_cpp_perplexity, needs_llama_cpps_source, run, small_tokenizer
from tests.support.mmproj import QWEN_2_VL
from tests.support.mtp_heads import add_to_checkpoint, checkpoint_tensors, head_for

pytestmark = [pytest.mark.slow, needs_llama_cpps_source]

TOKENS = torch.arange(5, 29)[None]
SIZES = {"vocab_size": 512, "max_position_embeddings": 256, "tie_word_embeddings": False}
# The converter takes these for granted.
AS_RELEASED = {
    "gemma3_text": {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    "gpt_oss": {"rope_parameters": YARN | {"truncate": False}},
    "lfm2": {"block_multiple_of": 16},
    "lfm2_moe": {"tie_word_embeddings": True},
}
# What the makers' own configs have, and transformers no longer saves.
RELEASED_CONFIGS = {
    "lfm2": lambda config: {"block_ff_dim": config.intermediate_size},
    "minimax_m2": lambda config: {"rotary_dim": config.head_dim // 2, "scoring_func": "sigmoid"},
    "granitemoehybrid": lambda _: {"layer_types": ["mamba", "attention"]},
    "mistral4": lambda _: {"architectures": ["Mistral3ForConditionalGeneration"]},
    "kimi_linear": lambda config: {
        "linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1], "short_conv_kernel_size": 4}
        | {"head_dim": config.linear_head_dim},
        "moe_router_activation_func": "sigmoid",
    },
}
# Those whose experts the converter can fuse too.
FUSES_EXPERTS = "qwen3_next", "qwen3_5_moe_text", "gemma4_text with experts"
NEMOTRONS_HEAD = {f"layers.{name}": [64] for name in ("0.enorm", "0.hnorm", "1.final_layernorm")}
NEMOTRONS_HEAD["layers.0.eh_proj"] = [64, 128]
MERGED = {
    **{f"hc_{block}_down_inject": [f"hc_{block}_down", f"hc_{block}_inject"] for block in ("attn", "ffn")},
    **{"attn_qkv_gate": ["attn_qkv", "attn_gate"], "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]},
}
TOWERS = {
    "qwen3.5": DELTA,
    "qwen2-vl": {},
    "qwen2.5-vl": {},
    "qwen3-vl": {},
    "qwen4exp": {},
    "qwen3-vl-moe": {},
    "gemma-3": {"query_pre_attn_scalar": 16, **AS_RELEASED["gemma3_text"]},
    "gemma-4": {"hidden_size_per_layer_input": 0},
}


def glm_4_7_flash():
    settings = {name: value for name, value in DEEPSEEK.items() if name != "first_k_dense_replace"}
    model = tiny_model("Glm4MoeLite", **SIZES | settings | {"q_lora_rank": 32, "first_k_dense_replace": 1})
    model.model.layers[1].mlp.gate.e_score_correction_bias += 0.2 * torch.rand(8)
    return model


def glms_head(stored):
    head = {name.removeprefix("model.layers.1."): 0.9 * each for name, each in stored.items() if ".layers.1." in name}
    head |= {f"{part}.weight": torch.rand(64) for part in ("enorm", "hnorm", "shared_head.norm")}
    head |= {"eh_proj.weight": torch.randn(64, 128), "shared_head.head.weight": stored["lm_head.weight"].clone()}
    head["embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
    return {f"model.layers.2.{name}": each for name, each in head.items()}


def qwen_4s_head(width):
    mixer = {"hc_norm": [2 * width], "input_mix_weight_down": [32, 2 * width], "input_mix_weight_up": [2 * width, 32]}
    shapes = {"pre_fc_norm_embedding": [width], "pre_fc_norm_hidden": [2 * width]}
    shapes |= {f"fc_{part}": [width, width] for part in ("embedding", "hidden")}
    return shapes | {f"hyper_connection_mixer.{name}": shape for name, shape in mixer.items()}


def with_tower(name):
    kind, (_, text), *rest = VISION["qwen3-vl"]
    moe = f"{kind}Moe", (f"{kind}MoeText", text | EXPERTS), *rest
    more = QWEN_2_VL | {
        "qwen3-vl-moe": moe,
        "qwen4exp": ("Qwen4Exp", EVERY_MODEL["qwen4_exp_text"], *VISION["qwen3.5"][2:]),
    }
    # The converter takes for granted that Gemma 4 pools three by three patches.
    with (
        mock.patch.dict(VISION, more),
        mock.patch.dict(VISION["gemma-4"][2], pooling_kernel_size=3),
    ):
        model = vision_model(name, vocab_size=512, max_position_embeddings=256, **TOWERS[name])
    if name == "gemma-3":
        # The converter keeps 16 bits of it.
        projection = model.model.multi_modal_projector.mm_input_projection_weight
        projection.data = projection.data.half().float()
    if name == "gemma-4":
        model.lm_head.weight.data = model.get_input_embeddings().weight.data.clone()
    return model


def variants():
    """Each model, with the converter's flags."""
    for name in EVERY_MODEL:
        model = model_named(name, **AS_RELEASED.get(name, {}))
        flags = ["--no-mtp"] if hasattr(model.config, "linear_num_key_heads") else []
        yield name, model, flags
        yield f"{name}, fused", model, [*flags, "--fuse-qkv", *["--fuse-gate-up-exps"] * (name in FUSES_EXPERTS)]
    yield "mistral", tiny_model("Mistral", **SIZES, sliding_window=None), []
    for name, more in {"factor": {"attention_factor": 1.7}, "bands": {"truncate": False, "beta_fast": 8.0}}.items():
        yield f"yarn with its own {name}", model_named("qwen2", rope_parameters=YARN | more), []
    yield "split", model_named("qwen3"), ["--split-max-tensors", "9", "--no-tensor-first-split"]


TEXT_NAMES = [*EVERY_MODEL, *(f"{name}, fused" for name in EVERY_MODEL), "mistral", "glm-4.7-flash", "split"]
TEXT_NAMES += ["yarn with its own factor", "yarn with its own bands", "nemotron_h with its own config"]
TEXT_NAMES += ["nemotron_h with a head", "qwen4exp with a head"]


def tokenizer_for(model):
    if model.config.get_text_config().model_type != "gemma4_text":
        return small_tokenizer(marks=["[gMASK]", "<|user|>", "<|observation|>"])
    tokens = ["<pad>", "<eos>", "<bos>", *(f"<0x{n:02X}>" for n in range(256)), "a", "b", "ab"]
    tokens += [f"<unused{n}>" for n in range(512 - len(tokens))]
    merger = tokenizers.models.BPE({text: n for n, text in enumerate(tokens)}, [("a", "b")], byte_fallback=True)
    backend = tokenizers.Tokenizer(merger)
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def as_released(model_type, tensors):
    """transformers now saves these otherwise than their makers did."""
    if model_type == "qwen3_vl_moe":
        return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}
    if model_type == "kimi_linear":
        return {name.replace("0.block_sparse_moe.", "0.mlp."): each for name, each in tensors.items()}
    if model_type == "gemma3":
        tower = r"vision_tower\.(vision_model\.)?"
        return {re.sub(tower, "vision_tower.vision_model.", name): each for name, each in tensors.items()}
    return {name: each for name, each in tensors.items() if (model_type, name) != ("gemma4", "lm_head.weight")}


def sentence_piece(folder):
    """The converter reads Gemma 2's vocabulary only in this form."""
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": 512, "model_type": "bpe", "byte_fallback": True, "add_dummy_prefix": False}
        options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(input=TEXT, model_writer=file, **options)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()


def save(model, folder):
    model.save_pretrained(folder)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file(as_released(model.config.model_type, tensors), folder / "model.safetensors")
    tokenizer_for(model).save_pretrained(folder)
    if model.config.model_type == "phi3":
        # As Phi-4 has it. The converter otherwise wants a SentencePiece model.
        edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    if model.config.model_type == "gemma2":
        sentence_piece(folder)
    if change := RELEASED_CONFIGS.get(model.config.model_type):
        edit_json(folder / "config.json", **change(model.config))
    return folder


def as_remote_code(folder, without="^$", **changes):
    """The converter then reads the config as it is written, and not as transformers completes it."""
    config = json.loads((path := folder / "config.json").read_text())
    own = {key: value for key, value in config.items() if not re.search(without, key)}
    path.write_text(json.dumps(own | {"model_type": "own", **changes}))


def add_head(folder, layers, others, **config):
    """`layers` names the layers that the head's own are made from, and `others` has the shapes of the rest."""
    stored, head = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for number, start in enumerate(layers):
        own = {name.partition(start)[2]: each for name, each in stored.items() if start in name}
        head |= {f"mtp.layers.{number}.{name}": 0.9 * each for name, each in own.items()}
    add_to_checkpoint(folder, head | {f"mtp.{name}.weight": 0.2 * torch.randn(shape) for name, shape in others.items()})
    edit_json(folder / "config.json", **config)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a case's original, its checkpoint and its GGUF file. One process converts them all."""
    root, cases, jobs = tmp_path_factory.mktemp("converted"), {}, {}

    def add(name, model, *flags):
        folder = root / str(len(cases))
        cases[name] = SimpleNamespace(model=model.requires_grad_(False), folder=save(model, folder / "checkpoint"))
        jobs[name] = [str(folder / "checkpoint"), "--outfile", str(folder / "m.gguf"), "--outtype", "f32", *flags]
        return cases[name].folder

    for name, model, flags in variants():
        folder = add(name, model, *flags)
        if name.startswith("qwen4"):
            as_remote_code(folder, layer_types=["linear_attention", "full_attention"])
    for name, model, flags in [
        ("qwen3.5 with a head", model_named("qwen3_5_text"), []),
        # A block spans two heads of values, which the file has in another order.
        ("qwen3.5 with a head, quantised", model_named("qwen3_5_text"), ["--outtype", "q8_0"]),
        ("qwen3.5-moe with a head", tiny_model("Qwen3_5MoeText", **SIZES | QWEN_3_5 | SHARED_EXPERT), []),
    ]:
        add_to_checkpoint(add(name, model, *flags), checkpoint_tensors(head_for(model)))
    # Their head is their last layer again, which has experts.
    for name, model in {"glm-4.7-flash": glm_4_7_flash(), "glm-4.5": model_named("glm4_moe")}.items():
        edit_json((folder := add(name, model)) / "config.json", num_nextn_predict_layers=1)
        add_to_checkpoint(folder, glms_head(safetensors.torch.load_file(folder / "model.safetensors")))
    # transformers' config gives every Nemotron-H the sizes of experts, and the converter then names them all alike.
    folder = add("nemotron_h with its own config", model_named("nemotron_h"))
    as_remote_code(folder, "expert|^n_group$|topk|block_type", hybrid_override_pattern="M*-", num_hidden_layers=3)
    folder = add("nemotron_h with a head", model_named("nemotron_h with experts"))
    add_head(folder, ["layers.1.", "layers.2."], NEMOTRONS_HEAD, num_nextn_predict_layers=1)
    # Its hidden size is a whole number of any blocks.
    wide = {"hidden_size": 256, "heads_per_ngram": 4}
    for name, sizes, flags in [("qwen4exp with a head", {}, []), ("qwen4exp, quantised", wide, ["--outtype", "q8_0"])]:
        folder = add(name, model := model_named("qwen4_exp_text", **sizes), *flags)
        add_head(folder, ["layers.1."], qwen_4s_head(model.config.hidden_size), mtp_num_hidden_layers=1)
    add("qwen4exp without its blocks", model_named("qwen4_exp_text"), "--no-mtp")
    for name in TOWERS:
        folder = add(f"{name} with a tower", with_tower(name), *["--no-mtp"] * (name == "qwen3.5"))
        if name == "qwen4exp":
            add_head(folder, ["layers.1."], qwen_4s_head(64), mtp_num_hidden_layers=1)
        colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        edit_json(folder / "preprocessor_config.json", **colours, image_seq_length=4)
        target = ["--outfile", str(folder.with_name("mmproj-m.gguf")), "--outtype", "f32", "--mmproj"]
        jobs[f"{name} with a tower: mmproj"] = [str(folder), *target]

    (root / "jobs.json").write_text(json.dumps(jobs))
    driver = Path(__file__).with_name("convert_with_llama_cpp.py")
    errors = json.loads(run(sys.executable, driver, SOURCE, root / "jobs.json").stdout)

    def case(name):
        assert not [error for job, error in errors.items() if job.partition(":")[0] == name]
        return cases[name].model, cases[name].folder, min(cases[name].folder.parent.glob("m[.-]*gguf"))

    return case


def mapping_of(tensor):
    """The line of Linux's table of mappings that covers it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        first, last = (int(each, 16) for each in line.split()[0].split("-"))
        if first <= tensor.data_ptr() < last:
            return line


def logits_of(model, **inputs):
    """At positions from all of the context."""
    inputs = inputs or {"input_ids": TOKENS, "position_ids": 10 * torch.arange(24)[None]}
    with torch.no_grad():
        return model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), use_cache=False).logits


def test_every_architecture_is_among_these(converted):
    names = [*TEXT_NAMES, *(f"{name} with a tower" for name in TOWERS)]
    found = [architecture_in(Header(GgufFile(converted(name)[2]))) for name in names]
    assert [row for row in ARCHITECTURES if row not in found] == []


@pytest.mark.parametrize("name", TEXT_NAMES)
def test_a_converted_model_has_the_originals_logits_and_tokens(converted, name):
    original, folder, path = converted(name)
    model, text = torchwick.load(path, torch.float32).cpu(), "about a License<|user|>"
    assert_same(logits_of(model), logits_of(original), 2e-4)
    # Without RoPE, the logits would not show queries and keys in the wrong order. An adapter would.
    assert_same([model.state_dict()[key] for key in original.state_dict()], [*original.state_dict().values()], 1e-5)
    if name.startswith("gemma2"):
        own = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        assert torchwick.load_tokenizer(path).encode(text) == own.encode(text, add_bos=True)
    elif not name.startswith("gemma4"):
        own = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        assert torchwick.load_tokenizer(path).encode(text) == own.encode(text)


@pytest.mark.parametrize("name", ["qwen3.5 with a head", "qwen3.5 with a head, quantised", "qwen3.5-moe with a head"])
def test_qwen_3_5_keeps_its_weights_and_its_head(converted, name):
    original, folder, path = converted(name)
    is_quantised = name.endswith("quantised")
    assert ("blk.0.attn_qkv_gate.weight" in GgufFile(path).tensors) == ("moe" not in name)
    model = torchwick.load(path, torch.float32)
    heads = Checkpoint(path).head(model), Checkpoint(folder).head(torchwick.load(folder, torch.float32))
    for ours, theirs in ((model, original), heads):
        expected = {key: value.cpu() for key, value in theirs.state_dict().items()}
        # Q8_0's steps are a 127th of a block's largest weight.
        assert_same(
            [ours.state_dict()[key] for key in expected], list(expected.values()), 0.02 if is_quantised else 1e-6
        )
    delta = model.model.layers[0].linear_attn
    formats = {native.block_format(each.weight) for each in (delta.in_proj_qkv, delta.in_proj_z, delta.out_proj)}
    assert formats == {"Q8_0" if is_quantised else None}
    if is_quantised:
        original.load_state_dict(model.state_dict())
        original.generation_config = model.generation_config
        compare(model, original)
        drafted = model.generate(TOKENS.to(DEVICE), max_new_tokens=6, use_mtp=True)
        assert drafted.tolist() == original.generate(TOKENS, max_new_tokens=6).tolist()


@pytest.mark.parametrize(("case", "projection"), [("glm-4.7-flash", "kv_b_proj"), ("glm-4.5", "k_proj")])
def test_glm_keeps_its_head_and_its_ends_of_turns(converted, case, projection, tmp_path):
    _, folder, path = converted(case)
    model, stored = torchwick.load(path, torch.float32), safetensors.torch.load_file(folder / "model.safetensors")
    head = Checkpoint(path).head(model)
    assert_same(head.joiner.eh_proj.weight.data, stored["model.layers.2.eh_proj.weight"], 0)
    for name in (f"self_attn.{projection}.weight", "mlp.gate.e_score_correction_bias"):
        assert_same(head.model.layers[0].state_dict()[name], stored[f"model.layers.2.{name}"], 0)
    ends = torchwick.load_tokenizer(path).convert_ids_to_tokens(model.generation_config.eos_token_id)
    assert ends == ["<|endoftext|>", "<|user|>", "<|observation|>"]
    torchwick.save_gguf(model, again := tmp_path / "again.gguf")
    assert "blk.2.nextn.eh_proj.weight" in GgufFile(again).tensors
    # The tools on the PATH may be too old for a deepseek2 with its head.
    if case == "glm-4.5" and shutil.which("llama-perplexity"):
        assert llama_cpp_perplexity(again) == pytest.approx(llama_cpp_perplexity(path), rel=1e-4)


def test_a_head_that_is_not_read_is_passed_over(converted):
    _, _, path = converted("nemotron_h with a head")
    assert "blk.3.nextn.eh_proj.weight" in GgufFile(path).tensors
    assert Checkpoint(path).head(torchwick.load(path)) is None


@pytest.mark.parametrize("name", ["qwen4exp with a head", "qwen4exp, quantised"])
def test_qwen_4_keeps_its_head_and_leaves_its_table_in_the_file(converted, name, monkeypatch, tmp_path):
    original, folder, path = converted(name)
    kind = "Q8_0" if name.endswith("quantised") else None
    theirs = Checkpoint(folder).head(torchwick.load(folder, torch.float32)).state_dict()
    monkeypatch.setattr(tables, "LARGE", 1)
    model = torchwick.load(path, torch.float32)
    head, rows = Checkpoint(path).head(model), model.model.layers[0].ple.ple_embedding.ngram_embedding.rows
    assert_same(
        [head.state_dict()[key] for key in theirs], [each.cpu() for each in theirs.values()], 0.02 if kind else 1e-6
    )
    mixer = model.model.layers[0].attn_hyper_connection
    assert {native.block_format(each.weight) for each in (head.joiner.h_proj, mixer.block_inject_weight)} == {kind}
    assert rows.block_type == kind
    assert mapping_of(rows.parts["weight"]).endswith(str(path))

    reference, state = copy.deepcopy(original), model.state_dict()
    table = next(key for key in state if "ngram_embedding" in key)
    reference.load_state_dict(state | {table: rows[torch.arange(len(rows))]})
    assert_same(model(TOKENS.to(DEVICE)).logits, reference(TOKENS).logits, 1e-4)

    reference.generation_config = model.generation_config
    expected = reference.generate(TOKENS, max_new_tokens=6).tolist()
    assert model.generate(TOKENS.to(DEVICE), max_new_tokens=6, use_mtp=True).tolist() == expected

    # No tool of llama.cpp's here opens this architecture, so the converter's file shows what is right.
    torchwick.save_gguf(model, tmp_path / "again.gguf")
    ours, theirs = (gguf.GGUFReader(each) for each in (tmp_path / "again.gguf", path))
    for key, field in theirs.fields.items():
        if key.startswith("qwen4exp.") and not re.search("feed_forward_length|recurrent_layers|interval|ratios", key):
            assert (ours.fields[key].types, ours.fields[key].contents()) == (field.types, field.contents()), key
    assert ours.fields["qwen4exp.attention.compress_ratios"].contents() == [0, 4, 4]
    written = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in ours.tensors}
    for tensor in theirs.tensors:
        stem = tensor.name.split(".")[-2] if "." in tensor.name else ""
        parts = [written.pop(tensor.name.replace(stem, part)) for part in MERGED.get(stem, [stem])]
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.allclose(np.concatenate(parts), expected, atol=0.02 * bool(kind) + 1e-6), tensor.name
    assert not written


def test_qwen_4_is_refused_if_the_converter_has_lost_its_size_of_block(converted):
    with pytest.raises(OSError, match=r"attention.compress_ratios is \[0, 0\].*with its MTP head"):
        torchwick.load(converted("qwen4exp without its blocks")[2])


@pytest.mark.parametrize("name", TOWERS)
def test_a_converted_tower_sees_what_the_original_sees(converted, name):
    original, _, path = converted(f"{name} with a tower")
    model = torchwick.load(path, torch.float32, vision=True).cpu()
    assert type(model) is type(original)
    # The tiny vocabulary lacks the marks of a picture.
    for role in ("image", "video", "audio", "vision_start", "vision_end"):
        if hasattr(original.config, f"{role}_token_id"):
            setattr(model.config, f"{role}_token_id", getattr(original.config, f"{role}_token_id"))
    prompt = torch.tensor([[5, 6, 209, 208, 208, 208, 208, 210, 7]])
    inputs = {"input_ids": prompt, **image_inputs(name, prompt)}
    if name == "gemma-4":
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
        inputs |= {"pixel_values": torch.rand(1, 36, 48), "image_position_ids": places}
    assert_same(logits_of(model, **inputs), logits_of(original, **inputs), 2e-4)

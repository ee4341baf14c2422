"""`save_gguf`, and the tokenizers and roundings that it writes, against llama.cpp's tools."""

import copy
import re
import shutil

import gguf
import peft
import pytest
import tokenizers
import torch
import torchwick
import transformers
from safetensors.torch import load_file, save_file
from torchwick._extension import native
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.gguf import vocabulary, writing
from torchwick._weights.gguf.splitting import SPLITTINGS

from tests.support.checkpoints_on_disk import saved
from tests.support.gguf_files import PROMPT
from tests.support.gguf_models import model_named, tokenizer  # noqa: F401 - a fixture.
from tests.support.helpers import DEVICE, assert_same, tiny_model
from tests.support.llama_tools import (
    TEXT,
    llama_cpp_perplexity,
    llama_cpp_tokens,
    needs_llama_cpp,
    perplexity,
    run,
    small_tokenizer,
)
from tests.support.mtp_heads import add_to_checkpoint, checkpoint_tensors, head_for

AWKWARD = "Hello  wörld, it's 12345.67!\n\n\tIT'S We'LL camelCase XMLHttp 你好テスト कि 🙂 a_b /x.\n/y (z) $5  \n"


def logits(model):
    with torch.no_grad():
        return model(PROMPT.to(model.device)).logits.cpu()


@needs_llama_cpp
@pytest.mark.parametrize(("quantize", "for_short_rows"), [("q4_k", "Q5_0"), ("q6_k", "Q8_0")])
def test_k_types_round_as_well_as_llama_quantize(quantize, for_short_rows, tokenizer, tmp_path):
    original = model_named("qwen3", hidden_size=256, num_hidden_layers=1)
    weight = original.model.layers[0].mlp.up_proj.weight.data
    weight.copy_(0.05 * torch.distributions.StudentT(4.0).sample(weight.shape))
    weight[0], weight[1] = 0, weight[1].abs()
    torchwick.save_gguf(original, tmp_path / "plain.gguf", tokenizer=tokenizer)
    run("llama-quantize", tmp_path / "plain.gguf", tmp_path / "theirs.gguf", quantize.upper())
    model = torchwick.optimize(copy.deepcopy(original), quantize=quantize)
    torchwick.save_gguf(model, tmp_path / "ours.gguf", tokenizer=tokenizer)

    def error_in(name, short_type):
        tensors = {each.name: each for each in gguf.GGUFReader(tmp_path / name).tensors}
        up, down = tensors["blk.0.ffn_up.weight"], tensors["blk.0.ffn_down.weight"]
        assert (up.tensor_type.name, down.tensor_type.name) == (quantize.upper(), short_type)
        return (torch.from_numpy(gguf.dequantize(up.data, up.tensor_type)) - weight).square().mean()

    assert error_in("ours.gguf", for_short_rows) < 1.05 * error_in("theirs.gguf", "Q8_0")
    assert logits(torchwick.load(tmp_path / "ours.gguf", torch.float32)).equal(logits(model))


@needs_llama_cpp
@pytest.mark.parametrize("way", ["merged", "not merged", "reopened"])
def test_an_adapter_is_merged_into_the_file(way, tokenizer, tmp_path):
    base = saved(tmp_path / "base", model_named("qwen3", tie_word_embeddings=False), tokenizer)
    settings = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "up_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(torchwick.load(base, quantize="q8_0"), settings)
    expected = logits(model)
    if way == "reopened":
        model.save_pretrained(tmp_path / "adapter")
        model = torchwick.load(tmp_path / "adapter", quantize="q8_0")
    model = model.merge_and_unload() if way == "merged" else model
    torchwick.save_gguf(model, path := tmp_path / "a.gguf")
    again = torchwick.load(path, torch.float32)
    assert_same([logits(again), logits(model)], [expected, expected], 1e-4)
    assert native.block_format(again.model.layers[0].mlp.down_proj.weight) == "Q8_0"
    assert llama_cpp_perplexity(path) == pytest.approx(perplexity(again.cpu(), path), rel=0.02)
    assert torchwick.load_tokenizer(path).chat_template == tokenizer.chat_template


def test_floats_may_be_quantised_on_the_way_and_sampling_settings_are_kept(tokenizer, tmp_path):
    original = model_named("qwen3_5_text", hidden_size=256, linear_value_head_dim=64, num_hidden_layers=2)
    original.generation_config.update(do_sample=True, temperature=0.5, top_k=7, eos_token_id=[0, 9])
    torchwick.save_gguf(original, tmp_path / "a.gguf", tokenizer=tokenizer, quantize="q4_k")
    model = torchwick.load(tmp_path / "a.gguf", torch.float32)
    delta, settings = model.model.layers[0].linear_attn, model.generation_config
    # A long block would span heads that the file orders in another way.
    assert [native.block_format(each.weight) for each in (delta.in_proj_qkv, delta.out_proj)] == ["Q4_K", "Q8_0"]
    assert_same(delta.out_proj.weight, original.model.layers[0].linear_attn.out_proj.weight.detach(), 3e-3)
    assert (settings.do_sample, settings.temperature, settings.top_k, settings.eos_token_id) == (True, 0.5, 7, [0, 9])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_whose_rope_was_rounded_by_a_cast_is_written(dtype, tokenizer, tmp_path):
    original = tiny_model("Qwen2", vocab_size=512, max_position_embeddings=2**17, initializer_range=0.2).to(dtype)
    torchwick.save_gguf(original, tmp_path / "a.gguf", tokenizer=tokenizer)
    model = torchwick.load(tmp_path / "a.gguf", dtype)
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight.cpu(), original.model.layers[0].mlp.up_proj.weight)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("Olmo", {}, "olmo model cannot be written"),
        ("Llama", {"hidden_act": "gelu"}, "a setting that such a file cannot hold"),
        ("Llama", {"mlp_bias": True}, "cannot be written"),
        ("Mistral", {"sliding_window": 64}, "no such sliding window"),
        ("Llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
    ],
)
def test_a_model_that_a_file_cannot_hold_leaves_the_old_one_whole(family, settings, cause, tokenizer, tmp_path):
    (path := tmp_path / "a.gguf").write_text("old")
    with pytest.raises(ValueError, match=cause):
        torchwick.save_gguf(tiny_model(family, vocab_size=512, **settings), path, tokenizer=tokenizer)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_full_disk_and_other_failures_leave_the_old_file_whole(tokenizer, tmp_path, monkeypatch):
    model = model_named("qwen3")
    (path := tmp_path / "a.gguf").write_text("old")
    with pytest.raises(ValueError, match="pass one as `tokenizer`"):
        torchwick.save_gguf(model, path)
    for place, cause in [(tmp_path, "is a folder"), (tmp_path / "absent" / "a.gguf", "does not exist")]:
        with pytest.raises(OSError, match=cause):
            torchwick.save_gguf(model, place, tokenizer=tokenizer)

    def fill_the_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(writing, "_bytes_of", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        torchwick.save_gguf(model, path, tokenizer=tokenizer)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@needs_llama_cpp
# Older builds of llama.cpp take "pixtral" for Llama 3's way.
@pytest.mark.parametrize("name", [name for name in SPLITTINGS if name != "pixtral"])
def test_each_pre_tokenizer_splits_as_llama_cpps(name, tmp_path, monkeypatch):
    """These merges join anything in the text, so every cut shows."""
    uncut = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [AWKWARD[start:end] for start in range(len(AWKWARD)) for end in (start + 2, start + 3)]
    tokenizer, splitting = small_tokenizer(512, pieces, uncut), SPLITTINGS[name]
    tokenizer.backend_tokenizer.pre_tokenizer = splitting.pre_tokenizer()
    tokenizer.backend_tokenizer.model.ignore_merges = splitting.keeps_words
    assert SPLITTINGS[vocabulary._splitting_of(tokenizer, splitting.keeps_words)].patterns == splitting.patterns
    monkeypatch.setattr(vocabulary, "_splitting_of", lambda *_: name)
    torchwick.save_gguf(model_named("qwen3", num_hidden_layers=1), path := tmp_path / "a.gguf", tokenizer=tokenizer)
    # Where case matters, llama.cpp leaves marks out of words, which these models' own tokenizers do not.
    text = AWKWARD.replace("कि", "क") if r"\p{Lu}" in splitting.patterns[0] else AWKWARD
    assert torchwick.load_tokenizer(path).encode(text) == llama_cpp_tokens(path, text)


@needs_llama_cpp
@pytest.mark.parametrize(("name", "is_prefixed"), [("llama", True), ("gemma3_text", False), ("gemma4_text", False)])
def test_sentence_piece_tokenizers(name, is_prefixed, tmp_path):
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXT.read_text().split(), tokenizers.trainers.BpeTrainer(vocab_size=250))
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{n:02X}>" for n in range(256)),
        *sorted(trained.get_vocab(), key=trained.token_to_id),
    ]
    numbers = {token: number for number, token in enumerate(tokens)}
    merges = transformers.tokenization_utils_base.generate_merges(numbers, {each: -n for each, n in numbers.items()})
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges, byte_fallback=True))
    scheme = "first" if is_prefixed else "never"
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    torchwick.save_gguf(model_named(name), path := tmp_path / "a.gguf", tokenizer=original)
    ours, text = torchwick.load_tokenizer(path), AWKWARD + TEXT.read_text()
    assert ours.encode(text) == original.encode(text) == llama_cpp_tokens(path, text)
    assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    assert ours.encode("a</s>b<s> c") == original.encode("a</s>b<s> c")


def test_a_saved_file_generates_as_its_model_did(tokenizer, tmp_path):
    model = torchwick.optimize(model_named("qwen2").bfloat16(), quantize="q4_0")
    torchwick.save_gguf(model, tmp_path / "a.gguf", tokenizer=tokenizer)
    options = {"max_new_tokens": 8, "eos_token_id": None}
    again = torchwick.load(tmp_path / "a.gguf").generate(PROMPT.to(DEVICE), **options)
    assert again.tolist() == model.generate(PROMPT.to(DEVICE), **options).tolist()


@pytest.mark.parametrize(("quantize", "stored"), [(None, "F32"), ("q8_0", "Q8_0")])
def test_a_file_whose_weights_are_not_the_models_is_found_out(quantize, stored, tokenizer, tmp_path, monkeypatch):
    model, write = torchwick.optimize(model_named("qwen3", num_hidden_layers=1), quantize=quantize), writing._write

    def write_and_damage(path, *others):
        write(path, *others)
        tensor = next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "blk.0.ffn_up.weight")
        tensor.data[-1, -1] += 1

    monkeypatch.setattr(writing, "_write", write_and_damage)
    with pytest.raises(ValueError, match=f"tensor blk.0.ffn_up.weight does not read back.*{stored}"):
        torchwick.save_gguf(model, tmp_path / "a.gguf", tokenizer=tokenizer)
    assert not any(tmp_path.iterdir())


def test_a_weight_that_its_blocks_cannot_hold_is_refused(tokenizer, tmp_path):
    model = model_named("qwen3", num_hidden_layers=1)
    model.model.embed_tokens.weight.data[500, 0] = 1e9
    with pytest.raises(ValueError, match=r"token_embd\.weight does not read back"):
        torchwick.save_gguf(model, tmp_path / "a.gguf", tokenizer=tokenizer, quantize="q8_0")


def test_all_templates_end_tokens_and_suppressed_tokens_are_kept_and_so_are_permissions(tmp_path):
    model, own = model_named("qwen3", num_hidden_layers=1), small_tokenizer(marks=["<|im_end|>"])
    own.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}", "rag": "{{ documents }}"}
    own.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    model.generation_config.update(eos_token_id=[0, 1, 20, 21, 22, 23, 24], suppress_tokens=[7, 8])
    (path := tmp_path / "phi3-like.gguf").touch(0o600)
    torchwick.save_gguf(model, path, tokenizer=own)
    assert path.stat().st_mode & 0o777 == 0o600
    written, settings = torchwick.load_tokenizer(path), torchwick.load(path).generation_config
    assert written.chat_template == own.chat_template and written.encode("a b") == own.encode("a b")
    assert (sorted(settings.eos_token_id), settings.suppress_tokens) == ([0, 1, 20, 21, 22, 23, 24], [7, 8])
    assert gguf.GGUFReader(path).fields["tokenizer.chat_templates"].contents() == ["tool_use", "rag"]
    if shutil.which("llama-tokenize"):
        log = run("llama-tokenize", "-m", path, "-p", "a").stderr
        assert sorted(map(int, re.findall(r"EOG token += (\d+)", log))) == sorted(settings.eos_token_id)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eos_token_id": list(range(20, 26))}, r"the end tokens \[20, .* a file holds 5"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size=3"),
        ({"bad_words_ids": [[3, 4]]}, "bad_words_ids"),
        ({"do_sample": True, "typical_p": 0.5}, "typical_p=0.5"),
    ],
)
def test_a_setting_for_replies_that_a_file_cannot_hold_is_refused_by_name(settings, cause, tokenizer, tmp_path):
    model = model_named("qwen3", num_hidden_layers=1)
    model.generation_config.update(**settings)
    with pytest.raises(ValueError, match=cause):
        torchwick.save_gguf(model, tmp_path / "a.gguf", tokenizer=tokenizer)


def test_a_mark_that_swallows_spaces_is_refused_if_the_template_has_any_there(tmp_path):
    model, own = model_named("qwen3", num_hidden_layers=1), small_tokenizer(500)
    own.add_tokens([tokenizers.AddedToken("<turn>", rstrip=True, special=True, normalized=False)])
    own.chat_template = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}"
    with pytest.warns(UserWarning, match="<turn> swallows the spaces"):
        torchwick.save_gguf(model, tmp_path / "a.gguf", tokenizer=own)
    own.chat_template = own.chat_template.replace("<turn>", "<turn>\n")
    with pytest.raises(ValueError, match="would split a chat's prompt in another way"):
        torchwick.save_gguf(model, tmp_path / "a.gguf", tokenizer=own)


def with_stored_head(name, folder, tokenizer):
    original = model_named(name)
    return add_to_checkpoint(saved(folder, original, tokenizer), checkpoint_tensors(head_for(original)))


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("qwen3_5_text", None),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("qwen3_5_moe_text", "q8_0"), ("qwen3_next", None), ("deepseek_v3", None)]
        ),
    ],
)
def test_an_mtp_head_goes_with_its_model(name, quantize, tokenizer, tmp_path):
    folder = with_stored_head(name, tmp_path / "model", tokenizer)
    model = torchwick.load(folder, quantize=quantize)
    expected = Checkpoint(folder).head(model).state_dict()
    # The second file's head comes from the first.
    for path in (tmp_path / "a.gguf", tmp_path / "b.gguf"):
        torchwick.save_gguf(model if quantize else model.cpu(), path)
        model = torchwick.load(path, torch.float32)
        actual = Checkpoint(path).head(model).state_dict()
        assert_same([actual[name].cpu() for name in expected], [each.cpu() for each in expected.values()], 1e-5)
    if name.startswith("qwen3_5") and shutil.which("llama-perplexity"):
        assert llama_cpp_perplexity(path) == pytest.approx(perplexity(model.cpu(), path), rel=0.02)


def test_a_head_that_we_do_not_read_is_named(tokenizer, tmp_path):
    folder = with_stored_head("qwen3", tmp_path / "model", tokenizer)
    for file in folder.glob("*.safetensors"):
        # Nemotron has these in its head's first layer.
        moved = {re.sub(r"^mtp\.(?!layers)", "mtp.layers.0.", name): each for name, each in load_file(file).items()}
        save_file({name: each.clone() for name, each in moved.items()}, file, {"format": "pt"})
    with pytest.warns(UserWarning, match="MTP head is left out.*does not read"):
        torchwick.save_gguf(torchwick.load(folder).cpu(), tmp_path / "a.gguf")


def test_a_head_that_llama_cpp_has_no_place_for_is_named(tokenizer, tmp_path):
    model = torchwick.load(with_stored_head("qwen3", tmp_path / "model", tokenizer))
    with pytest.warns(UserWarning, match="MTP head is left out.*qwen3 file is written without"):
        torchwick.save_gguf(model.cpu(), tmp_path / "a.gguf")

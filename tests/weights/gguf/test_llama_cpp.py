"""A trained model that llama.cpp's own tools quantise, tokenize for and score."""

import sys

import gguf
import peft
import pytest
import requests
import torch
import torchwick
import transformers
from gguf_files import add_byte_level_tokenizer, write_gguf
from torchwick._cli import main
from torchwick._extension import native
from torchwick._hf import drafts

from tests.support.families import text_model
from tests.support.helpers import DEVICE, assert_same, stat, tiny_model
from tests.support.llama_tools import (
    TEXT,
    llama_cpp_perplexity,
    llama_cpp_tokens,
    llama_server,
    needs_llama_cpp,
    perplexity,
    run,
    small_tokenizer,
)
from tests.support.mtp_heads import add_to_gguf, with_head

pytestmark = [pytest.mark.real_checkpoint, needs_llama_cpp]

AWKWARD = "Hello  wörld, it's 12345.67!\n\n\tIT'S 你好 🙂 <|im_end|> a_b  \n"


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint)


@pytest.fixture(scope="module")
def quantised(tmp_path_factory, checkpoint, tokenizer):
    folder, model = tmp_path_factory.mktemp("gguf"), transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    splitting = "smollm" if model.config.model_type == "llama" else "qwen2"
    write_gguf(folder / "f16.gguf", model, "F16", lambda writer: add_byte_level_tokenizer(writer, tokenizer, splitting))
    run("llama-quantize", folder / "f16.gguf", folder / "Q4_K_M.gguf", "Q4_K_M")
    (folder / "f16.gguf").unlink()
    return folder / "Q4_K_M.gguf"


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
@pytest.mark.slow_except("qwen3.5-moe")
def test_hybrids_score_as_in_llama_cpp(name, tmp_path):
    tokenizer = small_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 256, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    original = text_model(name, **sizes, head_dim=32, intermediate_size=128, initializer_range=0.1)
    plain, small = tmp_path / "f32.gguf", tmp_path / "small.gguf"
    write_gguf(plain, original, "F32", lambda writer: add_byte_level_tokenizer(writer, tokenizer, "qwen35"))
    model = torchwick.load(plain)
    assert type(model) is type(original)
    assert_same(list(model.state_dict().values()), list(original.state_dict().values()), 1e-6)
    assert perplexity(model, plain) == pytest.approx(llama_cpp_perplexity(plain), rel=0.003)

    # Here a block spans several heads, and the two parts of Qwen3-Next's projection have different types.
    run("llama-quantize", "--tensor-type", "attn_qkv=q6_k", plain, small, "Q4_K_M")
    model = torchwick.load(small, torch.float32)
    assert perplexity(model, small) == pytest.approx(llama_cpp_perplexity(small), rel=0.03)
    original.load_state_dict(model.state_dict())
    assert perplexity(original, small) == pytest.approx(perplexity(model, small), rel=1e-3)
    expected = original.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6).tolist()
    assert model.generate(torch.tensor([[5, 6, 7]], device=DEVICE), max_new_tokens=6).tolist() == expected
    adapted = peft.get_peft_model(
        torchwick.load(small, torch.float32), peft.LoraConfig(init_lora_weights=False, target_modules="all-linear")
    )
    before = perplexity(adapted, small)
    assert perplexity(adapted.merge_and_unload(), small) == pytest.approx(before, rel=1e-3)

    model.cpu().load_state_dict(original.state_dict())
    assert model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6).tolist() == expected


def test_a_files_head_has_as_many_drafts_accepted_as_in_llama_cpp(tmp_path):
    tokenizer = small_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    original, head = with_head("qwen3.5", **sizes)
    # The server refuses to send a broken character.
    words = [token for token in range(len(tokenizer)) if tokenizer.decode(token).strip().isalpha()]
    original.lm_head.weight.data *= torch.isin(torch.arange(len(tokenizer)), torch.tensor(words))[:, None]

    def add_the_rest(writer):
        add_byte_level_tokenizer(writer, tokenizer, "qwen35")
        add_to_gguf(writer, original, head)

    path, prompt = write_gguf(tmp_path / "a.gguf", original, "F32", add_the_rest), list(range(100, 120))
    drafting = "--spec-type", "draft-mtp", "--spec-draft-n-max", 3, "--spec-draft-p-min", 0
    with llama_server("-m", path, "-c", 256, "-ctk", "f32", "-ctv", "f32", "-fa", "off", *drafting) as address:
        request = {"prompt": prompt, "n_predict": 100, "temperature": 0, "return_tokens": True}
        theirs = requests.post(f"{address}/completion", json=request).json()
    with drafts.always_the_most():
        options = {"max_new_tokens": 100, "use_mtp": True, "num_assistant_tokens": 3}
        ours = torchwick.load(path).generate(torch.tensor([prompt], device=DEVICE), **options)
    assert ours[0, len(prompt) :].tolist() == theirs["tokens"]
    # Its first round comes one step earlier.
    assert 15 < stat("drafts_accepted") == pytest.approx(theirs["timings"]["draft_n_accepted"], abs=2)


@pytest.mark.slow
def test_a_file_from_llama_quantize_scores_as_in_llama_cpp_and_chats(quantised, tokenizer, monkeypatch, capsys):
    model = torchwick.load(quantised, torch.float32)
    assert {"Q4_K", "Q6_K"} < {*map(native.block_format, model.parameters())}
    assert perplexity(model, quantised) == pytest.approx(llama_cpp_perplexity(quantised), rel=0.01)
    assert stat("dispatches") > 0

    question = "What is the capital of France?"
    monkeypatch.setattr(sys, "argv", ["torchwick", "generate", str(quantised), question, "--max-new-tokens", "9"])
    main()
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize("splitting", ["smollm", "gpt-2", "qwen2", "qwen35", "llama-bpe"])
def test_byte_level_tokenizers(tmp_path, tokenizer, splitting):
    model = tiny_model("Llama", vocab_size=len(tokenizer))
    path = write_gguf(tmp_path / "a.gguf", model, "F16", lambda to: add_byte_level_tokenizer(to, tokenizer, splitting))
    ours = torchwick.load_tokenizer(path)
    for text in (AWKWARD, TEXT.read_text()):
        assert ours.encode(text) == llama_cpp_tokens(path, text)
        assert ours.decode(ours.encode(text, add_special_tokens=False)) == text
    messages = [{"role": "user", "content": "Hi"}]
    assert ours.apply_chat_template(messages, tokenize=False) == tokenizer.apply_chat_template(messages, tokenize=False)


def test_sentence_piece_tokenizers(tmp_path, tokenizer):
    words = [word.replace("Ġ", "▁") for word in tokenizer.convert_ids_to_tokens(range(17, 3000))]
    words = [word for word in words if word.replace("▁", "").isascii()]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    kinds = gguf.TokenType

    def add_tokenizer(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_scores([-float(number) for number in range(len(tokens))])
        writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(words)])
        writer.add_bos_token_id(1)

    path = write_gguf(tmp_path / "a.gguf", tiny_model("Llama", vocab_size=len(tokens)), adjust=add_tokenizer)
    ours = torchwick.load_tokenizer(path)
    for text in (AWKWARD, TEXT.read_text()):
        assert ours.encode(text) == llama_cpp_tokens(path, text)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text

"""The vocabularies that come with llama.cpp, against the tokens that it expects of them."""

import unicodedata

import pytest
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.tokenizer import end_tokens, load_tokenizer

from tests.support.gguf_headers import changed
from tests.support.llama_tools import SOURCE, needs_llama_cpps_source

pytestmark = [pytest.mark.slow, needs_llama_cpps_source]

SEPARATOR = "\n__ggml_vocab_test__\n"
ENDS = {
    "baichuan": ["</s>"],
    "gemma-4": ["<eos>", "<turn|>", "<|tool_response>"],
    "gpt-2": ["<|endoftext|>"],
    "llama-bpe": ["<|end_of_text|>", "<|eot_id|>"],
    "llama-spm": ["</s>"],
    "phi-3": ["<|endoftext|>", "<|end|>", "</s>"],
    "qwen2": ["<|endoftext|>", "<|im_end|>"],
    "qwen35": ["<|endoftext|>", "<|im_end|>"],
    "refact": ["<|endoftext|>", "<fim_pad>", "<reponame>"],
    "starcoder": ["<|endoftext|>", "<fim_pad>"],
}


def vocabulary(name):
    return GgufFile(SOURCE / "models" / f"ggml-vocab-{name}.gguf")


def examples(file):
    """Some vocabularies come without any."""
    if not (inputs := file.path.with_suffix(".gguf.inp")).exists():
        return []
    texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    tokens = [[*map(int, line.split())] for line in inputs.with_suffix(".out").read_text().splitlines()]
    return list(zip(texts, tokens, strict=True))


@pytest.mark.parametrize("name", ENDS)
def test_tokens_and_end_tokens(name):
    tokenizer = load_tokenizer(file := vocabulary(name))
    assert tokenizer.convert_ids_to_tokens(end_tokens(file)) == ENDS[name]
    for text, tokens in examples(file):
        assert tokenizer.decode(tokens) == text
        ours, composed = tokenizer.encode(text, add_special_tokens=False), unicodedata.normalize("NFC", text)
        if name.startswith("qwen") and composed != text:
            # Qwen's own tokenizer composes accents, and llama.cpp's does not.
            assert tokenizer.decode(ours) == composed
        else:
            assert ours == tokens


def test_the_others_are_refused_by_their_kind():
    names = {path.stem.removeprefix("ggml-vocab-") for path in (SOURCE / "models").glob("ggml-vocab-*.gguf")}
    assert names > ENDS.keys()
    for name in names - ENDS.keys():
        with pytest.raises(OSError, match=r"its (pre-)?tokenizer is .*; the supported ones are"):
            load_tokenizer(vocabulary(name))


def test_phi_3s_prompt_has_the_tokens_of_its_own_tokenizer():
    tokenizer = load_tokenizer(vocabulary("phi-3"))
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    assert tokenizer.convert_ids_to_tokens(prompt["input_ids"])[-4:] == [
        "<|user|>",
        "\u2581Hi",
        "<|end|>",
        "<|assistant|>",
    ]


def test_smollm_3s_vocabulary_is_llama_3s_without_its_start():
    """The converter names it smaug-bpe. One of these texts has a word that merges alone would not give."""
    file = vocabulary("llama-bpe")
    tokenizer = load_tokenizer(changed(file.path, {"tokenizer.ggml.pre": "smaug-bpe"}))
    for text, tokens in examples(file):
        assert tokenizer.encode(text) == tokens

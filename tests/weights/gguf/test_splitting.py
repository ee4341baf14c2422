"""Each way of cutting text into words, against llama.cpp's tokenizer."""

import pytest
import tokenizers
import torchwick
from gguf_files import add_byte_level_tokenizer, write_gguf
from torchwick._weights import probes
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.splitting import SPLITTINGS

from tests.support.helpers import tiny_model
from tests.support.llama_tools import llama_cpp_tokens, needs_llama_cpp, small_tokenizer

TEXT = "Hello  wörld, it's 12345.67! IT'S a_b /x.\n/y\n\n\t你好world中文abc漢字かな, 你 🙂 (z) привет 1 2\r\n  end  "


@pytest.fixture(scope="module")
def unsplit():
    """Its merges span words, so every cut shows in the tokens."""
    whole = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return small_tokenizer(texts=[TEXT[n : n + 4] for n in range(len(TEXT))], words=whole)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["chatglm-bpe", "dbrx", "kimi-k2", "lfm2", "minimax-m2", "tekken"])
@pytest.mark.slow_except("kimi-k2")
def test_tokens_are_those_of_llama_cpp(name, unsplit, tmp_path):
    model = tiny_model("Llama", vocab_size=len(unsplit))
    path = write_gguf(tmp_path / "a.gguf", model, adjust=lambda to: add_byte_level_tokenizer(to, unsplit, name))
    assert torchwick.load_tokenizer(path).encode(TEXT) == llama_cpp_tokens(path, TEXT)


def test_kimi_cuts_at_capitals_and_keeps_chinese_apart():
    """llama.cpp's own version does not cut at capitals, though the pattern that it cites does."""
    words = SPLITTINGS["kimi-k2"].pre_tokenizer().pre_tokenize_str(text := "camelCase's中文abc.\n/")
    assert [text[slice(*span)] for _, span in words] == ["camel", "Case's", "中文", "abc", ".\n", "/"]


@pytest.mark.parametrize(("name", "written"), [("kimi-k2", "kimi-k2"), ("minimax-m2", "gpt-4o")])
def test_a_tokenizer_is_written_with_its_splitting(name, written, tmp_path):
    tokenizer = small_tokenizer(words=SPLITTINGS[name].pre_tokenizer())
    torchwick.save_gguf(tiny_model("Llama", vocab_size=512), path := tmp_path / "a.gguf", tokenizer=tokenizer)
    assert GgufFile(path).value("tokenizer.ggml.pre", str) == written
    assert torchwick.load_tokenizer(path).encode(probes.TEXT) == tokenizer.encode(probes.TEXT)

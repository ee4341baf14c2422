"""A made-up tokenizer for models with random weights."""

import itertools
from typing import Any

import transformers
from tokenizers.pre_tokenizers import ByteLevel

_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
_END = "<|endoftext|>"


def tokenizer_of_size(count: int) -> Any:
    """Every start parses the tokenizer, so this one has as many tokens and merges as a real one."""
    letters = sorted(ByteLevel.alphabet())
    plain = [letter for letter in letters if letter.isascii() and letter.isalpha()]
    words = ("".join(word) for length in (2, 3, 4) for word in itertools.product(plain, repeat=length))
    merged = list(itertools.islice(words, count - len(letters) - 1))
    vocabulary = {token: number for number, token in enumerate([*letters, *merged, _END])}
    merges = [(word[:-1], word[-1]) for word in merged]
    return transformers.Qwen2Tokenizer(vocab=vocabulary, merges=merges, chat_template=_TEMPLATE, bos_token=_END)

"""Tiny checkpoints with tokenizers, as folders and as GGUF files."""

import gguf
import tokenizers
import torch
import transformers
from gguf_files import write_gguf

from tests.support.helpers import tiny_model

TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }};{% endfor %}"
    "a:{% if enable_thinking is false %}hush{% endif %}"
)
# In the vocabulary of `saved_as_gguf`, a byte's number is its value.
WORD, FIRST_EXTRA = 257, 258


def byte_tokenizer(*specials, template=TEMPLATE, **roles):
    """A token for each byte, so that most characters take several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles)


def saved(folder, model, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (byte_tokenizer() if tokenizer is None else tokenizer).save_pretrained(folder)
    return folder


def saved_as_gguf(path, model, extra=(), kind="F32", adjust=lambda writer: None):
    """With a SentencePiece vocabulary of bytes, a space, the word "ok", and the `extra` pairs of text and type."""
    kinds = gguf.TokenType
    tokens = [
        *((f"<0x{n:02X}>", kinds.BYTE) for n in range(256)),
        ("\u2581", kinds.NORMAL),
        ("ok", kinds.NORMAL),
        *extra,
    ]

    def add_tokenizer(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([text for text, _ in tokens])
        writer.add_token_types([int(kind) for _, kind in tokens])
        writer.add_token_scores([0.0] * len(tokens))
        adjust(writer)

    return write_gguf(path, model, kind, add_tokenizer)


def reciter(script, **overrides):
    """It starts the script after any token that is not in it, and goes on with it after any that is."""
    model = tiny_model("Llama", vocab_size=288, num_hidden_layers=1, **overrides).requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(weight.dim() == 1)
    steps = torch.eye(model.config.hidden_size)
    model.model.embed_tokens.weight[:] = steps[0]
    model.model.embed_tokens.weight[script[:-1]] = steps[1 : len(script)]
    model.lm_head.weight[script] = 9 * steps[: len(script)]
    return model

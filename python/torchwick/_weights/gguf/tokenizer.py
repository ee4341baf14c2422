"""Builds a tokenizer from a GGUF header. transformers' own converters ignore the pre-tokenizer that it names."""

from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers.tokenization_utils_base import generate_merges

from torchwick._end_tokens import find_end_tokens
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.splitting import SPLITTINGS, Splitting

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_KINDS = ("gpt2", "llama", "gemma4")


def _typed_tokens(file: GgufFile) -> list[tuple[str, int]]:
    tokens = file.value("tokenizer.ggml.tokens", list, [])
    kinds = file.value("tokenizer.ggml.token_type", list, [TokenType.NORMAL] * len(tokens))
    if (
        len(kinds) != len(tokens)
        or not all(isinstance(token, str) for token in tokens)
        or not all(isinstance(kind, int) for kind in kinds)
    ):
        raise file.refusal("its list of tokens is damaged")
    return list(zip(tokens, kinds, strict=True))


def end_tokens(file: GgufFile) -> list[int]:
    named = [file.value(f"tokenizer.ggml.{role}_token_id", int, None) for role in ("eos", "eot", "eom")]
    known = find_end_tokens({token: number for number, (token, _) in enumerate(_typed_tokens(file))})
    return list(dict.fromkeys(number for number in named + known if number is not None))


def _listed_merges(file: GgufFile, vocabulary: dict[str, int]) -> Any:
    merges = [tuple(str(merge).split(" ")) for merge in file.value("tokenizer.ggml.merges", list, [])]
    if not all(len(pair) == 2 and all(token in vocabulary for token in (*pair, "".join(pair))) for pair in merges):
        raise file.refusal("its merges do not match its tokens")
    return merges


def _scored_merges(file: GgufFile, vocabulary: dict[str, int]) -> Any:
    scores = file.value("tokenizer.ggml.scores", list)
    if len(scores) <= max(vocabulary.values()) or not isinstance(scores[0], float):
        raise file.refusal("its scores do not match its tokens")
    return generate_merges(vocabulary, {token: scores[number] for token, number in vocabulary.items()})


def _splitting(file: GgufFile) -> Splitting:
    name = file.value("tokenizer.ggml.pre", str, "not named")
    if name not in SPLITTINGS:
        raise file.refusal(f"its pre-tokenizer is {name}; the supported ones are {', '.join(SPLITTINGS)}")
    return SPLITTINGS[name]


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    splitting = _splitting(file)
    merges = _listed_merges(file, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.keeps_words))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    if splitting.composes_accents:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentence_piece(file: GgufFile, vocabulary: dict[str, int], kind: str) -> Tokenizer:
    merges = (_scored_merges if kind == "llama" else _listed_merges)(file, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    prefixed = file.value("tokenizer.ggml.add_space_prefix", bool, kind == "llama")
    prefix: list[Any] = [normalizers.Prepend(SPACE)] if prefixed else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(prefixed), 0)]
    )
    return tokenizer


def load_tokenizer(file: GgufFile) -> Any:
    kind, tokens = file.value("tokenizer.ggml.model", str), _typed_tokens(file)
    if kind not in _KINDS or not tokens:
        supported = ", ".join(_KINDS)
        raise file.refusal(f"its tokenizer is {kind}, with {len(tokens)} tokens; the supported ones are {supported}")
    vocabulary = {token: number for number, (token, _) in enumerate(tokens)}
    tokenizer = _byte_level(file, vocabulary) if kind == "gpt2" else _sentence_piece(file, vocabulary, kind)
    added = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    tokenizer.add_tokens(
        [AddedToken(token, special=added[TokenType(kind)], normalized=False) for token, kind in tokens if kind in added]
    )

    numbers = {role: file.value(f"tokenizer.ggml.{key}_token_id", int, -1) for role, key in ROLES.items()}
    roles = {f"{role}_token": tokens[number][0] for role, number in numbers.items() if 0 <= number < len(tokens)}
    adds_start = file.value("tokenizer.ggml.add_bos_token", bool, kind != "gpt2" or _splitting(file).adds_start)
    if "bos_token" in roles and adds_start:
        start = {"id": "start", "ids": [numbers["bos"]], "tokens": [roles["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", "start $A start $B", [start])
    template = file.value("tokenizer.chat_template", str, None)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **roles)

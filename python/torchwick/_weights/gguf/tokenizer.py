"""Builds a tokenizer from a GGUF header. transformers' own converters ignore the pre-tokenizer that it names."""

from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from transformers.models.qwen3_5 import tokenization_qwen3_5
from transformers.tokenization_utils_base import generate_merges

from torchwick._end_tokens import find_end_tokens
from torchwick._weights.gguf.file import GgufFile

_QWEN = ("qwen2", "deepseek-r1-qwen", "qwen35")
_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3")
_GPT_2 = ("gpt-2", "smollm")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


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


def _byte_level(file: GgufFile, vocabulary: dict[str, int], splitting: str) -> Tokenizer:
    if splitting not in (supported := _QWEN + _LLAMA_3 + _GPT_2):
        raise file.refusal(f"its pre-tokenizer is {splitting}; the supported ones are {', '.join(supported)}")
    merges: Any = [tuple(str(merge).split(" ")) for merge in file.value("tokenizer.ggml.merges", list, [])]
    if not all(len(pair) == 2 and vocabulary.keys() >= {*pair, "".join(pair)} for pair in merges):
        raise file.refusal("its merges do not match its tokens")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting in _LLAMA_3))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting == "smollm" else []
    if splitting not in _GPT_2:
        # Llama 3 splits as Qwen does, but keeps up to three digits together.
        pattern = PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|") if splitting in _LLAMA_3 else PRETOKENIZE_REGEX
        pattern = tokenization_qwen3_5.PRETOKENIZE_REGEX if splitting == "qwen35" else pattern
        steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting in _GPT_2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if splitting in _QWEN:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentence_piece(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    scores = file.value("tokenizer.ggml.scores", list)
    if len(scores) <= max(vocabulary.values()) or not isinstance(scores[0], float):
        raise file.refusal("its scores do not match its tokens")
    merges = generate_merges(vocabulary, {token: scores[number] for token, number in vocabulary.items()})
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    prefixed = file.value("tokenizer.ggml.add_space_prefix", bool, True)
    prefix: list[Any] = [normalizers.Prepend(_SPACE)] if prefixed else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(prefixed), 0)]
    )
    return tokenizer


def load_tokenizer(file: GgufFile) -> Any:
    kind, tokens = file.value("tokenizer.ggml.model", str), _typed_tokens(file)
    if kind not in ("gpt2", "llama") or not tokens:
        raise file.refusal(f"its tokenizer is {kind}, with {len(tokens)} tokens; the supported ones are gpt2 and llama")
    vocabulary = {token: number for number, (token, _) in enumerate(tokens)}
    splitting = file.value("tokenizer.ggml.pre", str, "not named")
    tokenizer = _sentence_piece(file, vocabulary) if kind == "llama" else _byte_level(file, vocabulary, splitting)
    added = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    tokenizer.add_tokens(
        [AddedToken(token, special=added[TokenType(kind)], normalized=False) for token, kind in tokens if kind in added]
    )

    numbers = {role: file.value(f"tokenizer.ggml.{key}_token_id", int, -1) for role, key in _ROLES.items()}
    roles = {f"{role}_token": tokens[number][0] for role, number in numbers.items() if 0 <= number < len(tokens)}
    if "bos_token" in roles and file.value(
        "tokenizer.ggml.add_bos_token", bool, kind == "llama" or splitting in _LLAMA_3
    ):
        start = {"id": "start", "ids": [numbers["bos"]], "tokens": [roles["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", "start $A start $B", [start])
    template = file.value("tokenizer.chat_template", str, None)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **roles)

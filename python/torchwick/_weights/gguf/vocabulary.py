"""Describes a transformers tokenizer in the keys of a GGUF header."""

import json
import re
from typing import Any

from gguf import TokenType

from torchwick._end_tokens import find_end_tokens
from torchwick._weights import probes
from torchwick._weights.gguf.header import Settings
from torchwick._weights.gguf.splitting import SPLITTINGS
from torchwick._weights.gguf.tokenizer import ROLES, SPACE

# llama.cpp ends a reply at a token in any of these roles, and at those that it knows by their text.
_ENDING_ROLES = ("eot", "eom", "fim_pad", "fim_sep", "fim_rep")
_PHI_3 = re.compile("(phi)-?(3)", re.IGNORECASE)


def _typed_tokens(tokenizer: Any, described: dict[str, Any], count: int) -> Settings:
    """An embedding may have more rows than there are tokens."""
    texts = {number: text for text, number in tokenizer.get_vocab().items()}
    added = {each["id"]: each["special"] for each in described["added_tokens"]}

    def type_of(number: int) -> TokenType:
        if number not in texts:
            return TokenType.UNUSED
        if number in added:
            return TokenType.CONTROL if added[number] else TokenType.USER_DEFINED
        return TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", texts[number]) else TokenType.NORMAL

    return {
        "tokens": [texts.get(number, f"[PAD{number}]") for number in range(count)],
        "token_type": [int(type_of(number)) for number in range(count)],
    }


def _splitting_of(tokenizer: Any, keeps_words: bool) -> str:
    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(probes.TEXT)] if pre_tokenizer else []

    own = words(tokenizer.backend_tokenizer.pre_tokenizer)
    names = [name for name, splitting in SPLITTINGS.items() if words(splitting.pre_tokenizer()) == own]
    if not names:
        raise ValueError("this tokenizer cannot be written as GGUF: it splits words in none of the known ways")
    return next((name for name in names if SPLITTINGS[name].keeps_words == keeps_words), names[0])


def _merging(tokenizer: Any, described: dict[str, Any], tokens: list[str], architecture: str) -> Settings:
    merger = described["model"]
    if merger["type"] != "BPE":
        raise ValueError(f"a {merger['type']} tokenizer cannot be written as GGUF")
    merges = {"merges": [" ".join(pair) for pair in merger["merges"]]} if merger["merges"] else {}
    if not merger["byte_fallback"]:
        return {"model": "gpt2", "pre": _splitting_of(tokenizer, merger["ignore_merges"]), **merges}
    if architecture == "gemma4":
        return {"model": "gemma4", "add_space_prefix": False, **merges}
    # SentencePiece merges the pair whose token has the best score.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merger["merges"])))}
    scores = [-float(ranks.get(token, len(merger["merges"]))) for token in tokens]
    is_prefixed = tokenizer.tokenize("a")[0].startswith(SPACE)
    keys: Settings = {"model": "llama", "scores": scores, "add_space_prefix": is_prefixed}
    scheme = (described["pre_tokenizer"] or {}).get("prepend_scheme")
    return keys | ({"metaspace.prepend_scheme": scheme} if scheme else {})


def _end_keys(tokenizer: Any, generation_config: Any) -> Settings:
    ends, known = generation_config.eos_token_id, find_end_tokens(tokenizer.get_added_vocab())
    listed = dict.fromkeys([ends] if isinstance(ends, int) else ends or [])
    others = [int(each) for each in listed if each != tokenizer.eos_token_id]
    unknown = [each for each in others if each not in known]
    if len(unknown) > len(_ENDING_ROLES):
        raise ValueError(
            f"this model cannot be written as GGUF: it has the end tokens {unknown} beside the tokenizer's and those "
            f"that llama.cpp knows, and a file holds {len(_ENDING_ROLES)}; shorten `generation_config.eos_token_id`"
        )
    # The last three roles are meant for completing code, so they are used only when they must be.
    named = others if len(others) <= 2 else unknown
    return {f"{role}_token_id": number for role, number in zip(_ENDING_ROLES, named, strict=False)}


def _suppressed_tokens(model: Any) -> list[int]:
    """transformers passes over those outside the vocabulary."""
    tokens, count = model.generation_config.suppress_tokens or (), model.config.get_text_config().vocab_size
    return [int(token) for token in tokens if 0 <= token < count]


def _role_keys(tokenizer: Any) -> Settings:
    numbers = {key: getattr(tokenizer, f"{role}_token_id") for role, key in ROLES.items()}
    keys = {f"{key}_token_id": number for key, number in numbers.items() if number is not None}
    framed = tokenizer.encode("a")
    return keys | {"add_bos_token": framed[0] == numbers["bos"], "add_eos_token": framed[-1] == numbers["eos"]}


def _template_keys(templates: str | dict[str, str] | None) -> Settings:
    named: Settings = dict(templates) if isinstance(templates, dict) else {"default": templates}
    default = named.pop("default", None)
    keys: Settings = {f"tokenizer.chat_template.{name}": template for name, template in named.items()}
    keys |= {"tokenizer.chat_templates": list(named)} if named else {}
    return keys | ({"tokenizer.chat_template": default} if default else {})


def name_for(stem: str, tokenizer: Any) -> str:
    """If a model's name has "phi3" in it, llama.cpp lets its marks swallow the spaces after them, as Phi-3's do."""
    swallows = {token.content: token.rstrip for token in tokenizer.added_tokens_decoder.values()}
    if swallows.get("</s>") and swallows.keys() >= {"<unk>", "<s>", "<|endoftext|>"}:
        return stem if _PHI_3.search(stem) else f"{stem} (Phi-3)"
    return _PHI_3.sub(r"\1 \2", stem)


def tokenizer_keys(tokenizer: Any, model: Any, architecture: str) -> Settings:
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    keys = _typed_tokens(tokenizer, described, model.config.get_text_config().vocab_size)
    keys |= _merging(tokenizer, described, keys["tokens"], architecture)
    keys |= _role_keys(tokenizer) | _end_keys(tokenizer, model.generation_config)
    normalizer = tokenizer.backend_tokenizer.normalizer
    keys["normalizer.nfc"] = bool(normalizer) and normalizer.normalize_str("e\N{COMBINING ACUTE ACCENT}").endswith("é")
    if suppressed := _suppressed_tokens(model):
        keys["suppress_tokens"] = suppressed
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _template_keys(tokenizer.chat_template)

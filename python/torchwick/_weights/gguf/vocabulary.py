"""Describes a transformers tokenizer in the keys of a GGUF header."""

import json
import re
from typing import Any

from gguf import TokenType

from torchwick._weights.gguf.header import Settings
from torchwick._weights.gguf.splitting import SPLITTINGS
from torchwick._weights.gguf.text_model import TextModel
from torchwick._weights.gguf.tokenizer import ROLES, SPACE

# No two ways of splitting agree on it.
PROBE = "Hello  wörld, it's 12345.67! IT'S camelCase a_b /x.\n/y\n\n\t你好 कि 🙂 (z) 1 2\n  end"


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
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(PROBE)] if pre_tokenizer else []

    own = words(tokenizer.backend_tokenizer.pre_tokenizer)
    names = [name for name, splitting in SPLITTINGS.items() if words(splitting.pre_tokenizer()) == own]
    if not names:
        raise ValueError("this tokenizer cannot be written as GGUF: it splits words in none of the known ways")
    return next((name for name in names if SPLITTINGS[name].keeps_words == keeps_words), names[0])


def _merging(tokenizer: Any, merger: dict[str, Any], tokens: list[str], architecture: str) -> Settings:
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
    return {"model": "llama", "scores": scores, "add_space_prefix": tokenizer.tokenize("a")[0].startswith(SPACE)}


def tokenizer_keys(tokenizer: Any, text: TextModel, architecture: str) -> Settings:
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
        raise ValueError("a GGUF file needs the model's tokenizer; pass one as `tokenizer`")
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    keys = _typed_tokens(tokenizer, described, text.config.vocab_size)
    keys |= _merging(tokenizer, described["model"], keys["tokens"], architecture)

    numbers = {key: getattr(tokenizer, f"{role}_token_id") for role, key in ROLES.items()}
    ends = text.model.generation_config.eos_token_id
    other_ends = [each for each in ([ends] if isinstance(ends, int) else ends or []) if each != numbers["eos"]]
    numbers |= dict(zip(("eot", "eom"), other_ends, strict=False))
    keys |= {f"{key}_token_id": number for key, number in numbers.items() if number is not None}
    keys["add_bos_token"] = tokenizer.encode("a")[0] == numbers["bos"]

    templates = tokenizer.chat_template
    template = templates.get("default") if isinstance(templates, dict) else templates
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return named | ({"tokenizer.chat_template": template} if template else {})

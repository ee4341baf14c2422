"""How a byte-level tokenizer cuts text into words before it merges. A GGUF header gives only a name for that."""

from typing import Any, NamedTuple

from tokenizers import Regex, pre_tokenizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as _QWEN
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as _QWEN_3_5


class Splitting(NamedTuple):
    # Applied in turn.
    patterns: tuple[str, ...]
    # Whether a word that is a token stays whole, whatever the merges say.
    keeps_words: bool = False
    # Whether a text starts with its own token, unless the header says otherwise.
    adds_start: bool = False
    composes_accents: bool = False

    def pre_tokenizer(self) -> Any:
        steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Llama 3 splits as Qwen does, but keeps up to three digits together.
_LLAMA_3 = _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_DEEPSEEK_3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"


def _by_case(ending: str, digits: str, after_signs: str = r"\r\n/", unless: str = "") -> str:
    """A capital after a small letter starts a new word. `unless` looks ahead for letters that belong in no word."""
    large, small = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    if unless:
        large, small = f"(?:{unless}{large})", f"(?:{unless}{small})"
    lead = r"[^\r\n\p{L}\p{N}]?"
    words = [f"{lead}{large}*{small}+{ending}", f"{lead}{large}+{small}*{ending}"]
    return "|".join([*words, digits, rf" ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*", _SPACES])


_KIMI = r"\p{Han}+|" + _by_case(_CONTRACTION, r"\p{N}{1,3}", r"\r\n", r"(?!\p{Han})")

SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "qwen2 deepseek-r1-qwen": Splitting((_QWEN,), composes_accents=True),
        "qwen35": Splitting((_QWEN_3_5,), composes_accents=True),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": Splitting((_LLAMA_3,), keeps_words=True, adds_start=True),
        "dbrx chatglm-bpe": Splitting((_LLAMA_3,)),
        # llama.cpp merges the words of smaug-bpe, which is Llama 3's vocabulary. SmolLM3's own tokenizer keeps them.
        "glm4 smaug-bpe": Splitting((_LLAMA_3,), keeps_words=True),
        "gpt-2 granite-docling": Splitting((_GPT_2,)),
        "smollm refact starcoder": Splitting((r"\p{N}", _GPT_2)),
        "tekken pixtral": Splitting((_by_case("", r"\p{N}"),), keeps_words=True, adds_start=True),
        "gpt-4o minimax-m2": Splitting((_by_case(_CONTRACTION, r"\p{N}{1,3}"),)),
        "kimi-k2": Splitting((_KIMI,), keeps_words=True),
        "deepseek-v3": Splitting(_DEEPSEEK_3),
    }.items()
    for name in names.split()
}

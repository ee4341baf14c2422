"""Builds a tokenizer from a GGUF header. transformers' own converters ignore the pre-tokenizer that it names."""

import functools
import json
import re
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges

from torchwick._end_tokens import find_end_tokens
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.splitting import SPLITTINGS, Splitting

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_KINDS = ("gpt2", "llama", "gemma4")
_USUAL_ROLES = {"unknown": (0, "<unk>"), "bos": (1, "<s>"), "eos": (2, "</s>")}
_CLOSING_TAG = "</s>", TokenType.NORMAL
_PREFIX_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"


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


def token_for(file: GgufFile, role: str) -> int | None:
    """By llama.cpp's name for the role. Early files leave SentencePiece's own three unnamed."""
    number: int | None = file.value(f"tokenizer.ggml.{role}_token_id", int, None)
    if number is None and role in _USUAL_ROLES and file.value("tokenizer.ggml.model", str, None) == "llama":
        usual, text = _USUAL_ROLES[role]
        return usual if file.value("tokenizer.ggml.tokens", list, [])[usual : usual + 1] == [text] else None
    return number


def _token_list(file: GgufFile, key: str) -> list[int]:
    numbers: list[int] = file.value(f"tokenizer.ggml.{key}", list, [])
    if not all(isinstance(number, int) for number in numbers):
        raise file.unsupported(f"tokenizer.ggml.{key}")
    return numbers


def _ends_by_text(tokens: list[tuple[str, int]]) -> list[int]:
    """Some files give these the type of plain text by mistake. But such a `</s>` is HTML, as in Qwen's."""
    return find_end_tokens({text: n for n, (text, kind) in enumerate(tokens) if (text, kind) != _CLOSING_TAG})


def end_tokens(file: GgufFile) -> list[int]:
    named = [token_for(file, role) for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")]
    numbers = [*named, *_token_list(file, "eos_token_ids"), *_ends_by_text(_typed_tokens(file))]
    return list(dict.fromkeys(number for number in numbers if number is not None))


def suppressed_tokens(file: GgufFile, vocabulary: int) -> list[int]:
    """Those that must never be generated."""
    return [number for number in _token_list(file, "suppress_tokens") if 0 <= number < vocabulary]


def _listed_merges(file: GgufFile, vocabulary: dict[str, int]) -> Any:
    merges = [tuple(str(merge).split(" ")) for merge in file.value("tokenizer.ggml.merges", list, [])]
    if not all(len(pair) == 2 and all(token in vocabulary for token in (*pair, "".join(pair))) for pair in merges):
        raise file.refusal("its merges do not match its tokens")
    return merges


def _scored_merges(file: GgufFile, vocabulary: dict[str, int]) -> Any:
    scores = file.value("tokenizer.ggml.scores", list)
    if len(scores) <= max(vocabulary.values()) or not isinstance(scores[0], (int, float)):
        raise file.refusal("its scores do not match its tokens")
    return generate_merges(vocabulary, {token: scores[number] for token, number in vocabulary.items()})


def _splitting(file: GgufFile) -> Splitting:
    name = file.value("tokenizer.ggml.pre", str, "not named")
    if name not in SPLITTINGS:
        raise file.refusal(f"its pre-tokenizer is {name}; the supported ones are {', '.join(SPLITTINGS)}")
    return SPLITTINGS[name]


def _normalizers(file: GgufFile, composes_accents: bool) -> list[Any]:
    file.expect("tokenizer.ggml.remove_extra_whitespaces", [False])
    file.expect("tokenizer.ggml.precompiled_charsmap", [])
    steps: list[Any] = []
    if file.value("tokenizer.ggml.normalizer.nfc", bool, composes_accents):
        steps.append(normalizers.NFC())
    if file.value("tokenizer.ggml.normalizer.strip_accents", bool, False):
        steps += [normalizers.NFD(), normalizers.StripAccents()]
    if file.value("tokenizer.ggml.normalizer.lowercase", bool, False):
        steps.append(normalizers.Lowercase())
    return steps


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    """`add_space_prefix` has no part in this kind, as in llama.cpp."""
    file.expect(_PREFIX_SCHEME, ["never"])
    splitting = _splitting(file)
    merges = _listed_merges(file, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.keeps_words))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    if steps := _normalizers(file, splitting.composes_accents):
        tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def _sentence_piece(file: GgufFile, vocabulary: dict[str, int], kind: str) -> Tokenizer:
    merges = (_scored_merges if kind == "llama" else _listed_merges)(file, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    file.expect(_PREFIX_SCHEME, ["never", "first", "always"])
    scheme = file.value(_PREFIX_SCHEME, str, None)
    # No Gemma has the prefix, and Google's own files do not say so.
    is_usual = kind == "llama" and not file.value("general.architecture", str).startswith("gemma")
    prefixed = scheme != "never" and file.value("tokenizer.ggml.add_space_prefix", bool, is_usual or bool(scheme))
    steps = _normalizers(file, composes_accents=False)
    if prefixed and scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    elif prefixed:
        steps.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(prefixed), 0)]
    )
    return tokenizer


def _marks_swallow_spaces(file: GgufFile, vocabulary: dict[str, int]) -> bool:
    """Phi-3's do, and no key says so. llama.cpp goes by the name alone, which misses Phi-3.5 and most fine-tunes."""
    is_named = re.search("phi-?3", file.value("general.name", str, ""), re.IGNORECASE)
    is_phi_3 = is_named or (file.value("general.architecture", str) == "phi3" and "<|end|>" in vocabulary)
    return bool(is_phi_3) and file.value("tokenizer.ggml.model", str) == "llama"


def _marks(tokens: list[tuple[str, int]], swallow_spaces: bool) -> list[AddedToken]:
    """The tokens that are found in a text before the rest of it is split."""
    ends, marks = set(_ends_by_text(tokens)), []
    for number, (text, kind) in enumerate(tokens):
        is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or (kind == TokenType.NORMAL and number in ends)
        if is_special or kind == TokenType.USER_DEFINED:
            swallows = swallow_spaces and text not in ("<unk>", "<s>", "<|endoftext|>")
            marks.append(AddedToken(text, special=is_special, normalized=False, rstrip=swallows))
    return marks


def _framing(file: GgufFile, tokens: list[tuple[str, int]], adds_start: bool) -> Any:
    """Puts the start and end tokens around a text, or around each of a pair. None if there are none to put."""
    added: dict[str, Any] = {}
    for flag, role in {"bos": "bos", "eos": "eos", "sep": "seperator"}.items():  # That is llama.cpp's spelling.
        number = token_for(file, role)
        is_added = file.value(f"tokenizer.ggml.add_{flag}_token", bool, flag == "bos" and adds_start)
        if is_added and number is not None and 0 <= number < len(tokens):
            added[flag] = {"id": tokens[number][0], "ids": [number], "tokens": [tokens[number][0]]}
    if not added:
        return None

    def template(*parts: str) -> list[Any]:
        texts: dict[str, Any] = {part: {"Sequence": {"id": part, "type_id": 0}} for part in "AB"}
        pieces = texts | {flag: {"SpecialToken": {"id": each["id"], "type_id": 0}} for flag, each in added.items()}
        return [pieces[part] for part in parts if part in pieces]

    # The page's tokenizer takes an `id` for the token's text, and the constructor's syntax cannot hold every text.
    described = {
        "type": "TemplateProcessing",
        "single": template("bos", "A", "eos"),
        "pair": template("bos", "A", "eos", "sep" if "sep" in added else "bos", "B", "eos"),
        "special_tokens": {each["id"]: each for each in added.values()},
    }
    empty = json.loads(Tokenizer(models.BPE()).to_str())
    return Tokenizer.from_str(json.dumps(empty | {"post_processor": described})).post_processor


def _chat_templates(file: GgufFile) -> str | dict[str, str] | None:
    """transformers picks the one named `tool_use` when it is given tools."""
    key = "tokenizer.chat_template"
    default: str | None = file.value(key, str, None)
    named = {name: file.value(f"{key}.{name}", str) for name in file.keys_under(key)}
    # The names become those of files when the tokenizer is saved.
    if odd := [name for name in named if not re.fullmatch(r"\w[\w .-]*", name)]:
        raise file.refusal(f"it has a chat template named {odd[0]!r}, which is not a plain name")
    return (({} if default is None else {"default": default}) | named) if named else default


def _tokenize(tokenizer: Any, text: str, pair: Any = None, add_special_tokens: bool = False, **options: Any) -> Any:
    """transformers' own gives a mark together with the spaces that it swallowed, which is no token's text."""
    numbers = tokenizer.encode(text, pair, add_special_tokens=add_special_tokens, **options)
    return tokenizer.convert_ids_to_tokens(numbers)


def load_tokenizer(file: GgufFile) -> Any:
    kind, tokens = file.value("tokenizer.ggml.model", str), _typed_tokens(file)
    if kind not in _KINDS or not tokens:
        supported = ", ".join(_KINDS)
        raise file.refusal(f"its tokenizer is {kind}, with {len(tokens)} tokens; the supported ones are {supported}")
    vocabulary = {token: number for number, (token, _) in enumerate(tokens)}
    tokenizer = _byte_level(file, vocabulary) if kind == "gpt2" else _sentence_piece(file, vocabulary, kind)
    tokenizer.add_tokens(_marks(tokens, swallows := _marks_swallow_spaces(file, vocabulary)))
    if framing := _framing(file, tokens, adds_start=kind != "gpt2" or _splitting(file).adds_start):
        tokenizer.post_processor = framing
    numbers = {role: token_for(file, key) for role, key in ROLES.items()}
    roles = {f"{role}_token": tokens[n][0] for role, n in numbers.items() if n is not None and 0 <= n < len(tokens)}
    templates = _chat_templates(file)
    whole: Any = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=templates, **roles)
    if swallows:
        # A subclass would put its name into saved folders, which other programs could then not open.
        whole.tokenize = functools.partial(_tokenize, whole)
    return whole

"""The tokens that end a reply, by their text. Checkpoints often name only one of theirs."""

from collections.abc import Mapping
from typing import Any

_ENDS_OF_TEXT = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "[EOS]",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
_ENDS_OF_TURN = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    *("<|eot|>", "[e~[", "<|ifm|im_end|>"),
)
# A model that completes code writes these after the end of a file.
_ENDS_OF_FILE = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<|file_sep|>", "<reponame>")
# A token means something else in a vocabulary that has all of one of these sets.
_NOT_AN_END = {
    # It only closes a part of a reply.
    "<|end|>": ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"}),
    # Gemma has tokens for HTML's tags.
    "</s>": ({"<eos>", "<end_of_turn>"}, {"<turn|>"}, {"<|tool_response>"}),
}


def find_end_tokens(vocabulary: Mapping[str, int]) -> list[int]:
    found = [text for text in (*_ENDS_OF_TURN, *_ENDS_OF_TEXT, *_ENDS_OF_FILE) if text in vocabulary]
    return [vocabulary[text] for text in found if not any(each <= set(found) for each in _NOT_AN_END.get(text, ()))]


def end_tokens_of(model: Any, tokenizer: Any) -> list[int]:
    """Fine-tunes often leave the end of a turn out of their generation config. There may be no tokenizer."""
    named = [model.generation_config.eos_token_id, getattr(tokenizer, "eos_token_id", None)]
    numbers = [number for each in named if each is not None for number in ([each] if isinstance(each, int) else each)]
    return list(dict.fromkeys(numbers + find_end_tokens({} if tokenizer is None else tokenizer.get_added_vocab())))

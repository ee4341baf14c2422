"""The marks between which models think."""

import re

# gpt-oss ends its thought as it ends any part of a reply.
_MARKS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<|channel|>analysis": "<|end|>",
    "<seed:think>": "</seed:think>",
}
LONGEST_MARK = max(map(len, _MARKS))
_ANY_MARK = re.compile("|".join(map(re.escape, [*_MARKS, *_MARKS.values()])))


def is_thinking(text: str, was_thinking: bool = False) -> bool:
    """At the end of this text, which has its special tokens."""
    found = _ANY_MARK.findall(text)
    return found[-1] in _MARKS if found else was_thinking


def opens_a_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(tuple(_MARKS))

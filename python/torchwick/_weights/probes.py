"""Texts and conversations on which a written tokenizer must agree with the model's own."""

import time
from typing import Any

# No two ways of splitting words agree on it.
TEXT = "Hello  wörld, it's 12345.67! IT'S camelCase a_b /x.\n/y\n\n\t你好 कि 🙂 (z) 1 2\n  end"

Messages = list[dict[str, Any]]


def conversation(*contents: str, system: str | None = None) -> Messages:
    turns = [{"role": ("user", "assistant")[number % 2], "content": each} for number, each in enumerate(contents)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


TEXTS = (TEXT, " x = f(a[0]) + 3.14;\r\n    return 'Ünïcödé', \"привет\" مرحبا ٣٤ 한국어 e\u0301 ")
CONVERSATIONS = (
    conversation("Hello"),
    conversation('\n  Is <b>1 & 2</b> "it"? It\'s 😀\n', "  Yes:\n\n    code\n", "Why?", system=" Be brief. "),
    conversation("Hi", "<think>\nHm.\n</think>\n\n  So.", "And?", "\nDone. ", "Bye"),
)


def _filled(tokenizer: Any, messages: Messages) -> str | None:
    try:
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    except Exception:  # A template is a program, and may raise anything.
        return None


def _prompt_for(tokenizer: Any, messages: Messages) -> str | None:
    """None if the template refuses them. One that was written for images may take only contents that are lists."""
    if "Hello" not in (_filled(tokenizer, conversation("Hello")) or ""):
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return _filled(tokenizer, messages)


def prompts_for(messages: Messages, *tokenizers: Any) -> tuple[int, list[str | None]]:
    """A template may print the time. So these are all made within one second, which comes first, since the epoch."""
    for _ in range(10):
        second, prompts = int(time.time()), [_prompt_for(tokenizer, messages) for tokenizer in tokenizers]
        if second == int(time.time()):
            break
    return second, prompts

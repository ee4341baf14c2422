"""Turns a conversation into tokens, through the model's chat template."""

import contextlib
import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

from _torchwick_startup.chat.pictures import Eyes, Picture, as_parts


def shared_length(one: list[int], other: list[int]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((count for count, (old, new) in enumerate(pairs) if old != new), len(pairs))


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    pictures: tuple[Picture, ...] = ()


@dataclass
class Prompt:
    tokens: list[int]
    # Each picture, with the range of tokens from its first to its last.
    pictures: list[tuple[Picture, range]] = field(default_factory=list)
    # All that the processor gave, if there are pictures.
    processed: dict[str, Any] = field(default_factory=dict)
    # The next prompt is likely to start with so many of the tokens.
    lasting: int = 0

    def pictures_in(self, start: int, end: int) -> list[Picture]:
        return [picture for picture, place in self.pictures if start <= place.start < end]

    def before_any_picture_at(self, cut: int) -> int:
        """A picture is read whole, or not at all."""
        return next((place.start for _, place in self.pictures if cut in place), cut)


class Prompter:
    def __init__(self, tokenizer: Any, system: str | None, think: bool | None) -> None:
        self.eyes: Eyes | None = None
        self._tokenizer, self.system, self.think = tokenizer, system, think

    def _render(self, messages: list[Message], think: bool | None) -> str:
        has_pictures = self.eyes is not None and any(message.pictures for message in messages)
        owner = self.eyes.processor if self.eyes and has_pictures else self._tokenizer
        options: dict[str, Any] = {"add_generation_prompt": True, "tokenize": False}
        if think is not None:
            options["enable_thinking"] = think

        in_parts = has_pictures or self._takes_only_parts
        turns = [
            {
                "role": each.role,
                "content": as_parts(each.text, [p.image for p in each.pictures]) if in_parts else each.text,
            }
            for each in messages
        ]
        try:
            return str(owner.apply_chat_template(turns, **options))
        except TypeError:
            # Some templates loop over the tools without a test, and others take an empty list for tools.
            return str(owner.apply_chat_template(turns, tools=[], **options))

    @functools.cached_property
    def _takes_only_parts(self) -> bool:
        """A template that was written for images may pass over a message that is plain text."""

        def shows(content: Any) -> bool:
            with contextlib.suppress(Exception):
                return "Hello" in self._tokenizer.apply_chat_template(
                    [{"role": "user", "content": content}], tokenize=False
                )
            return False

        return not shows("Hello") and shows(as_parts("Hello", []))

    def text_of(self, messages: list[Message], think: bool | None) -> str:
        system = [] if self.system is None else [Message("system", self.system)]
        try:
            return self._render(system + messages, think)
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the model's chat template refuses this conversation: {error}") from None

    def of_messages(self, messages: list[Message]) -> Prompt:
        pictures = [picture for each in messages for picture in each.pictures]
        return self.of_text(self.text_of(messages, self.think), pictures, False)

    def of_turn(self, messages: list[Message]) -> Prompt:
        """It also says how much of it the next prompt will start with, whatever the reply."""
        prompt = self.of_messages(messages)
        with contextlib.suppress(ValueError):
            later = self.of_messages([*messages, Message("assistant", "a"), Message("user", "b")])
            prompt.lasting = prompt.before_any_picture_at(shared_length(prompt.tokens[:-1], later.tokens))
        return prompt

    def of_text(self, text: str, pictures: list[Picture], add_special_tokens: bool = True) -> Prompt:
        # Input that was not UTF-8 gets a ValueError here, and would get a TypeError from the tokenizer.
        text = text.encode().decode()
        if self.eyes is None or not pictures:
            return Prompt(list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)))
        processed = self.eyes.process(text, [picture.image for picture in pictures], add_special_tokens)
        tokens = processed["input_ids"][0].tolist()
        places = [place for place, token in enumerate(tokens) if token == self.eyes.image_token]
        counts = [0, *itertools.accumulate(picture.token_count for picture in pictures)]
        if len(places) != counts[-1]:
            raise ValueError(f"the prompt does not have one placeholder for each of its {len(pictures)} images")
        ranges = [range(places[first], places[end - 1] + 1) for first, end in itertools.pairwise(counts)]
        return Prompt(tokens, list(zip(pictures, ranges, strict=True)), processed)

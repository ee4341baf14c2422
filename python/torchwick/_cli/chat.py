"""`torchwick chat`."""

import argparse
import contextlib
import sys

import torch
import transformers

from torchwick._cli.history import History, shared_length
from torchwick._cli.pictures import Picture
from torchwick._cli.printer import Printer
from torchwick._cli.prompts import Message, Prompt
from torchwick._cli.replies import Replier, as_typed
from torchwick._hf.generation import can_keep_cache

_HELP = (
    "End a line with \\ to continue it. /image FILE adds a picture to your next message. Ctrl-C stops a reply, /clear "
    "starts again, and /exit or Ctrl-D leaves."
)
# llama.cpp's, which a file without its own was made for. Greedy chat soon repeats itself.
_GGUF_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


class Conversation:
    def __init__(self, replier: Replier) -> None:
        self.messages: list[Message] = []
        # For the next message.
        self.pictures: list[Picture] = []
        self._replier = replier
        # A PeftModel puts a learned prompt into the cache, ahead of the tokens.
        is_bare = isinstance(replier.model, transformers.PreTrainedModel)
        self._history = History(replier.model.config) if is_bare and can_keep_cache(replier.model) else None

    def _lasting_length(self, messages: list[Message], prompt: Prompt) -> int:
        """How much of the prompt the next one will start with, whatever the reply."""
        later = self._replier.prompter.of_messages([*messages, Message("assistant", "a"), Message("user", "b")])
        return prompt.before_any_picture_at(shared_length(prompt.tokens[:-1], later.tokens))

    def _reply(self, messages: list[Message], prompt: Prompt, printer: Printer) -> None:
        history = self._history
        if history is None:
            self._replier.reply(prompt, printer)
            return
        history.go_back(prompt.before_any_picture_at(shared_length(history.tokens, prompt.tokens[:-1])))
        known = len(history.tokens)
        try:
            if history.needs_snapshots:
                if (lasting := self._lasting_length(messages, prompt)) > known:
                    self._replier.read(prompt, lasting, history.cache)
                    history.tokens = prompt.tokens[:lasting]
                history.take_snapshot()
            history.tokens = self._replier.reply(prompt, printer, history.cache)[:-1]
        finally:
            # An interrupt may come after generate() has added to the cache, and before its tokens are noted.
            if not history.is_whole():
                history.forget()
            # The turn is given up, and another picture would have the same tokens as this one.
            if not printer.text:
                history.go_back(known)

    def answer(self, text: str) -> None:
        """An error leaves the conversation as it was, without the pictures that were waiting."""
        messages, self.pictures = [*self.messages, Message("user", text, tuple(self.pictures))], []
        prompt = self._replier.prompter.of_messages(messages)
        self._replier.budget(prompt.tokens)  # Refuses a long prompt while the cache is still whole.
        printer = self._replier.printer()
        try:
            self._reply(messages, prompt, printer)
            status = printer.speed()
        except KeyboardInterrupt:
            status = "[stopped]"
        print(flush=True)
        print(status, file=sys.stderr)
        if printer.text:
            self.messages = [*messages, Message("assistant", printer.text)]


def _read_message() -> str:
    lines = [as_typed(input("\n> "))]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], as_typed(input(". "))
    return "\n".join(lines).strip()


def chat(options: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives input() line editing, which Windows has without it.

    replier = Replier(options, _GGUF_SAMPLING)
    if not replier.tokenizer.chat_template:
        raise ValueError(f"{options.model} has no chat template; `torchwick generate` can continue a text with it")
    conversation = Conversation(replier)
    conversation.pictures = list(replier.pictures)
    print(f"{options.model} on {torch.get_device_module('webgpu').get_device_name()}\n{_HELP}", file=sys.stderr)
    while True:
        try:
            text = _read_message()
            if text == "/exit":
                return
            if text == "/clear":
                conversation = Conversation(replier)
            elif text.partition(" ")[0] == "/image":
                # A terminal puts quotes round a file that is dragged in.
                conversation.pictures.append(replier.look_at(text.removeprefix("/image").strip(" '\"")))
            elif text:
                conversation.answer(text)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError, torch.OutOfMemoryError) as error:
            print(f"torchwick: {error}. The conversation is as it was; /clear empties it.", file=sys.stderr)

"""`torchwick chat`: the conversation, and its slash commands."""

import argparse
import difflib
import re
import sys
from pathlib import Path

from _torchwick_startup.chat import terminal, transcripts
from _torchwick_startup.chat.pictures import read_image
from _torchwick_startup.chat.prompts import Message
from _torchwick_startup.chat.replier import Replier
from _torchwick_startup.extension import core

# What each takes, and does. All but the last are methods of `Chat`.
_COMMANDS = {
    "help": ("", "shows this"),
    "system": ("[TEXT]", 'sets the system prompt, or shows it; /system "" removes it'),
    "think": ("[on|off]", "turns the model's thinking on or off"),
    "image": ("FILE", "adds a picture to your next message"),
    "save": ("FILE", "saves the conversation"),
    "load": ("FILE", "goes on with a saved one"),
    "clear": ("", "starts again"),
    "bye": ("", "leaves, as /exit and Ctrl-D do"),
}
_KEYS = "End a line with \\ to continue it, and start one with // to send a /. Ctrl-C stops a reply."
# A path, such as /usr/bin, is no command.
_COMMAND = re.compile(r"/([\w?-]*)(?:\s+(.*))?", re.DOTALL)
_ALIASES = {"exit": "bye", "?": "help"}


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _file_in(argument: str) -> str:
    """A terminal puts quotes round a file that is dragged in."""
    return argument.strip(" '\"")


class Chat:
    """An error leaves the conversation as it was."""

    def __init__(self, replier: Replier) -> None:
        self._replier, self._prompter = replier, replier.prompter
        self._messages: list[Message] = []
        # For the next message.
        self._pictures = list(replier.pictures)

    def help(self, _: str) -> None:
        _say("\n".join([*(f"{f'/{name} {takes}':17}{does}" for name, (takes, does) in _COMMANDS.items()), _KEYS]))

    def system(self, text: str) -> None:
        if text:
            self._prompter.system = None if text in ('""', "''") else text
        _say(
            "There is no system prompt." if self._prompter.system is None else f"System prompt: {self._prompter.system}"
        )

    def think(self, switch: str) -> None:
        if switch not in ("", "on", "off"):
            raise ValueError(f"/think takes on or off, not {switch!r}")
        if problem := self._replier.thinking_problem(switch != "off"):
            return _say(f"torchwick: {problem}")
        self._prompter.think = switch != "off"
        _say(f"Thinking is {switch or 'on'}.")

    def image(self, file: str) -> None:
        self._pictures.append(self._replier.picture_of(read_image(_file_in(file))))

    def save(self, file: str) -> None:
        transcript = transcripts.Transcript(self._prompter.system, self._prompter.think, self._messages)
        transcripts.save(Path(_file_in(file)).expanduser(), transcript)
        _say(f"Saved {len(self._messages)} messages.")

    def load(self, file: str) -> None:
        transcript = transcripts.load(Path(_file_in(file)).expanduser(), self._replier.picture_of)
        (self._prompter.system, self._prompter.think, self._messages), self._pictures = transcript, []
        _say(f"Loaded {len(self._messages)} messages.")

    def clear(self, _: str) -> None:
        self._messages, self._pictures = [], []
        self._replier.model.clear()

    def answer(self, text: str) -> None:
        """The pictures that were waiting are used up, whatever happens."""
        messages, self._pictures = [*self._messages, Message("user", text, tuple(self._pictures))], []
        prompt = self._prompter.of_turn(messages)
        printer = self._replier.printer(prompt)
        try:
            self._replier.reply(prompt, printer)
            status = printer.speed()
        except KeyboardInterrupt:
            status = "[stopped]"
        print(flush=True)
        _say(status)
        if printer.text:
            self._messages = [*messages, Message("assistant", printer.text)]
        self._replier.model.keep()

    def take(self, text: str) -> bool:
        """Returns whether the chat goes on."""
        found = _COMMAND.fullmatch(text)
        name, argument = (_ALIASES.get(found[1], found[1]), found[2] or "") if found else ("", "")
        takes = _COMMANDS[name][0] if name in _COMMANDS else None
        # A pasted text may start with a slash.
        if not found or ("\n" in text and name != "system"):
            self.answer(text[1:] if text.startswith("//") and "\n" not in text else text)
        elif takes is None:
            nearest = "".join(f"Did you mean /{each}? " for each in difflib.get_close_matches(name, _COMMANDS, 1))
            _say(f"There is no command /{name}. {nearest}/help lists them, and //{name} sends this as a message.")
        elif bool(argument) != bool(takes) and not takes.startswith("["):
            _say(f"Usage: /{name} {takes}")
        elif name == "bye":
            return False
        else:
            getattr(self, name)(argument)
        return True


def chat(options: argparse.Namespace) -> None:
    read, replier = terminal.message_reader(), Replier(options)
    if not replier.model.tokenizer.chat_template:
        raise ValueError(f"{options.model} has no chat template; `torchwick generate` can continue a text with it")
    _say(f"{options.model} on {core.device_adapters()[0]['name']}\n/help lists the commands. Ctrl-D leaves.")
    if problem := replier.thinking_problem(options.think):
        _say(f"torchwick: {problem}")
    conversation, goes_on = Chat(replier), True
    while goes_on:
        try:
            goes_on = not (text := read()) or conversation.take(text)
        except (KeyboardInterrupt, EOFError) as end:
            print()
            goes_on = isinstance(end, KeyboardInterrupt)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError, core.OutOfMemoryError) as error:
            _say(f"torchwick: {error}. The conversation is as it was; /clear empties it.")

"""`torchwick generate`."""

import argparse
import sys

from _torchwick_startup.chat.prompts import Message
from _torchwick_startup.chat.replier import Replier
from _torchwick_startup.chat.terminal import as_typed


def generate(options: argparse.Namespace) -> None:
    text = as_typed(sys.stdin.read()) if options.prompt == "-" else options.prompt
    if not text.strip():
        raise ValueError("the prompt is empty")
    replier = Replier(options)
    raw = options.raw or not replier.model.tokenizer.chat_template
    if raw and options.system is not None:
        raise ValueError("--system needs a chat template")
    if raw and options.think is not None:
        print("torchwick: only a chat template can turn thinking on or off", file=sys.stderr)
    elif problem := replier.thinking_problem(options.think):
        print(f"torchwick: {problem}", file=sys.stderr)
    if raw:
        prompt = replier.prompter.of_text(text, replier.pictures)
    else:
        prompt = replier.prompter.of_messages([Message("user", text, tuple(replier.pictures))])
    printer = replier.printer(prompt, raw)
    replier.reply(prompt, printer)
    print(flush=True)
    print(printer.speed(), file=sys.stderr)
    replier.model.keep()

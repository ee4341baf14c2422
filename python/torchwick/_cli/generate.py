"""`torchwick generate`."""

import argparse
import sys

from torchwick._cli.prompts import Message
from torchwick._cli.replies import Replier, as_typed


def generate(options: argparse.Namespace) -> None:
    text = as_typed(sys.stdin.read()) if options.prompt == "-" else options.prompt
    if not text.strip():
        raise ValueError("the prompt is empty")
    replier = Replier(options, {})
    raw = options.raw or not replier.tokenizer.chat_template
    if raw and options.system is not None:
        raise ValueError("--system needs a chat template")
    if raw:
        prompt = replier.prompter.of_text(text, replier.pictures)
    else:
        prompt = replier.prompter.of_messages([Message("user", text, tuple(replier.pictures))])
    printer = replier.printer(prompt.tokens if raw else None)
    replier.reply(prompt, printer)
    print(flush=True)
    print(printer.speed(), file=sys.stderr)

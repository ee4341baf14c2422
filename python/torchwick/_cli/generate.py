"""`torchwick generate`."""

import argparse
import sys

from torchwick._cli.replies import Replier, as_typed


def generate(options: argparse.Namespace) -> None:
    text = as_typed(sys.stdin.read()) if options.prompt == "-" else options.prompt
    if not text.strip():
        raise ValueError("the prompt is empty")
    replier = Replier(options, {})
    raw = options.raw or not replier.tokenizer.chat_template
    if raw and options.system is not None:
        raise ValueError("--system needs a chat template")
    prompt = replier.encode_text(text) if raw else replier.encode([{"role": "user", "content": text}])
    printer = replier.printer(prompt if raw else None)
    replier.reply(prompt, printer)
    print(flush=True)
    print(printer.speed(), file=sys.stderr)

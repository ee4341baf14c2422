"""`torchwick serve`: `vllm serve` on WebGPU, which keeps to this machine and suits agents unless told otherwise."""

import argparse
import os
import sys
from typing import Any

from torchwick._cli import parsers
from torchwick._weights.checkpoint import Checkpoint

# To vLLM, an empty list allows all. No host has a space in its name.
_NO_DOMAINS = ["none without --allowed-media-domains"]


def _add_our_flags(parser: Any) -> None:
    """As the other commands have them."""
    group = parser.add_argument_group("Torchwick")
    group.add_argument("--max-memory", metavar="SIZE", help="the most that weights take on the GPU, such as 8GiB")
    group.add_argument("--cache-dtype", choices=["q8_0"], type=str.lower, help="keep keys and values in 8 bits")
    parser.set_defaults(host="127.0.0.1", allowed_media_domains=_NO_DOMAINS)
    parser.set_defaults(reasoning_parser=None, enable_auto_tool_choice=None)


def _choose_parsers(arguments: Any) -> None:
    from vllm.renderers.chat_utils.chat_template import load_chat_template

    try:
        tokenizer = Checkpoint(arguments.tokenizer or arguments.model_tag, for_model=False).tokenizer()
    except OSError:
        # vLLM may have another way to load it, or else says what is wrong.
        return
    settings = parsers.settings_for(tokenizer, load_chat_template(arguments.chat_template))
    if chosen := {name: value for name, value in settings.items() if getattr(arguments, name) is None}:
        vars(arguments).update(chosen)
        flags = ", ".join(f"--{name.replace('_', '-')} {value}" for name, value in chosen.items() if "parser" in name)
        print(f"torchwick: the chat template calls for {flags or 'the given parsers'}", file=sys.stderr)


def serve(options: argparse.Namespace) -> None:
    os.environ["TORCHWICK_VLLM"] = "1"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    # An allowed host could otherwise send the server on to any other.
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    from vllm.entrypoints.cli.main import main
    from vllm.entrypoints.cli.serve import ServeSubcommand

    usual_flags, usual_check = ServeSubcommand.subparser_init, ServeSubcommand.validate

    def flags(command: Any, commands: Any) -> Any:
        _add_our_flags(parser := usual_flags(command, commands))
        return parser

    def complete_and_check(command: Any, arguments: Any) -> None:
        ours = {name: value for name in ("max_memory", "cache_dtype") if (value := vars(arguments).pop(name))}
        arguments.additional_config = arguments.additional_config | ours
        if not arguments.skip_tokenizer_init:
            _choose_parsers(arguments)
        arguments.reasoning_parser = arguments.reasoning_parser or ""
        arguments.enable_auto_tool_choice = bool(arguments.enable_auto_tool_choice)
        usual_check(command, arguments)

    ServeSubcommand.subparser_init, ServeSubcommand.validate = flags, complete_and_check
    sys.argv = ["vllm", "serve", options.model, *options.flags]
    main()

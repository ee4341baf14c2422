"""`torchwick serve`: `vllm serve` on WebGPU, which keeps to this machine and suits agents unless told otherwise."""

import argparse
import importlib
import os
import sys
from typing import Any

import transformers
from _torchwick_startup.ports import DEFAULT_HOST

from torchwick._cli import parsers
from torchwick._weights.checkpoint import Checkpoint

# To vLLM, an empty list allows all. No host has a space in its name.
_NO_DOMAINS = ["none without --allowed-media-domains"]


def _add_our_flags(parser: Any) -> None:
    """As the other commands have them."""
    group = parser.add_argument_group("Torchwick")
    group.add_argument("--max-memory", metavar="SIZE", help="the most that weights take on the GPU, such as 8GiB")
    group.add_argument("--cache-dtype", choices=["q8_0"], type=str.lower, help="keep keys and values in 8 bits")
    parser.set_defaults(host=DEFAULT_HOST, allowed_media_domains=_NO_DOMAINS)
    parser.set_defaults(reasoning_parser=None, enable_auto_tool_choice=None)


def _tokenizer(arguments: Any) -> Any:
    name = arguments.tokenizer or arguments.model_tag
    revision, trust = arguments.tokenizer_revision or arguments.revision, arguments.trust_remote_code
    if not (checkpoint := Checkpoint(name, for_model=False)).has_own_config or not (revision or trust):
        return checkpoint.tokenizer()
    return transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust)


def _choose_parsers(arguments: Any) -> None:
    """A model for which that fails is served without them."""
    from vllm.parser.parser_manager import ParserManager
    from vllm.renderers.chat_utils.chat_template import load_chat_template

    try:
        tokenizer = _tokenizer(arguments)
        settings = parsers.settings_for(tokenizer, load_chat_template(arguments.chat_template))
        chosen = {name: value for name, value in settings.items() if getattr(arguments, name) is None}
        # Some parsers need their marks to be single tokens. The one that gpt-oss gets has its own tokenizer.
        if chosen.get("tool_call_parser") != "openai":
            names = chosen.get("tool_call_parser"), chosen.get("reasoning_parser")
            ParserManager.get_parser(*names, enable_auto_tools=True, tokenizer=tokenizer)
    except Exception as error:  # A template may raise anything.
        print(f"torchwick: no parsers of tool calls or reasoning are chosen: {error}", file=sys.stderr)
        return
    vars(arguments).update(chosen)
    if flags := [f"--{name.replace('_', '-')} {value}" for name, value in chosen.items() if name.endswith("parser")]:
        print(f"torchwick: the chat template calls for {' '.join(flags)}", file=sys.stderr)


def serve(options: argparse.Namespace) -> None:
    os.environ["TORCHWICK_VLLM"] = "1"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    # An allowed host could otherwise send the server on to any other.
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # It says if this vLLM is another than ours, before vLLM's own imports can fail for that.
    importlib.import_module("torchwick._vllm")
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

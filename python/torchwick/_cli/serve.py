"""`torchwick serve`: `vllm serve` on WebGPU, which keeps to this machine and suits agents unless told otherwise."""

import argparse
import copy
import importlib
import sys
import warnings
from typing import Any

import transformers
from _torchwick_startup import serving
from _torchwick_startup.command import add_serve_options
from _torchwick_startup.garbage import without_collecting
from _torchwick_startup.ports import DEFAULT_HOST

from torchwick._cli import parsers
from torchwick._weights.checkpoint import Checkpoint

# To vLLM, an empty list allows all. No host has a space in its name.
_NO_DOMAINS = ["none without --allowed-media-domains"]
_SPECULATION: dict[str, dict[str, Any] | None] = {
    "none": None,
    "mtp": {"method": "mtp", "num_speculative_tokens": 3},
    "lookup": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 5},
}


def _add_our_flags(parser: Any, is_verbose: bool) -> None:
    add_serve_options(parser.add_argument_group("Torchwick"))
    parser.set_defaults(host=DEFAULT_HOST, allowed_media_domains=_NO_DOMAINS)
    parser.set_defaults(reasoning_parser=None, enable_auto_tool_choice=None)
    if not is_verbose:
        parser.set_defaults(uvicorn_log_level="error")


def _translate_our_flags(arguments: Any) -> None:
    ours = {name: vars(arguments).pop(name) for name in ("max_memory", "cache_dtype", "quantize", "draft", "verbose")}
    arguments.additional_config = arguments.additional_config | {
        name: ours[name] for name in ("max_memory", "cache_dtype") if ours[name]
    }
    if ours["quantize"] and arguments.quantization not in (None, ours["quantize"]):
        raise ValueError("--quantize and --quantization differ; give one of them")
    arguments.quantization = ours["quantize"] or arguments.quantization
    if ours["draft"]:
        if arguments.speculative_config or arguments.spec_method or arguments.spec_model:
            raise ValueError("--draft and vLLM's flags for speculation cannot be combined")
        arguments.speculative_config = copy.copy(_SPECULATION[ours["draft"]])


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
    if not (is_verbose := serving.is_verbose(options.flags)):
        warnings.simplefilter("ignore", FutureWarning)
    # It says if this vLLM is another than ours, before vLLM's own imports can fail for that.
    importlib.import_module("torchwick._vllm")
    with without_collecting():
        from vllm.entrypoints.cli.main import main
        from vllm.entrypoints.cli.serve import ServeSubcommand

    usual_flags, usual_check = ServeSubcommand.subparser_init, ServeSubcommand.validate

    def flags(command: Any, commands: Any) -> Any:
        _add_our_flags(parser := usual_flags(command, commands), is_verbose)
        return parser

    def complete_and_check(command: Any, arguments: Any) -> None:
        _translate_our_flags(arguments)
        if not arguments.skip_tokenizer_init:
            _choose_parsers(arguments)
        arguments.reasoning_parser = arguments.reasoning_parser or ""
        arguments.enable_auto_tool_choice = bool(arguments.enable_auto_tool_choice)
        usual_check(command, arguments)

    ServeSubcommand.subparser_init, ServeSubcommand.validate = flags, complete_and_check
    sys.argv = ["vllm", "serve", options.model, *options.flags]
    main()

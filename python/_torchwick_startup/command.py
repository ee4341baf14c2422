"""The `torchwick` command."""

import argparse
import contextlib
import importlib
import math
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from _torchwick_startup import ports, serving
from _torchwick_startup.garbage import without_collecting
from _torchwick_startup.noise import without_noise
from _torchwick_startup.paths import local_path

_DEFAULT_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
# By the module that is missing.
_PACKAGES: dict[str | None, str] = {"peft": "peft", "PIL": "pillow torchvision", "prompt_toolkit": "prompt_toolkit"}
_PACKAGES |= dict.fromkeys(("trl", "datasets"), "trl peft")


def _number(kind: type[int | float], allows: Callable[[float], bool], description: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not allows(value := kind(text)):
            raise argparse.ArgumentTypeError(f"{text} is not {description}")
        return value

    return number


_COUNT = _number(int, lambda value: value > 0, "1 or more")
_WHOLE = _number(int, lambda value: 0 <= value < 2**63, "0 or more")
_DRAFTS = _number(int, lambda value: 0 < value < 16, "between 1 and 15")
_SHARE = _number(float, lambda value: 0 <= value <= 1, "between 0 and 1")
_TEMPERATURE = _number(float, lambda value: value == 0 or 1e-6 <= value < math.inf, "0, or 1e-6 or more")
_FACTOR = _number(float, lambda value: 0 < value < math.inf, "above 0")


def _add_reply_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="a picture for the first message; may be repeated"
    )
    parser.add_argument("--think", action=argparse.BooleanOptionalAction, help="for models that can, such as Qwen3")
    parser.add_argument("--max-new-tokens", type=_COUNT, metavar="N", help="default: until the context is full")
    sampling = parser.add_argument_group("sampling", "The model's generation config gives the defaults.")
    sampling.add_argument("--temperature", type=_TEMPERATURE, metavar="T", help="0 is greedy")
    sampling.add_argument("--top-k", type=_WHOLE, metavar="K", help="0 is no limit")
    sampling.add_argument("--top-p", type=_SHARE, metavar="P")
    sampling.add_argument("--min-p", type=_SHARE, metavar="P")
    sampling.add_argument("--repetition-penalty", type=_FACTOR, metavar="R")
    sampling.add_argument("--seed", type=_WHOLE, metavar="N")


def _add_quantize_option(parser: Any, effect: str = "quantise while loading") -> None:
    parser.add_argument("--quantize", choices=["q8_0", "q6_k", "q4_k", "q4_0"], type=str.lower, help=effect)


def _add_quantizing_options(parser: Any) -> None:
    _add_quantize_option(parser)
    parser.add_argument("--cache-dtype", choices=["q8_0"], type=str.lower, help="keep the KV cache in 8 bits")


def _add_memory_option(parser: Any) -> None:
    parser.add_argument(
        "--max-memory",
        metavar="SIZE",
        help="such as 8GiB: the most that weights take on the GPU, with the rest in host memory; "
        "default: what is free, less room to work in",
    )


def _add_finetune_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", help="chats, prompts and completions, or texts: a file, a folder or a hub name"
    )
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder, for the adapter")
    _add_quantize_option(parser)
    _add_memory_option(parser)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=_COUNT, metavar="N", help="of 8 examples each")
    length.add_argument("--epochs", type=_FACTOR, metavar="N", help="default: 1")
    parser.add_argument("--learning-rate", type=_FACTOR, default=2e-4, metavar="R", help="default: %(default)s")
    parser.add_argument("--rank", type=_COUNT, default=16, metavar="N", help="default: %(default)s")
    parser.add_argument("--max-length", type=_COUNT, metavar="N", help="longer examples are cut short; default: 2048")
    parser.add_argument("--eval-data", metavar="DATA", help="examples whose loss is shown, before and after")
    parser.add_argument("--resume", action="store_true", help="go on with the run in FOLDER")


def add_serve_options(parser: Any) -> None:
    """vLLM's parser reads these too, with its file of settings."""
    _add_quantizing_options(parser)
    _add_memory_option(parser)
    parser.add_argument(
        "--draft",
        choices=["mtp", "lookup", "none"],
        help="what guesses tokens ahead: the model's own head, the text so far, or nothing (the default)",
    )
    parser.add_argument("--verbose", action="store_true", help="show vLLM's log")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchwick", description="PyTorch on any GPU, through WebGPU.")
    parser.add_argument("--version", action="version", version=f"torchwick {version('torchwick')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("info", help="list adapters, with their limits and features")
    commands.add_parser("check", help="compare each kind of kernel with the CPU, and print a report")
    chat = commands.add_parser("chat", help="talk to a model")
    generate = commands.add_parser("generate", help="write one reply to stdout")
    bench = commands.add_parser("bench", help="measure a model's speed")
    export = commands.add_parser("export", help="write a web page that runs a model on the visitor's GPU")
    finetune = commands.add_parser("finetune", help="train a LoRA adapter on chats or texts")
    convert = commands.add_parser("convert", help="write a model, or an adapter with its base, as a GGUF file")
    serve = commands.add_parser(
        "serve",
        help="serve a model with vLLM, behind OpenAI's API and a chat page",
        usage="torchwick serve MODEL [options]",
        epilog="It also takes the flags of `vllm serve`, such as --port, --api-key and --max-model-len. "
        "`torchwick serve MODEL --help=all` lists those.",
    )

    source = "a hub name, a folder, an adapter, a GGUF file, or REPOSITORY:QUANTISATION for one on the hub"
    chat.add_argument(
        "model", metavar="MODEL", nargs="?", default=_DEFAULT_MODEL, help=f"{source}; default: %(default)s"
    )
    for command in (generate, bench, export, serve, finetune, convert):
        command.add_argument("model", metavar="MODEL", help=source)
    serve.add_argument("flags", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add_serve_options(serve)
    for command in (chat, generate, bench, export, finetune, convert):
        command.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], help="default: the checkpoint's")
    for command in (chat, generate, bench, export):
        _add_quantizing_options(command)
    _add_finetune_options(finetune)
    convert.add_argument("file", metavar="FILE.gguf")
    _add_quantize_option(convert, "round the weights that are floats; default: as an adapter's base is rounded")
    for command in (chat, generate, bench):
        _add_memory_option(command)
        command.add_argument(
            "--draft",
            metavar="mtp|lookup|none|MODEL",
            help="what guesses tokens ahead: the model's own head (the default, if it has one), the text so far, "
            "nothing, or a smaller model with the same vocabulary",
        )
    generate.add_argument("prompt", metavar="PROMPT", help="- reads stdin")
    generate.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    for command in (chat, generate):
        _add_reply_options(command)

    export.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    export.add_argument(
        "--max-length", type=_COUNT, default=4096, metavar="N", help="of a whole conversation; default: %(default)s"
    )

    bench.add_argument("--random", action="store_true", help="use random weights; MODEL may then be a config.json")
    bench.add_argument("--prompt-tokens", type=_COUNT, default=512, metavar="N", help="default: %(default)s")
    bench.add_argument("--new-tokens", type=_COUNT, default=128, metavar="N", help="default: %(default)s")
    bench.add_argument("--depth", type=_COUNT, default=1, metavar="N", help="tokens before the decoded ones")
    bench.add_argument("--batch", type=_COUNT, default=1, metavar="N")
    bench.add_argument("--repeats", type=_COUNT, default=5, metavar="N", help="default: %(default)s")
    bench.add_argument(
        "--round-drafts", type=_DRAFTS, default=3, metavar="N", help="in the round that is timed; default: %(default)s"
    )
    bench.add_argument("--json", action="store_true")
    return parser


def _run(options: argparse.Namespace) -> None:
    """Only the chosen command pays for its imports."""
    package = "torchwick._cli"
    with contextlib.ExitStack() as stack:
        if options.command == "serve":
            stack.enter_context(ports.claimed(options.flags))
            print(f"Loading {options.model}", file=sys.stderr)
            serving.prepare(options.flags)
        elif options.command in ("chat", "generate"):
            print(f"Loading {options.model}", file=sys.stderr)
            stack.enter_context(without_noise())
            package = "_torchwick_startup.chat"
        with without_collecting():
            module = importlib.import_module(f"{package}.{options.command}")
        getattr(module, options.command)(options)


def main() -> None:
    options = _parser().parse_args()
    if options.command == "serve":
        if {"-h", "--help"} & set(options.flags):
            _parser().parse_args(["serve", "--help"])
        # Ours may come before the model too.
        before = sys.argv[2 : len(sys.argv) - len(options.flags) - 1]
        options.flags = before + options.flags
    try:
        if "model" in options and (path := local_path(options.model)):
            options.model = str(path)
        _run(options)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Python would complain when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except ModuleNotFoundError as error:
        packages = "vllm==0.36.0" if options.command == "serve" else "transformers accelerate gguf"
        sys.exit(f"torchwick: {error}; this command needs: pip install {_PACKAGES.get(error.name, packages)}")
    except (OSError, ValueError, IndexError, RuntimeError, ImportError) as error:
        sys.exit(f"torchwick: {error}")
    except Exception as error:  # A model's own code may raise anything.
        sys.exit(f"torchwick: {type(error).__name__}: {error}")

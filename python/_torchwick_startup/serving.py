"""What `torchwick serve` does before it imports torch or vLLM."""

import argparse
import multiprocessing
import os
import sys
from typing import Any

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    # An allowed host could otherwise send the server on to any other.
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
_QUIET = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
    "PYTHONWARNINGS": "ignore::FutureWarning,ignore:resource_tracker",
}

# The process that has started a fork server, if any has.
_owner: int | None = None


def is_verbose(flags: list[str]) -> bool:
    parser = argparse.ArgumentParser(prog="torchwick serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--verbose", "--enable-log-requests", "--enable_log_requests", action="store_true")
    return bool(parser.parse_known_args(flags)[0].verbose)


def _start_importing_for_the_engine() -> None:
    """A spawned engine would import all again, after this process has. A forked one could inherit held locks."""
    from multiprocessing import forkserver

    global _owner
    forkserver.set_forkserver_preload(["_torchwick_startup.preload"])
    forkserver.ensure_running()
    _owner = os.getpid()


def engine_context() -> Any:
    """None unless this process has a fork server."""
    return multiprocessing.get_context("forkserver") if _owner == os.getpid() else None


def prepare(flags: list[str]) -> None:
    """vLLM's other processes get these settings through the environment."""
    os.environ["TORCHWICK_VLLM"] = "1"
    for name, value in (_DEFAULTS | ({} if is_verbose(flags) else _QUIET)).items():
        os.environ.setdefault(name, value)
    if sys.platform == "linux" and "VLLM_WORKER_MULTIPROC_METHOD" not in os.environ:
        _start_importing_for_the_engine()

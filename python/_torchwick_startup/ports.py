"""Refuses a port that is in use, before the imports and the loading that `torchwick serve` starts with."""

import argparse
import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from pathlib import Path

DEFAULT_HOST = "127.0.0.1"


def _address_flags(flags: list[str]) -> argparse.Namespace:
    """As `vllm serve` reads them: flags come first, and then its file of settings."""
    parser = argparse.ArgumentParser(prog="torchwick serve", add_help=False)
    parser.add_argument("--host", default=DEFAULT_HOST)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--uds")
    parser.add_argument("--config", type=Path)
    parser.add_argument("--headless", action="store_true")
    parser.add_argument("-h", "--help", nargs="?", const="all")
    if config := parser.parse_known_args(flags)[0].config:
        import yaml  # type: ignore[import-untyped, unused-ignore]

        settings = yaml.safe_load(config.read_bytes()) or {}
        parser.set_defaults(
            **{name: settings[name] for name in ("host", "port", "uds", "headless") if name in settings}
        )
    return parser.parse_known_args(flags)[0]


@contextlib.contextmanager
def claimed(flags: list[str]) -> Iterator[None]:
    """vLLM listens only once the model is loaded, and until then a second server could bind the same TCP port.

    So a server also holds the UDP port of that number, which it never reads, and which is freed however it ends.
    """
    given = _address_flags(flags)
    if given.uds and os.path.exists(given.uds):
        raise OSError(f"cannot serve on {given.uds}, which exists; remove it or choose another with --uds")
    if given.uds or given.headless or given.help:
        yield
        return
    if not 0 <= given.port < 2**16:
        raise ValueError(f"--port is {given.port}, and must be from 0 to 65535")
    family, address = socket.AF_INET6 if ":" in given.host else socket.AF_INET, (given.host, given.port)
    with socket.socket(family, socket.SOCK_DGRAM) as claim:
        try:
            with socket.socket(family) as probe:
                # As vLLM does, so that the closed connections of an earlier server do not count.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
            claim.bind(address)
        except OSError as error:
            cause = "it is already in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise OSError(
                f"cannot serve on port {given.port} of {given.host}: {cause}; choose another with --port or --host"
            ) from None
        yield

"""Starts `torchwick serve` or `llama-server` on a free port of this machine."""

import contextlib
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TORCHWICK = [sys.executable, "-c", "from _torchwick_startup.command import main; main()"]


def _is_up(address: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{address}/health", timeout=5):
        return True
    return False


@contextlib.contextmanager
def healthy_server(command: list[Any], log: Path) -> Iterator[str]:
    """Gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as file, subprocess.Popen(arguments, stdout=file, stderr=file) as server:
        try:
            while not _is_up(address):
                if server.poll() is not None:
                    raise RuntimeError(f"{command[0]} ended before it served")
                time.sleep(0.1)
            yield address
        except Exception:
            print(log.read_text()[-8000:], file=sys.stderr)
            raise
        finally:
            server.terminate()

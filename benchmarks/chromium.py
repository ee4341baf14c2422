"""Chromium, with or without Playwright, and a local server for exported folders. The tests use these too."""

import contextlib
import http.server
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

# The second flag keeps the first, which software adapters need, from relaxing the specification's rules.
_FLAGS = ["--enable-unsafe-webgpu", "--disable-dawn-features=allow_unsafe_apis"]
_QUIET_FLAGS = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
# For a GPU on Linux without a display.
_GPU_FLAGS = [
    *("--enable-gpu", "--ignore-gpu-blocklist", "--disable-gpu-sandbox"),
    *("--enable-features=Vulkan", "--use-angle=vulkan", "--disable-vulkan-surface"),
]


def _command(on_gpu: bool, executable: str | None) -> list[str]:
    if (executable := executable or shutil.which("chromium")) is None:
        raise FileNotFoundError("This needs chromium on the PATH.")
    return [executable, *_FLAGS, *_QUIET_FLAGS, "--disable-quic", *(_GPU_FLAGS if on_gpu else ())]


@contextlib.contextmanager
def browser_context(
    profile: Path, on_gpu: bool = False, executable: str | None = None, more_flags: Sequence[str] = ()
) -> Iterator[Any]:
    """A profile on disk, since a private window keeps its storage in memory."""
    executable, *flags = [*_command(on_gpu, executable), *more_flags]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch_persistent_context(profile, executable_path=executable, args=flags) as context,
    ):
        yield context


@contextlib.contextmanager
def plain_browser(url: str, profile: Path, on_gpu: bool, executable: str | None) -> Iterator[subprocess.Popen[bytes]]:
    """Without Playwright, which keeps copies of a page's downloads in that page's process."""
    command = [*_command(on_gpu, executable), "--headless", "--no-sandbox", f"--user-data-dir={profile}", url]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
        try:
            yield browser
        finally:
            browser.terminate()


class _Handler(http.server.SimpleHTTPRequestHandler):
    server: "Server"

    def do_GET(self) -> None:
        answer = self.server.answers.get(self.path.partition("?")[0])
        return answer(self) if answer else super().do_GET()

    def translate_path(self, path: str) -> str:
        self.directory = str(self.server.folder)
        return super().translate_path(path)

    def log_request(self, *_: Any) -> None:
        self.server.requests.append(self.path)

    def log_error(self, *_: Any) -> None:
        pass


class Server(http.server.ThreadingHTTPServer):
    """As `python -m http.server`, on a free port of this machine.

    `requests` lists the paths that were asked for, and `answers` has handlers that take the place of some files.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.requests: list[str] = []
        self.answers: dict[str, Callable[[http.server.BaseHTTPRequestHandler], None]] = {}
        self.url = f"http://127.0.0.1:{self.server_port}/"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_: Any) -> None:
        """A page that has failed drops its other downloads."""

    def __exit__(self, *_: Any) -> None:
        self.shutdown()
        self.server_close()

"""Finds the browser's runtime and the chat page."""

from pathlib import Path

CHAT_PAGE = ("index.html", "start.js", "chat.js", "chat.css")


def web_folder() -> Path:
    """A wheel has it inside the package, and the source tree at its top."""
    package = Path(__file__).resolve().parent
    return package / "web" if (package / "web").is_dir() else package.parents[1] / "web"

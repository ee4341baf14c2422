"""Serves an export's chat page, over the API in place of a model in the browser."""

from collections.abc import Callable
from typing import Any

from starlette.responses import FileResponse, JSONResponse

from torchwick._web import CHAT_PAGE, web_folder

# The page imports its model from torchwick.js.
_FILES = {name: name for name in CHAT_PAGE} | {"": "index.html", "torchwick.js": "api.js"}
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_HEADERS = {"Cache-Control": "no-cache", "X-Frame-Options": "DENY"}


def _sending(name: str) -> Callable[[Any], Any]:
    return lambda _: FileResponse(web_folder() / name, headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


def add_to(app: Any) -> None:
    """None of it needs the API key, which the page asks for."""
    for path, name in _FILES.items():
        app.add_route(f"/{path}", _sending(name), include_in_schema=False)
    # These scripts are never cached, so they carry no version.
    app.add_route("/runtime/version.json", lambda _: JSONResponse(""), include_in_schema=False)

    def about(_: Any) -> Any:
        return JSONResponse({"takesImages": app.state.engine_client.model_config.is_multimodal_model}, headers=_HEADERS)

    app.add_route("/chat.json", about, include_in_schema=False)

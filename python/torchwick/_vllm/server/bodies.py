"""Refuses a request whose body is too large, or holds an absurd number."""

import json
from typing import Any

from torchwick._vllm.server import ranges
from torchwick._vllm.server.refusals import refuse


def _header(scope: Any, name: bytes) -> str:
    return next((value.decode("latin-1") for key, value in scope["headers"] if key == name), "")


def _parsed(body: bytes) -> Any:
    """vLLM says best what is wrong with a body that is not JSON."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


class CheckedBodies:
    """ASGI middleware. A `most_bytes` of 0 is no limit."""

    def __init__(self, app: Any, most_bytes: int) -> None:
        self._app, self._most_bytes = app, most_bytes

    async def _read(self, scope: Any, receive: Any) -> Any:
        """The body as one message, or the client's disconnection. None as soon as it is known to be too large."""
        if 0 < self._most_bytes < int(_header(scope, b"content-length") or 0):
            return None
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if 0 < self._most_bytes < len(body):
                return None
            if not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body)}
        return message

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        unread = [await self._read(scope, receive)]
        if unread[0] is None:
            message = (
                f"the request's body is more than the limit of {self._most_bytes:,} bytes. "
                "Send less, or start the server with a higher VLLM_HTTP_MAX_REQUEST_BODY_SIZE"
            )
            await refuse(send, 413, message)
            return
        model_config, priority = scope["app"].state.vllm_config.model_config, _header(scope, b"x-vllm-priority")
        try:
            ranges.check(_parsed(unread[0].get("body", b"")), model_config)
            ranges.check({"priority": priority}, model_config)
        except ranges.OutOfRangeError as error:
            await refuse(send, 400, str(error))
            return

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)

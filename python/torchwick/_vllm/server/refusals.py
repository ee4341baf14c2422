"""Answers an HTTP request with an error, before vLLM has seen it."""

import json
from typing import Any

_TYPES = {400: "invalid_request_error", 403: "permission_error", 413: "request_too_large"}


async def refuse(send: Any, status: int, message: str) -> None:
    """Both OpenAI's clients and Anthropic's read an error of this form."""
    body = json.dumps({"type": "error", "error": {"message": message, "type": _TYPES[status], "code": status}}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", str(len(body)).encode())]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})

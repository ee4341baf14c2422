"""Keeps a web page from reaching a server on loopback by DNS rebinding.

A page whose name has come to mean 127.0.0.1 counts as the server's own origin. Only the `Host` header shows it.
"""

import ipaddress
import os
import re
import socket
from typing import Any

from torchwick._vllm.server.refusals import refuse

_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?", re.ASCII)


def _name_in(host: str) -> str | None:
    """Any port will do, since a tunnel changes it."""
    match = _HOST.fullmatch(host.strip().lower())
    return (match["address"] or match["name"]) if match else None


def _is_loopback_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _binds_to_loopback(host: str | None) -> bool:
    return bool(host) and all(_is_loopback_address(str(each[4][0])) for each in socket.getaddrinfo(host, None))


class OwnNamesOnly:
    """ASGI middleware for a server that is bound to `host`. Beyond loopback, a server's names cannot be known."""

    def __init__(self, app: Any, host: str | None) -> None:
        listed = [each.strip() for each in os.environ.get("TORCHWICK_ALLOWED_HOSTS", "").split(",")]
        self._app, self._takes_any = app, "*" in listed or not _binds_to_loopback(host)
        self._names = {_name_in(each) for each in ("localhost", host or "", *listed)}

    def _is_own(self, host: str) -> bool:
        name = _name_in(host)
        return name is not None and (name in self._names or _is_loopback_address(name))

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        host = ", ".join(value.decode("latin-1") for key, value in scope.get("headers", ()) if key == b"host")
        if scope["type"] == "lifespan" or self._takes_any or self._is_own(host):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            message = (
                f"the Host {host[:100]!r} is not a name of this server, which listens on loopback. "
                "Use 127.0.0.1 or localhost, or start the server with that name in TORCHWICK_ALLOWED_HOSTS"
            )
            await refuse(send, 403, message)

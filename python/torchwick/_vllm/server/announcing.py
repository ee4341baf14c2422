"""Tells the user where the server listens, and what it has room for."""

import sys
from typing import Any


def _address(arguments: Any, server: Any) -> str:
    if arguments.uds:
        return str(arguments.uds)
    host, port = server.servers[0].sockets[0].getsockname()[:2]
    return f"http{'s' * bool(arguments.ssl_certfile)}://{f'[{host}]' if ':' in host else host}:{port}"


async def say_once_started(app: Any) -> None:
    """This is a task that starts when the server first waits."""
    state = app.state
    await state.server.startup_complete.wait()
    if state.engine_client is None or not state.server.started:
        return
    config = state.engine_client.vllm_config
    # With several API servers, the first speaks for all.
    if config.parallel_config._api_process_rank > 0:
        return
    memory = await state.engine_client.collective_rpc("describe_memory")
    address, has_page = _address(state.args, state.server), any(getattr(each, "path", "") == "/" for each in app.routes)
    lines = [
        *memory,
        f"Context: {config.model_config.max_model_len:,} tokens",
        f"Serving {config.model_config.served_model_name} at {address}/v1"
        + f", with a chat page at {address}" * has_page,
    ]
    print("\n".join(lines), file=sys.stderr, flush=True)

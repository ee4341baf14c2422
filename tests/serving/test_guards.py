"""Hosts, bodies, numbers and ports, without a server. test_server.py shows that a real one has these guards."""

import asyncio
import json
import math
import socket
from types import SimpleNamespace

import pytest
from _torchwick_startup import ports
from torchwick._vllm.server.bodies import CheckedBodies
from torchwick._vllm.server.hosts import OwnNamesOnly

from tests.serving.requests_to import free_port
from tests.support.helpers import run_python

MODEL = SimpleNamespace(get_vocab_size=lambda: 211, max_logprobs=20)
APP = SimpleNamespace(state=SimpleNamespace(vllm_config=SimpleNamespace(model_config=MODEL)))


async def echo(scope, receive, send):
    await send({"status": 200})
    await send(await receive())


def sent_by(app, headers=(), chunks=None, kind="http"):
    """What the client gets. The chunks that are read leave their list."""
    sent, chunks = [], [b""] if chunks is None else chunks

    async def receive():
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    async def send(message):
        sent.append(message)

    scope = {"type": kind, "app": APP, "headers": [(key.encode(), value.encode()) for key, value in headers]}
    asyncio.run(app(scope, receive, send))
    return sent


def status_for(*hosts, bound="127.0.0.1"):
    return sent_by(OwnNamesOnly(echo, bound), [("host", each) for each in hosts])[0]["status"]


@pytest.mark.parametrize("bound", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_on_loopback_only_its_own_names_pass(bound):
    own = ["localhost", "LocalHost.:8000", "127.0.0.1:9", "127.0.0.2", "[::1]", "[::1]:8000", "[::ffff:7f00:1]"]
    other = [
        "",
        "page.example",
        "page.example:8000",
        "localhost.page.example",
        "127.0.0.1.page.example",
        "notlocalhost",
    ]
    other += ["localhost:80@page.example", "page.example#@localhost", "[::1].page.example", "[::2]", "192.0.2.1"]
    assert [host for host in own + other if status_for(host, bound=bound) == 200] == own
    assert status_for(bound=bound) == status_for("localhost", "page.example", bound=bound) == 403


def test_a_websocket_to_another_name_is_closed():
    assert sent_by(OwnNamesOnly(echo, "::1"), [("host", "page.example")], kind="websocket") == [
        {"type": "websocket.close"}
    ]


def test_a_proxys_names_can_be_allowed(monkeypatch):
    monkeypatch.setenv("TORCHWICK_ALLOWED_HOSTS", "LLM.example, other.example:443")
    assert [*map(status_for, ["llm.example:443", "other.example", "a.llm.example", ""])] == [200, 200, 403, 403]
    monkeypatch.setenv("TORCHWICK_ALLOWED_HOSTS", "*")
    assert status_for("page.example") == 200


@pytest.mark.parametrize("bound", [None, "", "0.0.0.0", "::"])
def test_beyond_loopback_any_name_passes(bound):
    assert status_for("machine.example", bound=bound) == 200


def test_a_body_is_read_no_further_than_the_limit():
    app, chunks = CheckedBodies(echo, 6), [b"abc"] * 5
    assert (sent_by(app, [("content-length", "15")], chunks)[0]["status"], len(chunks)) == (413, 5)
    assert (sent_by(app, [], chunks)[0]["status"], len(chunks)) == (413, 2)
    assert sent_by(app, [("content-length", "6")], chunks)[1]["body"] == b"abcabc"
    assert sent_by(CheckedBodies(echo, 0), [("content-length", "9")], [b"abc"] * 3)[1]["body"] == b"abc" * 3


def answer_to(request):
    start, body = sent_by(CheckedBodies(echo, 0), chunks=[json.dumps(request).encode()])
    return start["status"], json.loads(body["body"])


@pytest.mark.parametrize(
    "value", [10**30, -(10**30), 10**400, "1" + "0" * 30, 1e300, math.inf, math.nan, "NaN"], ids=repr
)
def test_no_setting_takes_an_absurd_number(value):
    names = ["n", "top_k", "top_p", "min_p", "temperature", "seed", "logprobs", "top_logprobs", "prompt_logprobs"]
    names += ["max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "thinking_token_budget"]
    names += [f"{kind}_penalty" for kind in ("presence", "frequency", "repetition", "length")]
    requests = [(name, {name: value}) for name in names]
    requests += [(name, {name: [1, value]}) for name in ("stop_token_ids", "allowed_token_ids", "prompt")]
    requests += [("logit_bias", {"logit_bias": biases}) for biases in ({"1": value}, {str(value): 1})]
    requests += [("budget_tokens", {"thinking": {"budget_tokens": value}})]
    requests += [("min_count", {"sampling_params": {"repetition_detection": {"min_count": value}}})]
    for name, request in requests:
        status, body = answer_to(request)
        assert status == 400 and name in body["error"]["message"], request


@pytest.mark.parametrize(
    "request_",
    [
        {"temperature": 1e-300},
        {"top_p": 1e-300},
        {"repetition_penalty": 1e-300},
        {"top_logprobs": 21},
        {"prompt_logprobs": -1},
        {"stop_token_ids": [211]},
        {"prompt": [[1], [211]]},
        {"n": 1025},
        {"n": 513, "prompt": ["a", "b"]},
    ],
    ids=str,
)
def test_nor_one_that_is_just_out_of_range(request_):
    assert answer_to(request_)[0] == 400


def test_nor_does_the_header_for_priority():
    assert sent_by(CheckedBodies(echo, 0), [("x-vllm-priority", str(10**30))])[0]["status"] == 400


def test_what_agents_send_passes_unchanged():
    request = {"max_tokens": 2**31 - 1, "temperature": 0, "top_p": 1e-10, "top_k": -1, "logprobs": True, "seed": None}
    request |= {"n": 1024, "prompt": [1, 2], "logit_bias": {"210": -1e9}, "thinking": True, "metadata": {"n": 10**30}}
    request |= {"tools": [{"parameters": {"maximum": 1.7e308, "top_k": 10**30}}]}
    assert answer_to(request) == (200, request)


def test_a_port_in_use_is_refused_before_torch_is_imported():
    code = """
        import sys
        sys.modules["torch"] = sys.modules["vllm"] = None
        from _torchwick_startup.command import main
        main()
    """
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_python(code, "serve", "owner/model", "--dtype", "float32", f"--port={port}")
    assert result.returncode == 1
    assert f"port {port} of 127.0.0.1: it is already in use" in result.stderr


def test_so_is_the_port_of_a_server_that_is_still_loading(tmp_path):
    flags = ["--port", str(free_port())]
    (tmp_path / "flags.yaml").write_text(f"port: {flags[1]}")
    with ports.claimed(flags):
        for same in (flags, ["--config", str(tmp_path / "flags.yaml")]):
            with pytest.raises(OSError, match="already in use"), ports.claimed(same):
                pass
        for portless in (["--headless"], ["--help"], ["--uds", str(tmp_path / "socket")]):
            with ports.claimed([*flags, *portless]):
                pass


def test_a_port_is_free_as_soon_as_its_server_has_ended():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(address := listener.getsockname()),
    ):
        # The side that closes first holds the port for another minute.
        listener.accept()[0].close()
    with ports.claimed(["--port", str(address[1])]), socket.create_server(address) as again:
        assert again.getsockname() == address

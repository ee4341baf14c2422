"""What is kept for `previous_response_id`. test_agents.py has a client go on from one."""

import collections
import json
from types import SimpleNamespace

import pytest
from torchwick._vllm.server import responses
from torchwick._vllm.server.responses import MOST_KEPT, keep_the_latest


@pytest.fixture
def serving(monkeypatch):
    monkeypatch.setattr(responses, "MOST_BYTES", 10**6)
    keep_the_latest(serving := SimpleNamespace())
    return serving


def keep(serving, name, messages=(), response="done", events=()):
    serving.msg_store[name] = list(messages)
    serving.event_store[name] = stream = collections.deque(), None
    serving.response_store[name] = response
    stream[0].extend(events)


def names_in(serving):
    assert list(serving.msg_store) == list(serving.response_store) == list(serving.event_store)
    return list(serving.msg_store)


def test_a_response_is_kept_only_as_long_as_its_messages(serving):
    serving.msg_store["slow"] = []
    for number in range(MOST_KEPT + 9):
        keep(serving, number)
    serving.response_store["slow"] = "done"
    assert names_in(serving) == list(range(9, MOST_KEPT + 9))


@pytest.mark.parametrize("part", ["messages", "response", "events"])
@pytest.mark.parametrize(
    "text", [json.dumps("a" * 300_000), json.dumps({"a" * 300_000: 1}), json.dumps([[]] * 4500)], ids=len
)
def test_the_oldest_go_once_the_bytes_are_used_up(serving, part, text):
    for number in range(6):
        keep(serving, number, **{part: [SimpleNamespace(value=json.loads(text))]})
    keep(serving, "small")
    assert names_in(serving) == [3, 4, 5, "small"]


def test_what_is_too_large_by_itself_costs_no_other_response(serving):
    keep(serving, "small")
    keep(serving, "large", response="a" * 10**6)
    with pytest.raises(ValueError, match="set store to false"):
        keep(serving, "long", messages=["a" * 10**6])
    assert names_in(serving) == ["small"]


def test_vllms_own_setting_comes_first(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "0")
    keep_the_latest(serving := SimpleNamespace(enable_store=False))
    assert not serving.enable_store

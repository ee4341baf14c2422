"""What is kept for `previous_response_id`. test_agents.py has a client go on from one."""

from types import SimpleNamespace

from torchwick._vllm.responses import MOST_KEPT, keep_the_latest


def test_a_response_is_kept_only_as_long_as_its_messages():
    keep_the_latest(serving := SimpleNamespace(event_store={}))
    serving.msg_store["slow"] = []
    for number in range(MOST_KEPT + 9):
        serving.msg_store[number] = serving.event_store[number] = []
        serving.response_store[number] = "done"
    serving.response_store["slow"] = "done"
    kept = list(range(9, MOST_KEPT + 9))
    assert list(serving.msg_store) == list(serving.response_store) == list(serving.event_store) == kept


def test_vllms_own_setting_comes_first(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "0")
    keep_the_latest(serving := SimpleNamespace(enable_store=False))
    assert not serving.enable_store

"""`torchwick serve`, through OpenAI's own client and Anthropic's."""

import json
import time

import anthropic
import openai
import psutil
import pytest
import requests
import torch
import transformers

from tests.serving.requests_to import TINY, greedy, prompts, serve
from tests.support.helpers import tiny_model

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def server(shared_server):
    return shared_server


@pytest.fixture(scope="module")
def model(hybrid_folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(hybrid_folder)


@pytest.fixture(scope="module")
def reply(hybrid_folder, model):
    """What transformers answers to the question, in 8 characters."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(hybrid_folder)
    chat = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(greedy(model, [prompt], 8)[0])


def said(server, **options):
    return server.chat(QUESTION, 8, **options).choices[0].message.content


def test_it_listens_only_on_loopback(server):
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    listening = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_it_answers_only_to_its_own_names(server):
    assert server.client.models.list(extra_headers={"Host": "localhost"}).data
    with pytest.raises(openai.PermissionDeniedError, match="TORCHWICK_ALLOWED_HOSTS"):
        server.chat(QUESTION, extra_headers={"Host": "rebound.example"})


def test_a_body_past_the_limit_is_refused(server, reply):
    assert said(server, user="a" * 30 * 2**20) == reply
    with pytest.raises(anthropic.RequestTooLargeError, match="33,554,432 bytes"):
        server.anthropic.messages.create(model=server.model, messages=QUESTION, max_tokens=1, system="a" * 2**25)
    chunks = (b" " * 2**20 for _ in range(33))
    assert requests.post(f"{server.address}/v1/responses", chunks, timeout=300).status_code == 413


def test_old_responses_make_room_for_large_ones(server):
    def ask(**options):
        return server.client.responses.create(model=server.model, input="Hi", max_output_tokens=1, **options).id

    first, *_, last = (ask(metadata={"note": "a" * 30 * 2**20}) for _ in range(5))
    ask(previous_response_id=last)
    with pytest.raises(openai.NotFoundError):
        ask(previous_response_id=first)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", [127, 32000])
def test_a_limit_past_the_context_means_the_rest_of_it(server, stream, limit):
    def last(result):
        return [*result][-1] if stream else result

    chat, options = [{"role": "user", "content": "a" * 110}], {"model": server.model, "stream": stream}
    counted = {"stream_options": {"include_usage": True}} if stream else {}
    for name in ("max_tokens", "max_completion_tokens"):
        usage = last(server.client.chat.completions.create(messages=chat, **{name: limit}, **options, **counted)).usage
        assert usage.total_tokens == 128
    assert last(server.complete([5] * 125, limit, stream=stream)).choices[0].finish_reason == "length"
    response = last(server.client.responses.create(input=chat, max_output_tokens=limit, **options))
    assert (response.response if stream else response).usage.total_tokens == 128
    message = server.anthropic.messages.create(messages=chat, max_tokens=limit, **options)
    message = next(each for each in message if each.type == "message_delta") if stream else message
    assert message.usage.output_tokens == usage.completion_tokens


def test_a_model_that_cannot_think_needs_no_budget(server, reply):
    options = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "extra_body": {"temperature": 0}}
    message = server.anthropic.messages.create(model=server.model, messages=QUESTION, max_tokens=2000, **options)
    assert message.content[0].text.startswith(reply)


def test_chat_streams_and_stops(server, reply):
    assert said(server) == reply
    assert "".join(chunk.choices[0].delta.content or "" for chunk in server.chat(QUESTION, 8, stream=True)) == reply
    assert (said(server, stop=[reply[4:6]]) or "") == reply.partition(reply[4:6])[0]
    assert server.ranks()[0]["dispatches"] > 0


def test_seeds_repeat_and_choices_differ(server):
    def choices():
        result = server.complete("Once upon a time", 4, temperature=1.5, seed=3, n=2, presence_penalty=0.5)
        return [choice.text for choice in result.choices]

    first = choices()
    assert first == choices()
    assert first[0] != first[1]


def test_logprobs_of_the_prompt_and_the_reply(server, model):
    (plain,) = server.complete("The capital of France", 2).choices
    (choice,) = server.complete("The capital of France", 2, logprobs=1, echo=True, extra_body={}).choices
    tokens = torch.tensor([plain.prompt_token_ids + plain.token_ids])
    expected = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.flatten().tolist(), abs=1e-3)


def test_bad_words_are_left_out(server, reply):
    word = reply.split()[0][:2]
    assert word not in said(server, extra_body={"bad_words": [word]})


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": [5] * 129},
        {"prompt": [260]},
        {"prompt": [10**30], "stream": True},
        {"prompt": []},
        {"temperature": -1},
        {"logit_bias": {"999": 1}},
        {"extra_body": {"allowed_token_ids": [999]}},
        {"extra_body": {"stop_token_ids": [999], "min_tokens": 2}},
        {"logprobs": 1, "extra_body": {"logprob_token_ids": [1]}},
    ],
)
def test_a_bad_request_is_refused_and_serving_goes_on(server, model, options):
    with pytest.raises(openai.BadRequestError):
        server.complete(**{"prompt": [5], **options})
    assert server.answers([[5]], 2) == greedy(model, [[5]], 2)


@pytest.mark.parametrize("stream", [False, True])
def test_an_absurd_number_gets_status_400_in_every_api(server, reply, stream):
    for settings in ({"top_k": 10**30}, {"top_p": 1e-300}, {"logit_bias": {"5": "NaN"}}, {"stop_token_ids": [-1]}):
        options = {"model": server.model, "stream": stream, "extra_body": settings}
        (name,) = settings
        with pytest.raises(openai.BadRequestError, match=name):
            server.client.chat.completions.create(messages=QUESTION, **options)
        with pytest.raises(openai.BadRequestError, match=name):
            server.client.responses.create(input=QUESTION, **options)
        with pytest.raises(anthropic.BadRequestError, match=name):
            server.anthropic.messages.create(messages=QUESTION, max_tokens=1, **options)
    assert said(server) == reply


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 2, "top_p": 1e-37, "top_k": 2**32 - 1, "seed": -(2**63)},
        {"temperature": 2, "min_p": 1, "seed": 2**63 - 1},
        {"temperature": 1e-37, "top_k": 1, "logit_bias": {"259": 1 - 2**32}, "stream_interval": 2**32 - 1},
    ],
)
def test_the_most_extreme_numbers_that_pass_give_the_likeliest_tokens(server, reply, settings):
    assert said(server, extra_body=settings) == reply


def test_a_client_that_leaves_frees_its_blocks(server):
    generated = server.metric("generation_tokens_total")
    with server.complete([5], 127, stream=True, n=8, temperature=1) as stream:
        next(stream)
    for _ in range(100):
        if server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0:
            break
        time.sleep(0.1)
    assert server.metric("kv_cache_usage_perc") == 0
    assert server.metric("generation_tokens_total") - generated < 8 * 127


@pytest.mark.slow
@pytest.mark.real_checkpoint
def test_a_trained_model_knows_the_capital_of_france(checkpoint):
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
    wanted = {"name": "answer", "schema": schema | {"additionalProperties": False}}
    limits = ["--max-model-len", 256, "--max-num-seqs", 2, "--max-num-batched-tokens", 16]
    with serve(checkpoint, "--dtype", "float32", *limits) as server:
        assert "Paris" in said(server.wait())
        assert "Paris" not in said(server, extra_body={"bad_words": ["Paris"]})
        result = server.chat(QUESTION, 30, response_format={"type": "json_schema", "json_schema": wanted})
        assert json.loads(result.choices[0].message.content) in ({"city": "Rome"}, {"city": "Paris"})


@pytest.mark.slow
def test_64_clients_get_their_own_answers_through_preemption(saved):
    model, given = tiny_model("Qwen3"), prompts(*range(1, 65))
    limits = ["--max-num-seqs", 16, "--max-num-batched-tokens", 32, "--num-gpu-blocks-override", 24]
    with serve(saved(model), *TINY, *limits) as server:
        memory = server.wait().ranks()[0]["memory"]
        assert server.answers(given, 24) == greedy(model, given, 24)
        assert server.metric("num_preemptions_total") > 0
        assert server.ranks()[0]["memory"] == memory


@pytest.mark.parametrize(
    ("asked", "has_cuda", "ours"), [("", False, True), ("", True, False), ("1", True, True), ("0", False, False)]
)
def test_the_plugin_leaves_other_accelerators_alone_unless_asked(monkeypatch, asked, has_cuda, ours):
    from _torchwick_autoload.vllm import platform

    monkeypatch.setenv("TORCHWICK_VLLM", asked)
    monkeypatch.setattr("vllm.platforms.builtin_platform_plugins", {"cuda": lambda: has_cuda, "cpu": lambda: True})
    assert (platform() is not None) == ours

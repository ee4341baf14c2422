"""`torchwick serve`, through OpenAI's own client."""

import json
import time

import anthropic
import openai
import psutil
import pytest
import torch
import transformers
from helpers import tiny_model
from requests_to import TINY, greedy, prompts, serve

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.real_checkpoint
class TestATrainedModel:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, checkpoint):
        limits = ["--max-model-len", 256, "--max-num-seqs", 2, "--max-num-batched-tokens", 16]
        with serve(checkpoint, "--dtype", "float32", *limits) as server:
            yield server.wait()

    def chat(self, server, **options):
        options = {"temperature": 0, "max_tokens": 8, **options}
        return server.client.chat.completions.create(model=server.model, messages=QUESTION, **options)

    def test_it_listens_only_on_loopback(self, server):
        processes = [root := psutil.Process(server.process.pid), *root.children(recursive=True)]
        listening = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}

    def test_a_model_that_cannot_think_needs_no_budget(self, server):
        client = anthropic.Anthropic(base_url=server.address, api_key="none", max_retries=0)
        options = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "extra_body": {"temperature": 0}}
        reply = client.messages.create(model=server.model, messages=QUESTION, max_tokens=2000, **options)
        assert "Paris" in reply.content[0].text

    def test_chat_streams_and_stops(self, server):
        reply = self.chat(server).choices[0].message.content
        assert "Paris" in reply
        assert "".join(chunk.choices[0].delta.content or "" for chunk in self.chat(server, stream=True)) == reply
        assert self.chat(server, stop=["Paris"]).choices[0].message.content == reply.partition("Paris")[0]
        assert server.ranks()[0]["dispatches"] > 0

    def test_seeds_repeat_and_choices_differ(self, server):
        def choices():
            reply = server.complete("Once upon a time", 4, temperature=1.5, seed=3, n=2, presence_penalty=0.5)
            return [choice.text for choice in reply.choices]

        first = choices()
        assert first == choices()
        assert first[0] != first[1]

    def test_logprobs_of_the_prompt_and_the_reply(self, server, checkpoint):
        (choice,) = server.complete("The capital of France", 2, logprobs=1, echo=True).choices
        tokens = torch.tensor([choice.prompt_token_ids + choice.token_ids])
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        expected = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.flatten().tolist(), abs=1e-3)

    def test_a_json_schema(self, server):
        schema = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
        wanted = {"name": "answer", "schema": schema | {"additionalProperties": False}}
        reply = self.chat(server, max_tokens=30, response_format={"type": "json_schema", "json_schema": wanted})
        assert json.loads(reply.choices[0].message.content) in ({"city": "Rome"}, {"city": "Paris"})

    def test_a_request_with_no_token_to_choose_fails_alone(self, server):
        with pytest.raises(openai.InternalServerError, match="no token can be chosen"):
            self.chat(server, extra_body={"structured_outputs": {"choice": ["Rome"]}, "allowed_token_ids": [5]})
        assert "Paris" in self.chat(server).choices[0].message.content

    def test_bad_words_are_left_out(self, server):
        assert "Paris" not in self.chat(server, extra_body={"bad_words": ["Paris"]}).choices[0].message.content


class TestUnderLoad:
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls):
        return tiny_model("Qwen3")

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, saved, model):
        limits = ["--max-num-seqs", 16, "--max-num-batched-tokens", 32, "--num-gpu-blocks-override", 24]
        with serve(saved(model), *TINY, *limits) as server:
            yield server.wait()

    def test_64_clients_get_their_own_answers_through_preemption(self, server, model):
        given, memory = prompts(*range(1, 65)), server.ranks()[0]["memory"]
        assert server.answers(given, 24) == greedy(model, given, 24)
        assert server.metric("num_preemptions_total") > 0
        assert server.ranks()[0]["memory"] == memory

    @pytest.mark.parametrize(
        "options",
        [
            {"prompt": [5] * 129},
            {"prompt": [211]},
            {"prompt": []},
            {"temperature": -1},
            {"logit_bias": {"999": 1}},
            {"extra_body": {"allowed_token_ids": [999]}},
            {"extra_body": {"stop_token_ids": [999], "min_tokens": 2}},
            {"logprobs": 1, "extra_body": {"logprob_token_ids": [1]}},
        ],
    )
    def test_a_bad_request_is_refused_and_serving_goes_on(self, server, model, options):
        with pytest.raises(openai.BadRequestError):
            server.complete(**{"prompt": [5], **options})
        assert server.answers([[5]], 2) == greedy(model, [[5]], 2)

    def test_a_client_that_leaves_frees_its_blocks(self, server):
        generated = server.metric("generation_tokens_total")
        with server.complete([5], 127, stream=True, n=8, temperature=1) as stream:
            next(stream)
        for _ in range(100):
            if server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0:
                break
            time.sleep(0.1)
        assert server.metric("kv_cache_usage_perc") == 0
        assert server.metric("generation_tokens_total") - generated < 8 * 127


@pytest.mark.parametrize(
    ("asked", "has_cuda", "ours"), [("", False, True), ("", True, False), ("1", True, True), ("0", False, False)]
)
def test_the_plugin_leaves_other_accelerators_alone_unless_asked(monkeypatch, asked, has_cuda, ours):
    from _torchwick_autoload.vllm import platform

    monkeypatch.setenv("TORCHWICK_VLLM", asked)
    monkeypatch.setattr("vllm.platforms.builtin_platform_plugins", {"cuda": lambda: has_cuda, "cpu": lambda: True})
    assert (platform() is not None) == ours

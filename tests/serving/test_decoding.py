"""Steps that only decode, and that the device goes through by itself, against transformers on the CPU."""

import math

import pytest
import torch
import vllm

from tests.serving.edited_requests import check_thoughts, thought_markers
from tests.serving.requests_to import answers, ask, counted_step, greedy, prompts
from tests.support.families import text_model
from tests.support.helpers import tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model("Qwen3", max_position_embeddings=1024)


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, engine, model):
        with engine(model, max_model_len=600, max_num_seqs=3, reasoning_config=thought_markers()) as llm:
            yield llm

    def test_they_go_on_into_new_blocks_and_a_longer_table(self, llm, model):
        (long,) = prompts(490)
        ask(llm, [long], max_tokens=1)
        given = [long, *prompts(1, 5)]
        assert answers(llm, given, max_tokens=40) == greedy(model, given, 40)

    def test_each_is_one_submission(self, llm):
        options = {"temperature": 1, "top_k": 5, "repetition_penalty": 1.1}
        ask(llm, prompts(2, 3), **options)
        counts = counted_step(lambda count: ask(llm, prompts(2, 3), max_tokens=count, **options))
        assert (counts["submits"], counts["readbacks"]) == (1, 1)

    @pytest.mark.parametrize("least", [1, 2, 3, 9])
    def test_a_ban_ends_at_min_tokens(self, llm, least):
        (tokens,) = answers(llm, prompts(3), max_tokens=20, logit_bias={5: 100}, stop_token_ids=[5], min_tokens=least)
        assert tokens.index(5) == least

    @pytest.mark.parametrize("budget", [0, 1, 2, 3, 6])
    def test_a_thought_ends_at_its_budget(self, llm, model, budget):
        check_thoughts(llm, model, budget)

    def test_they_go_on_under_a_budget(self, llm, model):
        check_thoughts(llm, model, 20, allowed_token_ids=None)

    def test_a_request_that_stops_leaves_nothing_to_the_next_in_its_row(self, llm, model):
        given = prompts(*range(1, 9))
        whole = greedy(model, given, 14, repetition_penalty=1.3)
        stops = [tokens[3 + number] for number, tokens in enumerate(whole)]
        settings = {"temperature": 0, "max_tokens": 14, "repetition_penalty": 1.3}
        params = [vllm.SamplingParams(stop_token_ids=[stop], **settings) for stop in stops]
        results = llm.generate([{"prompt_token_ids": each} for each in given], params, use_tqdm=False)
        expected = [tokens[: tokens.index(stop) + 1] for tokens, stop in zip(whole, stops, strict=True)]
        assert [list(each.outputs[0].token_ids) for each in results] == expected


def test_a_request_that_fails_in_one_fails_alone(engine):
    model, given = text_model("qwen3.5"), prompts(4, 6)
    failing, other = greedy(model, given, 12)
    with torch.no_grad():
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.model.embed_tokens.weight[failing[5]] = math.nan
    with engine(model) as llm:
        failed, whole = (each.outputs[0] for each in ask(llm, given, max_tokens=12))
    assert (failed.finish_reason, list(failed.token_ids), list(whole.token_ids)) == ("error", failing[:6], other)

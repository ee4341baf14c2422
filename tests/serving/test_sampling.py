"""Sampling parameters, against their definitions applied to transformers' logits."""

import pytest
import torch
import transformers
import vllm

from tests.serving.edited_requests import check_mixed_requests, thought_markers
from tests.serving.requests_to import PROMPTS, answers, ask, greedy, prompts
from tests.support.helpers import stat, tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model("Qwen3").requires_grad_(False)


@pytest.fixture(scope="module")
def llm(engine, model):
    options = {"max_num_seqs": 96, "max_num_batched_tokens": 96, "max_logprobs": -1}
    with engine(model, reasoning_config=thought_markers(), **options) as llm:
        yield llm


def next_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0, -1]


def test_the_repetition_penalty(llm, model):
    assert answers(llm, PROMPTS, repetition_penalty=1.7) == greedy(model, PROMPTS, repetition_penalty=1.7)


def test_biases_penalties_budgets_and_allowed_tokens_in_one_batch(llm, model):
    check_mixed_requests(llm, model, 70, biases={9: 4.0, 41: -1.0})
    assert stat("shaders_compiled") == stat("plans_compiled") == 0


def test_min_tokens_holds_back_a_stop_token(llm):
    (tokens,) = answers(llm, PROMPTS[:1], logit_bias={5: 100}, stop_token_ids=[5], min_tokens=4)
    assert tokens.index(5) == 4 == len(tokens) - 1


@pytest.mark.parametrize("count", [3, 30, -1])
def test_logprobs_are_those_before_any_setting(llm, model, count):
    for prompt, result in zip(
        PROMPTS, ask(llm, PROMPTS, temperature=2, logit_bias={7: 2}, logprobs=count), strict=True
    ):
        (choice,) = result.outputs
        for number, (token, given) in enumerate(zip(choice.token_ids, choice.logprobs, strict=True)):
            expected = next_logits(model, prompt + choice.token_ids[:number]).log_softmax(0)
            assert given.keys() == {token, *expected.topk(count % 212).indices.tolist()}
            assert [each.logprob for each in given.values()] == pytest.approx(expected[list(given)].tolist(), abs=1e-4)
            assert given[token].rank == (expected >= expected[token]).sum()


def test_a_seed_gives_the_same_tokens_in_any_company(llm):
    seeded = vllm.SamplingParams(seed=11, max_tokens=10, top_p=0.9)
    others = [vllm.SamplingParams(temperature=0), vllm.SamplingParams(top_k=3), vllm.SamplingParams(min_p=0.2)]
    together = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], [*others, seeded], use_tqdm=False)
    assert answers(llm, PROMPTS[3:], temperature=1, seed=11, top_p=0.9) == [together[3].outputs[0].token_ids]
    assert answers(llm, PROMPTS[3:], temperature=1, seed=12, top_p=0.9) != [together[3].outputs[0].token_ids]
    assert answers(llm, PROMPTS[:1], max_tokens=16) == [together[0].outputs[0].token_ids]


@pytest.mark.parametrize(
    ("options", "filters"),
    [
        ({}, []),
        ({"top_k": 9}, [transformers.TopKLogitsWarper(9)]),
        ({"top_p": 0.4}, [transformers.TopPLogitsWarper(0.4)]),
        (
            {"min_p": 0.1, "top_k": 100, "top_p": 0.7},
            [
                transformers.MinPLogitsWarper(0.1),
                transformers.TopKLogitsWarper(100),
                transformers.TopPLogitsWarper(0.7),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution(llm, model, options, filters):
    draws = torch.tensor(answers(llm, PROMPTS[:1], n=1000, max_tokens=1, temperature=0.5, seed=0, **options))
    scores = transformers.LogitsProcessorList(filters)(None, next_logits(model, PROMPTS[0])[None] / 0.5)
    expected, seen = len(draws) * scores[0].softmax(0), draws.flatten().bincount(minlength=211)
    assert not seen[expected == 0].any()
    assert seen[expected > 12].all()
    common = expected > 5
    assert ((seen - expected).square() / expected)[common].sum() < common.sum() + 5 * (2 * common.sum()).sqrt()


def test_requests_share_blocks_that_are_filled_in_the_same_step(llm, model):
    given = prompts(33) * 3
    results = ask(llm, given)
    assert [result.num_cached_tokens for result in results] == [0, 32, 32]
    assert [result.outputs[0].token_ids for result in results] == greedy(model, given)


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_extreme_values_leave_the_engine_running(llm, model, penalty):
    ask(llm, PROMPTS, temperature=0.01, repetition_penalty=penalty, min_p=1, seed=2**63 - 1)
    assert answers(llm, PROMPTS) == greedy(model, PROMPTS)

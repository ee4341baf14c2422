"""Requests with penalties, biases, masks and budgets, against the definitions of those on transformers' logits."""

import collections
import random

import torch
import transformers
import vllm
from vllm.config import ReasoningConfig

from tests.serving.requests_to import prompts

OPEN, CLOSE, HURRY = 40, 41, 9


def thought_markers():
    """For an engine without a tokenizer. A thought that is cut short ends with two tokens."""
    config = ReasoningConfig()
    config._reasoning_start_token_ids, config._natural_reasoning_end_token_ids = [OPEN], [CLOSE]
    config._reasoning_end_token_ids = [HURRY, CLOSE]
    return config


def is_over_budget(tokens, budget):
    length = None
    for token in tokens:
        length = 0 if token == OPEN else None if token == CLOSE or length is None else length + 1
    return None not in (budget, length) and length >= budget


def by_definition(model, prompt, params):
    tokens = list(prompt)
    for _ in range(params.max_tokens):
        if is_over_budget(tokens, params.thinking_token_budget):
            tokens.append(CLOSE if tokens[-1] == HURRY else HURRY)
            continue
        scores = model(torch.tensor([tokens])).logits[0, -1].detach()
        for token, bias in (params.logit_bias or {}).items():
            scores[token] += bias
        penalty = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
        scores = penalty(torch.tensor([tokens]), scores[None])[0]
        for token, count in collections.Counter(tokens[len(prompt) :]).items():
            scores[token] -= params.frequency_penalty * count + params.presence_penalty
        tokens.append(max(params.allowed_token_ids or range(len(scores)), key=scores.__getitem__))
    return tokens[len(prompt) :]


def mixed_requests(count, biases):
    """Of different lengths, so that request slots are taken again while others go on."""
    draws = random.Random(0)
    choices = {
        "repetition_penalty": [1.0, 0.7, 1.4],
        "presence_penalty": [0, 0, -0.8, 1.5],
        "frequency_penalty": [0, -0.1, 0.6],
        "logit_bias": [None, biases],
        "allowed_token_ids": [None, [3, HURRY, OPEN, CLOSE, 200]],
        "thinking_token_budget": [None, None, 0, 2, 5],
        "max_tokens": range(2, 20),
    }
    settings = [{name: draws.choice(values) for name, values in choices.items()} for _ in range(count)]
    given = [[*each, OPEN][: len(each) + draws.randrange(2)] for each in prompts(*draws.choices(range(1, 16), k=count))]
    return given, [vllm.SamplingParams(temperature=0, **each) for each in settings]


def check_mixed_requests(llm, model, count, biases=None):
    """The engine needs `thought_markers`. vLLM refuses biases together with drafts."""
    check_requests(llm, model, *mixed_requests(count, biases))


def check_requests(llm, model, given, params):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in given], params, use_tqdm=False)
    expected = [by_definition(model, *request) for request in zip(given, params, strict=True)]
    assert [list(each.outputs[0].token_ids) for each in results] == expected


def check_thoughts(llm, model, budget, **options):
    """With so few tokens to choose from, thoughts open and close by themselves too."""
    settings = {"max_tokens": 30, "frequency_penalty": 0.4, "allowed_token_ids": [3, 4, HURRY, OPEN, CLOSE, 200]}
    params = vllm.SamplingParams(temperature=0, thinking_token_budget=budget, **settings | options)
    for prompt in ([5, OPEN], [OPEN, 8, CLOSE, 7]):
        check_requests(llm, model, [prompt], [params])

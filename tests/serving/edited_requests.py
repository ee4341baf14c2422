"""Requests with penalties, biases and masks, against the definitions of those on transformers' logits."""

import collections
import random

import torch
import transformers
import vllm
from requests_to import prompts


def by_definition(model, prompt, params):
    tokens = list(prompt)
    for _ in range(params.max_tokens):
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
    """Of different lengths, so that seats are taken again while others go on."""
    draws = random.Random(0)
    choices = {
        "repetition_penalty": [1.0, 0.7, 1.4],
        "presence_penalty": [0, 0, -0.8, 1.5],
        "frequency_penalty": [0, -0.1, 0.6],
        "logit_bias": [None, biases],
        "allowed_token_ids": [None, [3, 9, 40, 41, 200]],
        "max_tokens": range(2, 20),
    }
    settings = [{name: draws.choice(values) for name, values in choices.items()} for _ in range(count)]
    given = prompts(*draws.choices(range(1, 16), k=count))
    return given, [vllm.SamplingParams(temperature=0, **each) for each in settings]


def check_mixed_requests(llm, model, count, biases=None):
    """vLLM refuses biases together with drafts."""
    given, params = mixed_requests(count, biases)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in given], params, use_tqdm=False)
    expected = [by_definition(model, *request) for request in zip(given, params, strict=True)]
    assert [list(each.outputs[0].token_ids) for each in results] == expected

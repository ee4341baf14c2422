"""Random combinations of a model's features and a call's, over two turns, against transformers on the CPU."""

import copy
import random

import peft
import pytest
import torch
import torchwick
import transformers
from torchwick._hf.drafts import always_the_most
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT

from tests.support.families import TEXT, text_model
from tests.support.helpers import DEVICE, small_sizes, stat

# LongRoPE's keys depend on where a turn ends, so a reply from the whole text is no reference for it.
NAMES = [name for name in TEXT if name not in ("phi-3", "llama-long-rope")]


@pytest.fixture(autouse=True)
def small_edges(monkeypatch):
    """Short texts then cross chunks and grow the cache. Three rows get chunks of 40, which is no bucket."""
    small_sizes(monkeypatch, chunk_tokens=128, few_keys=64)


def random_model(name, chance):
    windowed = "sliding_window" in TEXT[name][1]
    model = text_model(name, **{"sliding_window": chance.choice([5, 24, 70])} if windowed else {})
    if chance.random() < 0.3:
        settings = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, settings).eval()
    return model


def random_options(chance):
    choices = {
        "repetition_penalty": 1.3,
        "min_new_tokens": 3,
        "eos_token_id": chance.sample(range(1, 211), 12),
        "max_time": 1e6,
    }
    options = {name: value for name, value in choices.items() if chance.random() < 0.4}
    return options | {"max_new_tokens": chance.choice([2, 7, 11]), "do_sample": False}


def compare_two_turns(name, seed):
    chance = random.Random(f"{name} {seed}")
    reference, rows = random_model(name, chance), chance.choice([1, 1, 2, 3, 3])
    model = torchwick.optimize(copy.deepcopy(reference))
    kept = {CACHE_ARGUMENT: transformers.DynamicCache(config=model.config)} if chance.random() < 0.6 else {}
    tokens = torch.randint(1, 211, (rows, chance.choice([1, 9, 40, 58, 63, 64, 81, 120])))
    padding = torch.tensor([[chance.randrange(tokens.shape[1]) * (row > 0)] for row in range(rows)])
    for _ in range(2):
        mask, options = (torch.arange(tokens.shape[1]) >= padding).long(), random_options(chance)
        drafts = {"prompt_lookup_num_tokens": 2} if rows == 1 and chance.random() < 0.5 else {}
        expected = reference.generate(input_ids=tokens, attention_mask=mask, **options)
        inputs = {"input_ids": tokens.to(DEVICE), "attention_mask": mask.to(DEVICE)}
        with always_the_most():
            assert model.generate(**inputs, **options, **drafts, **kept).tolist() == expected.tolist()
        # A repeat of the text gives the lookup something to draft.
        tokens = torch.cat([expected, tokens[:, -chance.choice([1, 5, 41]) :]], dim=1)
    assert stat("dispatches") > 0


@pytest.mark.parametrize(("name", "seed"), [("qwen3.5", 0), ("qwen3.5", 1), ("gemma-3", 0), ("gemma-3", 1)])
def test_features_in_combination(name, seed):
    compare_two_turns(name, seed)


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("seed", range(2, 10))
@pytest.mark.parametrize("name", NAMES)
def test_many_more_combinations(name, seed):
    compare_two_turns(name, seed)

"""Other threads, Ctrl-C and errors in the middle of generate() leave the model and the cache whole."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torchwick._decoding.paging import Slots
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT

from tests.support.generation import PROMPT, generate
from tests.support.helpers import assert_same
from tests.support.hybrids import pair, states_of

pytestmark = pytest.mark.filterwarnings("ignore:.*NoRepeatNGram")
SLOW = {"no_repeat_ngram_size": 3}


@torch.no_grad()
def forward_and_slow_loop(model):
    return model(PROMPT.to(model.device)).logits, generate(model, max_new_tokens=2, **SLOW)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "llama-long-rope"])
def test_another_thread_runs_the_model_in_the_middle_of_each_recording(name, monkeypatch):
    (reference, model), usual, seen = pair(name), Slots.visible, []

    def pause(slots, window):
        if not slots._bounds:
            seen.append(pool.submit(forward_and_slow_loop, model).result())
        return usual(slots, window)

    monkeypatch.setattr(Slots, "visible", pause)
    with ThreadPoolExecutor(1) as pool:
        assert generate(model).tolist() == generate(reference).tolist()
    assert len(seen) >= 3
    assert_same(seen, [forward_and_slow_loop(reference)] * len(seen), 1e-3)


@pytest.mark.parametrize("options", [{}, SLOW], ids=["fast", "slow"])
@pytest.mark.parametrize("name", ["qwen3.5", "gemma-3"])
def test_ctrl_c_after_any_write_to_a_kept_cache_leaves_it_as_it_was(name, options, monkeypatch):
    reference, model = pair(name)
    cache, writes, stop_at = transformers.DynamicCache(config=model.config), itertools.count(1), 0

    def interrupting(usual):
        def write(self, *args, **kwargs):
            result = usual(self, *args, **kwargs)
            if self is cache and next(writes) == stop_at:
                raise KeyboardInterrupt
            return result

        return write

    for method in ("update", "update_conv_state", "update_recurrent_state"):
        monkeypatch.setattr(transformers.DynamicCache, method, interrupting(getattr(transformers.DynamicCache, method)))
    prompt, options = PROMPT, options | {"max_new_tokens": 2}
    # The first turn starts from an empty cache.
    for _ in range(2):
        before, expected = [each.cpu() for each in states_of(cache)], generate(reference, prompt, **options)
        for stop_at in itertools.count(1):  # noqa: B007
            writes = itertools.count(1)
            try:
                tokens = generate(model, prompt, **options, **{CACHE_ARGUMENT: cache})
                break
            except KeyboardInterrupt:
                assert_same(states_of(cache), before, 0)
        assert stop_at > 2
        assert tokens.tolist() == expected.tolist()
        prompt = torch.cat([expected, PROMPT[:, :3]], dim=1)

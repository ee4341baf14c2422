"""generate() with drafts, against transformers' plain generate() on the CPU."""

import copy

import pytest
import torch
import torchwick
import transformers
from torchwick._decoding.generation import Generation
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT

from tests.support.checkpoints_on_disk import byte_tokenizer
from tests.support.drafts import (
    blurred,
    counts,
    expected_counts,
    fixed_rounds,  # noqa: F401 - a fixture.
)
from tests.support.families import text_model
from tests.support.generation import PADDED, PROMPT, Collector, generate
from tests.support.helpers import DEVICE, assert_same, small_sizes, stat, tiny_model
from tests.support.hybrids import assert_same_state


class Trio:
    def __init__(self, reference, drafter=None):
        self.reference, self.drafter = reference, blurred(reference) if drafter is None else drafter
        self.model = torchwick.optimize(copy.deepcopy(reference))
        self.switches = {"assistant_model": copy.deepcopy(self.drafter).to(DEVICE), "num_assistant_tokens": 3}

    def generate(self, prompt=PROMPT, **options):
        torch.webgpu.reset_stats()
        return generate(self.model, prompt, **self.switches | options)

    def compare(self, prompt=PROMPT, **options):
        expected = generate(self.reference, prompt, **options)
        assert self.generate(prompt, **options).tolist() == expected.tolist()
        return expected


@pytest.fixture(scope="module")
def plain():
    return Trio(tiny_model("Qwen2", tie_word_embeddings=False, vocab_size=256))


@pytest.fixture(scope="module")
def hybrid():
    return Trio(text_model("qwen3.5", vocab_size=256))


def guesses_of(drafter):
    return lambda text, count: generate(drafter, text, attention_mask=None, max_new_tokens=count)[0, -count:].tolist()


@pytest.mark.usefixtures("gpu_kernels")
@pytest.mark.parametrize("name", ["qwen3.5-moe", "granite-4", "gemma-3"])
@pytest.mark.slow_except("granite-4", "gemma-3")
def test_an_assistant_of_any_kind_drafts_what_it_would_on_the_cpu_and_changes_nothing(name):
    trio = Trio(text_model(name))
    text = trio.compare(max_new_tokens=24)
    assert counts() == expected_counts(text, guesses_of(trio.drafter))


def test_a_round_has_one_readback_and_a_second_call_no_new_plan(plain):
    plain.generate(max_new_tokens=1)
    before_the_reply = stat("readbacks")
    plain.compare(max_new_tokens=40)
    plain.generate(max_new_tokens=40)
    assert stat("plans_compiled") == 0
    assert stat("readbacks") - before_the_reply == 39 - stat("drafts_accepted") < 30


@pytest.mark.parametrize("count", [1, 40])
def test_lookup_drafts_what_a_text_repeats(count):
    reference = tiny_model("Qwen2", tie_word_embeddings=True, num_hidden_layers=1)
    trio = Trio(reference)
    trio.switches = {"prompt_lookup_num_tokens": count}
    trio.compare(max_new_tokens=80)
    assert 10 < stat("drafts_accepted") <= stat("drafts_checked")


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_any_end_inside_a_round_is_exact_for_the_streamer_and_the_cache(kind, request):
    trio, tokenizer = request.getfixturevalue(kind), byte_tokenizer()
    reply = trio.compare()[0, PROMPT.shape[1] :].tolist()
    words = [text for token in reply if (text := tokenizer.decode(token)).isascii()]
    stops = [{"stop_strings": word, "tokenizer": tokenizer} for word in words]
    assert len(stops) > 2
    for stop in stops + [{"eos_token_id": token} for token in reply[:8]] + [{"max_new_tokens": 7}]:
        expected, streamer = generate(trio.reference, return_dict_in_generate=True, **stop), Collector()
        # The model itself accepts all drafts, so that most ends lie inside a round.
        actual = trio.generate(return_dict_in_generate=True, streamer=streamer, assistant_model=trio.model, **stop)
        assert [streamer.tokens] == actual.sequences.tolist() == expected.sequences.tolist()
        assert_same_state(actual[CACHE_ARGUMENT], expected[CACHE_ARGUMENT])


def test_penalties_and_minimum_lengths_count_the_drafts_before_a_token():
    trio = Trio(tiny_model("Qwen2", tie_word_embeddings=True, num_hidden_layers=1))
    options = {"repetition_penalty": 1.5, "max_new_tokens": 30}
    end = generate(trio.reference, **options)[0, PROMPT.shape[1] + 4].item()
    for least in (4, 5, 6):
        trio.compare(**options, eos_token_id=end, min_new_tokens=least)
    trio.compare(**options, eos_token_id=end, min_new_tokens=30)
    assert 0 < stat("drafts_accepted") < stat("drafts_checked")


def test_a_seed_draws_the_same_reply_with_and_without_drafts(plain):
    options = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "max_new_tokens": 30}
    replies = []
    for run in (lambda: generate(plain.model, **options), lambda: plain.generate(**options)):
        torch.manual_seed(5)
        replies.append((run().tolist(), torch.rand(2, device=DEVICE).tolist()))
    assert replies[0] == replies[1]
    assert 0 < stat("drafts_accepted") < stat("drafts_checked")


def test_drafted_samples_follow_the_models_distribution(plain):
    """Given the tokens before it, each token's rank among the three best has a known chance."""
    options = {"do_sample": True, "top_k": 3, "temperature": 0.5}
    texts = torch.cat([plain.generate(max_new_tokens=100, **options).cpu() for _ in range(5)])
    assert stat("drafts_accepted") > 20
    with torch.no_grad():
        best = plain.reference(texts[:, :-1]).logits[:, PROMPT.shape[1] - 1 :].topk(3)
    seen = (best.indices == texts[:, PROMPT.shape[1] :, None]).sum((0, 1))
    expected = (best.values / 0.5).softmax(-1).sum((0, 1))
    assert seen.sum() == 500
    assert ((seen - expected).square() / expected).sum() < 14


def test_rounds_go_on_while_the_state_grows_and_stop_where_the_drafters_context_ends(plain, monkeypatch):
    small_sizes(monkeypatch, few_keys=32)
    trio = Trio(plain.reference)
    text = trio.compare(max_new_tokens=70)
    assert counts() == expected_counts(text, guesses_of(trio.drafter))
    trio.switches["assistant_model"].config.max_position_embeddings = 40
    trio.compare(max_new_tokens=70)
    assert 0 < stat("drafts_checked") <= expected_counts(text[:, :41], guesses_of(trio.drafter))[0]


@pytest.mark.parametrize("name", ["phi-3", "llama-long-rope"])
def test_no_round_crosses_the_place_where_rope_changes(name):
    trio = Trio(text_model(name, num_hidden_layers=1))
    # Older versions of transformers lose Phi's whole text when they drop its cache.
    trio.reference.generation_config.use_cache = name != "phi-3"
    for length in (3, 4, 5):
        trio.compare(PROMPT[:, :length], max_new_tokens=16)
        assert stat("drafts_checked") > 0


def test_a_padded_prompt_and_one_of_embeddings(plain):
    plain.compare(PADDED[:1])
    assert stat("drafts_accepted") > 0
    embeddings = torch.randn(1, 7, 64)
    expected = plain.reference.generate(inputs_embeds=embeddings, max_new_tokens=9)
    for switches in (plain.switches, {"prompt_lookup_num_tokens": 3}):
        actual = plain.model.generate(inputs_embeds=embeddings.to(DEVICE), max_new_tokens=9, **switches)
        assert actual.tolist() == expected.tolist()


def ends_in_some_rows(trio, **options):
    """Two tokens that end the rows of a batch at different places."""
    replies = generate(trio.reference, PADDED, **options)[:, PADDED.shape[1] :]
    return [replies[0, 2].item(), replies[-1, 9].item()]


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
@pytest.mark.parametrize("lookup", [False, True], ids=["assistant", "lookup"])
def test_each_row_of_a_batch_has_its_own_drafts(kind, lookup, request):
    trio = copy.copy(request.getfixturevalue(kind))
    # So few tokens are left that the texts repeat themselves.
    options = {"max_new_tokens": 30, "repetition_penalty": 1.1, "suppress_tokens": list(range(5, 256)) * lookup or None}
    trio.switches = {"prompt_lookup_num_tokens": 3} if lookup else trio.switches
    trio.compare(PADDED, **options)
    assert len(PADDED) < stat("drafts_accepted") < stat("drafts_checked")
    trio.compare(PADDED, **options, eos_token_id=ends_in_some_rows(trio, **options))


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_batchs_cache_and_scores_are_exact_with_drafts(kind, request):
    trio, options = request.getfixturevalue(kind), {"max_new_tokens": 14, "repetition_penalty": 1.2}
    options |= {
        "eos_token_id": ends_in_some_rows(trio, **options),
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    expected, actual = (
        generate(trio.reference, PADDED, **options),
        trio.generate(PADDED, assistant_model=trio.model, **options),
    )
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert stat("drafts_accepted") > len(PADDED)
    assert_same(actual.scores, expected.scores, 1e-3)
    assert_same_state(actual[CACHE_ARGUMENT], expected[CACHE_ARGUMENT])


def test_bad_words_see_the_drafts(plain):
    reply = plain.compare(max_new_tokens=20)[0, PROMPT.shape[1] :].tolist()
    for first in range(4):
        plain.compare(max_new_tokens=20, bad_words_ids=[reply[first : first + 2], reply[first + 5 : first + 8]])
    assert stat("drafts_accepted") > 0


def test_an_assistant_reads_a_chat_once(plain, monkeypatch):
    cache, known, prepare = transformers.DynamicCache(), [], Generation.prepare
    first = plain.generate(PROMPT.repeat(1, 4), **{CACHE_ARGUMENT: cache}).cpu()
    monkeypatch.setattr(
        Generation, "prepare", lambda *given: known.append(given[0]._drafts.computed) or prepare(*given)
    )
    prompt = torch.cat([first, PROMPT], dim=1)
    text = plain.generate(prompt, max_new_tokens=20, attention_mask=None, **{CACHE_ARGUMENT: cache}).cpu()
    assert counts() == expected_counts(text, guesses_of(plain.drafter), prompt.shape[1])
    assert known[0] >= first.shape[1] - 4


def test_a_drafter_that_gives_nan_costs_only_drafts(plain):
    broken = copy.deepcopy(plain.drafter)
    broken.model.norm.weight.data[0] = torch.nan
    assert plain.generate(assistant_model=broken.to(DEVICE)).tolist() == generate(plain.reference).tolist()


def test_the_count_of_drafts_adapts_to_a_drafter_that_is_never_right(plain):
    stranger = copy.deepcopy(plain.reference)
    stranger.lm_head.weight.data *= -1
    text = plain.generate(assistant_model=stranger.to(DEVICE), max_new_tokens=100, num_assistant_tokens=15)
    assert text.tolist() == generate(plain.reference, max_new_tokens=100).tolist()
    assert stat("drafts_accepted") == 0 < stat("drafts_checked") < 50


def test_a_vocabulary_may_differ_only_in_its_padding(plain):
    drafter = copy.deepcopy(plain.drafter)
    drafter.resize_token_embeddings(240)
    drafter, expected = drafter.to(DEVICE), generate(plain.reference).tolist()
    with pytest.raises(ValueError, match="different tokenizers"):
        plain.generate(assistant_model=drafter)
    tokenizers = {"tokenizer": byte_tokenizer(), "assistant_tokenizer": byte_tokenizer()}
    assert plain.generate(assistant_model=drafter, **tokenizers).tolist() == expected
    assert stat("drafts_accepted") > 0


def test_requests_that_cannot_be_drafted_for(plain, hybrid):
    with pytest.raises(ValueError, match="1 or more"):
        plain.generate(num_assistant_tokens=0)
    for trio in (plain, hybrid):
        with pytest.warns(torchwick.SlowLoopWarning, match="assistant is on another device"):
            text = trio.generate(assistant_model=trio.drafter, max_new_tokens=4)
        assert text.tolist() == generate(trio.reference, max_new_tokens=4).tolist()

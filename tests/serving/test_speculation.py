"""Drafts from the text so far, and from a hybrid's own head, against transformers on the CPU."""

import pytest
import torch
from torchwick._vllm.runner.generation import Runner
from vllm.sampling_params import StructuredOutputsParams

from tests.serving.edited_requests import check_mixed_requests, check_thoughts, thought_markers
from tests.serving.requests_to import PROMPTS, answers, ask, greedy, metric, prompts
from tests.support.checkpoints_on_disk import byte_tokenizer, saved
from tests.support.helpers import stat, tiny_model
from tests.support.mtp_heads import add_to_checkpoint, checkpoint_tensors, drafts_after, with_head

# So few that the text repeats itself.
ALLOWED = [10, 20, 30]


def some_drafts_were_right(llm):
    return 0 < metric(llm, "spec_decode_num_accepted_tokens") < metric(llm, "spec_decode_num_draft_tokens")


class TestAHybridsHead:
    @pytest.fixture(scope="class")
    @classmethod
    def models(cls):
        return with_head("qwen3.5", vocab_size=257)

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, engine, models, tmp_path_factory):
        folder = add_to_checkpoint(
            saved(tmp_path_factory.mktemp("qwen"), models[0], byte_tokenizer("<end>", eos_token="<end>")),
            checkpoint_tensors(models[1]),
        )
        speculation = {"method": "mtp", "num_speculative_tokens": 2}
        options = {"max_num_seqs": 2, "disable_log_stats": False, "skip_tokenizer_init": False}
        with engine(folder, speculative_config=speculation, reasoning_config=thought_markers(), **options) as llm:
            yield llm

    def test_drafts_are_the_heads_own_and_change_no_output(self, llm, models, proposals):
        given = [*PROMPTS, PROMPTS[3] + [7]]
        assert answers(llm, given, max_tokens=12) == greedy(models[0], given, 12)
        assert len(proposals) > 15
        expected = [drafts_after(*models, torch.tensor([text]), 2) for text, _ in proposals]
        assert [drafts for _, drafts in proposals] == expected
        assert some_drafts_were_right(llm)
        assert stat("shaders_compiled") == stat("plans_compiled") == 0

    @pytest.mark.parametrize("options", [{"temperature": 1}, {"presence_penalty": 1, "min_tokens": 5}])
    def test_a_step_is_one_readback(self, llm, monkeypatch, options):
        steps, sample = [], Runner.sample
        monkeypatch.setattr(Runner, "sample", lambda *given: steps.append(1) or sample(*given))
        ask(llm, PROMPTS, **options)
        assert len(steps) - 1 <= stat("readbacks") <= len(steps) + 1

    def test_a_round_is_queued_before_the_last_one_is_read(self, llm, models, monkeypatch):
        readbacks, sample = [], Runner.sample
        monkeypatch.setattr(Runner, "sample", lambda *given: [sample(*given), readbacks.append(stat("readbacks"))][0])
        assert answers(llm, PROMPTS[1:2], max_tokens=20) == greedy(models[0], PROMPTS[1:2], 20)
        assert readbacks == [0, *range(len(readbacks) - 1)]
        assert stat("drafts_accepted") > 0

    def test_penalties_see_the_drafts(self, llm, models):
        check_mixed_requests(llm, models[0], 12)

    @pytest.mark.parametrize("budget", [0, 1, 4])
    def test_a_thoughts_budget_counts_the_drafts(self, llm, models, budget):
        check_thoughts(llm, models[0], budget)

    def test_bad_words_see_the_drafts(self, llm, models):
        tokenizer, allowed = llm.get_tokenizer(), byte_tokenizer().convert_tokens_to_ids(list("abc"))
        words = ["aa", "bb", "cc"]
        options = {"bad_words_ids": tokenizer(words).input_ids, "prefix_allowed_tokens_fn": lambda *_: allowed}
        expected = greedy(models[0], PROMPTS[:2], **options)
        assert answers(llm, PROMPTS[:2], bad_words=words, allowed_token_ids=allowed) == expected

    def test_a_grammar_sees_the_drafts(self, llm, models):
        digits = byte_tokenizer().convert_tokens_to_ids(list("0123456789"))
        expected = greedy(models[0], PROMPTS, prefix_allowed_tokens_fn=lambda *_: digits)
        assert answers(llm, PROMPTS, structured_outputs=StructuredOutputsParams(regex="[0-9]{20}")) == expected


def test_lookup_proposes_what_followed_before(engine, gpu_kernels, proposals):
    model, given = tiny_model("Qwen3"), prompts(1, 9, 30)
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 2, "prompt_lookup_max": 3}
    options = {"max_num_seqs": 2, "disable_log_stats": False, "reasoning_config": thought_markers()}
    with engine(model, speculative_config=speculation, **options) as llm:
        expected = greedy(model, given, 30, prefix_allowed_tokens_fn=lambda *_: ALLOWED)
        assert answers(llm, given, max_tokens=30, allowed_token_ids=ALLOWED) == expected
        assert some_drafts_were_right(llm)
        check_mixed_requests(llm, model, 12)
    for text, drafts in proposals:
        matches = [
            (size, end) for size in (2, 3) for end in range(size, len(text)) if text[end - size : end] == text[-size:]
        ]
        assert drafts == (text[max(matches)[1] :] * 2)[:2]


def test_the_count_of_drafts_adapts_to_a_head_that_is_never_right(engine, tmp_path):
    model, head = with_head("qwen3.5")
    tensors = {
        name: -values if name == "mtp.fc.weight" else values for name, values in checkpoint_tensors(head).items()
    }
    speculation = {"method": "mtp", "num_speculative_tokens": 3}
    with engine(
        add_to_checkpoint(saved(tmp_path, model), tensors), adapts=True, speculative_config=speculation, max_num_seqs=1
    ) as llm:
        assert answers(llm, PROMPTS[1:2], max_tokens=100) == greedy(model, PROMPTS[1:2], 100)
    # A fixed count would verify three for each token. How far below that it stays follows the clock.
    assert stat("drafts_accepted") < 5 and 0 < stat("drafts_checked") < 3 * 95


def test_a_model_without_a_head_is_refused(engine):
    speculation = {"method": "mtp", "num_speculative_tokens": 2}
    with (
        pytest.raises(ValueError, match="needs an MTP head"),
        engine(tiny_model("Qwen3"), speculative_config=speculation),
    ):
        pass

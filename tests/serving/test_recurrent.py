"""A hybrid model under vLLM's scheduler, against transformers on the CPU."""

import pytest
import torch
import vllm
from torchwick._vllm.runner import cache_size

from tests.serving.requests_to import (
    answers,
    ask,
    check_against,
    check_step_against_fast_path,
    greedy,
    metric,
    passes_of,
    prompts,
)
from tests.support.families import text_model


@pytest.fixture(scope="module")
def model():
    return text_model("qwen3.5-moe")


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, engine, model):
        with engine(model, num_gpu_blocks_override=14, disable_log_stats=False) as llm:
            yield llm

    def test_prompts_in_chunks(self, llm, model):
        check_against(llm, model)

    def test_a_later_turn_goes_on_from_a_snapshot(self, llm, model):
        (first,) = prompts(75)
        second = [*first[:-3], *answers(llm, [first])[0], 5, 6]
        (result,) = ask(llm, [second])
        assert result.num_cached_tokens == 64
        assert [result.outputs[0].token_ids] == greedy(model, [second])

    def test_a_shared_start_is_saved_once_it_has_recurred(self, llm, model):
        (start,), given = prompts(33), prompts(30, 31, 32)
        given = [start + each for each in given]
        results = [ask(llm, [each])[0] for each in given]
        assert [each.num_cached_tokens for each in results] == [0, 0, 32]
        assert [each.outputs[0].token_ids for each in results] == greedy(model, given)

    def test_preemption_and_the_loss_of_snapshots_change_no_token(self, llm, model):
        given = prompts(*range(24, 48, 4)) * 2
        assert answers(llm, given, max_tokens=30) == greedy(model, given[:6], 30) * 2
        assert metric(llm, "num_preemptions") > 0

    def test_penalties_outlast_preemption(self, llm, model):
        given, before = prompts(*range(25, 41, 4)), metric(llm, "num_preemptions")
        expected = greedy(model, given, 40, repetition_penalty=1.3)
        assert answers(llm, given, max_tokens=40, repetition_penalty=1.3) == expected
        assert metric(llm, "num_preemptions") > before


class TestShortPromptsTogether:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, engine, model):
        with engine(model, max_num_seqs=6, max_num_batched_tokens=256) as llm:
            yield llm

    def test_those_that_are_as_wide_share_a_pass(self, llm, model):
        given = prompts(1, 3, 20, 8, 2, 5)
        with passes_of(llm, "prefill") as shapes:
            assert answers(llm, given) == greedy(model, given)
        assert shapes == {(1, 24): 1, (1, 8): 1, (4, 8): 1}

    def test_so_do_the_ends_of_longer_ones_after_their_snapshots(self, llm, model):
        given, later = prompts(41, 43, 60, 48), [[*each[:-2], 7] for each in prompts(43, 44, 60, 48)]
        with passes_of(llm, "prefill") as shapes:
            assert answers(llm, given) == greedy(model, given)
        assert shapes == {(1, 32): 3, (1, 48): 1, (4, 16): 1}
        with passes_of(llm, "prefill") as shapes:
            assert answers(llm, later) == greedy(model, later)
        assert shapes == {(1, 32): 1, (4, 16): 1}

    def test_requests_that_decode_make_room_for_them(self, llm, model):
        given = prompts(30, 31, 4, 6, 7, 9, 10, 11, 12, 13)
        counts = [30, 30, *[3] * 8]
        params = [vllm.SamplingParams(temperature=0, max_tokens=count) for count in counts]
        with passes_of(llm, "prefill") as shapes:
            results = llm.generate([{"prompt_token_ids": each} for each in given], params, use_tqdm=False)
        expected = [greedy(model, [each], count)[0] for each, count in zip(given, counts, strict=True)]
        assert [list(each.outputs[0].token_ids) for each in results] == expected
        assert shapes[4, 16] == 1


@pytest.mark.slow
def test_a_step_has_about_the_fast_paths_dispatches(engine, gpu_kernels):
    model = text_model(
        "qwen3.5", torch.bfloat16, num_hidden_layers=12, layer_types=["linear_attention"] * 11 + ["full_attention"]
    )
    check_step_against_fast_path(engine, model, max_num_seqs=2)


@pytest.mark.slow
def test_fewer_requests_run_at_once_where_their_states_would_not_fit(engine, model, monkeypatch):
    monkeypatch.setattr(cache_size, "_RECURRENT_SHARE", 0)
    with engine(model) as llm:
        assert llm.collective_rpc(lambda worker: worker._sequences) == [1]
        check_against(llm, model)


@pytest.mark.slow
def test_a_batch_that_shrinks_through_padded_and_exact_sizes(engine, model):
    given, counts = prompts(*range(2, 20)), range(6, 24)
    params = [vllm.SamplingParams(temperature=0, max_tokens=count) for count in counts]
    with engine(model, max_num_seqs=18, max_num_batched_tokens=256) as llm, passes_of(llm, "decode") as shapes:
        results = llm.generate([{"prompt_token_ids": each} for each in given], params, use_tqdm=False)
    expected = [greedy(model, [each], count)[0] for each, count in zip(given, counts, strict=True)]
    assert [list(each.outputs[0].token_ids) for each in results] == expected
    assert {9, 15, 16, 20} <= {rows for rows, _ in shapes} <= {*range(1, 17), 20}

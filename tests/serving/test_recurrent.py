"""A hybrid model under vLLM's scheduler, against transformers on the CPU."""

import pytest
import torch
from families import text_model
from requests_to import (
    answers,
    ask,
    check_against,
    check_step_against_fast_path,
    greedy,
    metric,
    prompts,
)
from torchwick._vllm import cache_size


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
        assert llm.collective_rpc("recurrent_seats") == [1]
        check_against(llm, model)

"""A request whose numbers stop being finite, as in an overflow of f16, fails alone."""

import math

import pytest
import torch

from tests.serving.requests_to import answers, ask, greedy, metric, prompts
from tests.support.helpers import tiny_model
from tests.support.kernel_choice import gpu_profile, kernel_settings

BAD_TOKEN = 0
HEALTHY = prompts(5, 3, 20, 9)
SPOILED = [*HEALTHY[2], BAD_TOKEN, 7]


def spoiled_model():
    model = tiny_model("Qwen3")
    model.model.embed_tokens.weight.data[BAD_TOKEN] = math.nan
    return model


@pytest.fixture(scope="module", params=["gpu-kernels", "software-kernels"])
def llm(engine, request):
    with kernel_settings() as configure:
        configure(PROFILE="software" if request.param == "software-kernels" else gpu_profile())
        limits = {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 10, "max_model_len": 64}
        with engine(spoiled_model(), disable_log_stats=False, **limits) as llm:
            yield llm


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 1, "logprobs": 2, "prompt_logprobs": 1}])
def test_the_rest_of_the_batch_is_right(llm, options):
    llm.reset_prefix_cache()
    results = [each.outputs[0] for each in ask(llm, [HEALTHY[0], SPOILED, *HEALTHY[1:]], **options)]
    failed = results.pop(1)
    assert (failed.finish_reason, list(failed.token_ids)) == ("error", [])
    assert [list(each.token_ids) for each in results] == greedy(spoiled_model(), HEALTHY)


def test_preemption_changes_no_token_and_takes_no_memory(llm):
    given, memory = prompts(21, 22, 23, 24), torch.webgpu.memory_allocated()
    assert answers(llm, given, max_tokens=24) == greedy(spoiled_model(), given, 24)
    assert metric(llm, "num_preemptions") > 0
    assert torch.webgpu.memory_allocated() == memory


def test_later_requests_can_use_its_blocks(llm):
    ask(llm, [[BAD_TOKEN] * length for length in (60, 61, 62)] + [SPOILED])
    assert answers(llm, HEALTHY) == greedy(spoiled_model(), HEALTHY)

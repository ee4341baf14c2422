"""The limits of a GPU's memory and of a model's vocabulary."""

import pytest
import torch
import vllm

from tests.serving.requests_to import PROMPTS, answers, ask, greedy
from tests.support.checkpoints_on_disk import byte_tokenizer
from tests.support.helpers import tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model("Qwen3", max_position_embeddings=32768)


@pytest.fixture(scope="module")
def allowed():
    return torch.webgpu.memory_reserved() + 4 * 2**20


@pytest.fixture(scope="module")
def llm(engine, model, allowed, tmp_path_factory):
    """Its tokenizer has 257 tokens, the last of which ends a reply, and its model 211."""
    byte_tokenizer("<end>", eos_token="<end>").save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    memory = {"gpu_memory_utilization": allowed / torch.webgpu.mem_get_info()[1], "max_model_len": None}
    with engine(model, tokenizer=str(folder), skip_tokenizer_init=False, max_num_seqs=2, **memory) as llm:
        yield llm


def test_the_cache_takes_its_share_of_the_gpu_and_the_context_shrinks_to_it(llm, model, allowed):
    config = llm.llm_engine.vllm_config
    tokens = config.cache_config.num_gpu_blocks * 16
    assert 2**20 < tokens * 2 * 2 * 2 * 16 * 4 < allowed
    assert tokens - 64 <= config.model_config.max_model_len <= tokens < 32768
    assert answers(llm, PROMPTS) == greedy(model, PROMPTS)


def test_a_prompt_token_that_only_the_tokenizer_has_is_refused(llm, model):
    with pytest.raises(vllm.exceptions.VLLMValidationError, match="230 is out of vocabulary"):
        ask(llm, [[5, 230]])
    assert answers(llm, PROMPTS[:1]) == greedy(model, PROMPTS[:1])


def test_banning_such_a_token_leaves_the_next_row_alone(llm, model):
    (expected,) = greedy(model, PROMPTS[1:2], 1)
    banning = vllm.SamplingParams(temperature=0, max_tokens=1, min_tokens=1)
    # As a tokenizer's end token would be: in the next row, this is the place of its best token.
    banning.all_stop_token_ids.add(211 + expected[0])
    prompts = [{"prompt_token_ids": each} for each in PROMPTS[:2]]
    results = llm.generate(prompts, [banning, vllm.SamplingParams(temperature=0, max_tokens=1)], use_tqdm=False)
    assert list(results[1].outputs[0].token_ids) == expected

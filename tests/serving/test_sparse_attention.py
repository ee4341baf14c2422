"""Models with an indexer under vLLM's scheduler, against transformers on the CPU."""

import pytest
import torch
import vllm
from torchwick._weights import tables

from tests.serving.pictures import expected_tokens, for_vllm, messages, picture
from tests.serving.requests_to import answers, ask, check_against, greedy, metric, prompts
from tests.support.chats import saved_with_processor
from tests.support.checkpoints_on_disk import saved
from tests.support.mtp_heads import add_to_checkpoint
from tests.support.sparse_models import NEWER, flash_next_with_head, flash_next_with_tower, sparse_model

pytestmark = NEWER


def test_flash_next_in_chunks_from_a_snapshot_and_after_preemption(engine, monkeypatch):
    monkeypatch.setattr(tables, "LARGE", 1)
    model = sparse_model("flash-next")
    with engine(model, num_gpu_blocks_override=14, disable_log_stats=False, max_num_seqs=3) as llm:
        check_against(llm, model)
        (first,) = prompts(75)
        second = [*first[:-3], *answers(llm, [first])[0], 5, 6]
        (result,) = ask(llm, [second])
        assert result.num_cached_tokens == 64
        assert [result.outputs[0].token_ids] == greedy(model, [second])
        given = prompts(54, 57, 59)
        assert answers(llm, given, max_tokens=30) == greedy(model, given, 30)
        assert metric(llm, "num_preemptions") > 0


@pytest.mark.slow
def test_short_prompts_of_flash_next_in_one_pass(engine):
    model, given = sparse_model("flash-next"), prompts(41, 43, 60, 48, 1, 3, 8, 5)
    with engine(model, max_num_seqs=4, max_num_batched_tokens=256) as llm:
        assert answers(llm, given) == greedy(model, given)


@pytest.mark.slow
def test_the_head_of_flash_next(engine, tmp_path):
    model, _, tensors = flash_next_with_head()
    folder, given = add_to_checkpoint(saved(tmp_path, model), tensors), prompts(5, 30, 14)
    speculation = {"method": "mtp", "num_speculative_tokens": 3}
    with engine(folder, speculative_config=speculation, disable_log_stats=False, max_num_seqs=2) as llm:
        assert answers(llm, given, max_tokens=30) == greedy(model, given, 30)
        assert metric(llm, "spec_decode_num_accepted_tokens") > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3.2", "glm-5", "kimi-linear"])
def test_latents_of_prompts_that_share_a_row_and_of_a_long_one(engine, name):
    model, given = sparse_model(name), prompts(505, 530, 9)
    with engine(model, max_num_batched_tokens=64, max_model_len=600) as llm:
        check_against(llm, model)
        assert answers(llm, given) == greedy(model, given)


@pytest.mark.slow
def test_one_prompts_bad_latent_spoils_no_other(engine):
    model, given = sparse_model("deepseek-v3"), [[9] * 20, *prompts(17, 7)]
    model.get_input_embeddings().weight.data[9] = torch.inf
    with engine(model, max_num_batched_tokens=64) as llm:
        assert answers(llm, given)[1:] == greedy(model, given[1:])


@pytest.mark.slow
def test_pictures_for_flash_next(engine, tmp_path):
    folder = saved_with_processor(tmp_path, "flash-next", flash_next_with_tower(vocab_size=260))
    chats = [messages("Look at this: ", picture(32, 32), " and ", picture(24, 16), "?"), messages("Only text")]
    with engine(folder, skip_tokenizer_init=False, max_num_seqs=2, max_num_batched_tokens=8) as llm:
        results = llm.chat([*map(for_vllm, chats)], vllm.SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    tokens = [each.prompt_token_ids + list(each.outputs[0].token_ids) for each in results]
    assert tokens == [expected_tokens(folder, chat, 8) for chat in chats]

"""Pictures in chat requests, against transformers on the CPU."""

import pytest
import torch
import torchwick
import vllm
from PIL import Image

from tests.serving.pictures import AS_INPUTS, expected_tokens, for_vllm, messages, picture
from tests.serving.requests_to import serve
from tests.support.chats import saved_with_processor
from tests.support.helpers import stat
from tests.support.mmproj import two_files


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("qwen3-vl", marks=pytest.mark.slow)])
def test_pictures_across_chunks_and_in_a_cached_prefix(engine, name, tmp_path):
    folder, large, small = saved_with_processor(tmp_path, name), picture(32, 32), picture(24, 16)
    chats = [messages("Look at this: ", large, " and ", small, "?"), messages("Only text"), messages(small, "Why?")]
    chats.append(messages("Look at this: ", large, " and ", small, "? What do they share?"))
    options = {"skip_tokenizer_init": False, "max_num_seqs": 2, "max_num_batched_tokens": 8}
    with engine(folder, **options) as llm:
        params = vllm.SamplingParams(temperature=0, max_tokens=8)
        results = [
            each for some in (chats[:3], chats[3:]) for each in llm.chat([*map(for_vllm, some)], params, use_tqdm=False)
        ]
    tokens = [each.prompt_token_ids + list(each.outputs[0].token_ids) for each in results]
    assert tokens == [expected_tokens(folder, chat, 8) for chat in chats]
    assert results[-1].num_cached_tokens == 48
    assert stat("cpu_fallbacks") == 0


def test_a_picture_that_does_not_fit_the_gpu_fails_alone_and_again(engine, tmp_path, caplog):
    def run_out_of_memory(_, inputs):
        if len(inputs[0]) > 40:
            torch.empty(2**44, device="webgpu")

    folder = saved_with_processor(tmp_path, "qwen3.5")
    chats = [messages(picture(32, 32), "Why is it so?"), messages(picture(24, 16), "Why?")]
    with engine(folder, skip_tokenizer_init=False, max_num_seqs=2, max_num_batched_tokens=8) as llm:
        llm.apply_model(lambda served: served.model.visual.register_forward_pre_hook(run_out_of_memory))
        for _ in range(2):
            params = vllm.SamplingParams(temperature=0, max_tokens=4)
            failed, other = llm.chat([*map(for_vllm, chats)], params, use_tqdm=False)
            assert (failed.outputs[0].finish_reason, list(failed.outputs[0].token_ids)) == ("error", [])
            assert "needs more memory" in caplog.text
            assert other.prompt_token_ids + list(other.outputs[0].token_ids) == expected_tokens(folder, chats[1], 4)


@pytest.mark.slow
def test_a_gguf_file_sees_through_the_projector_beside_it(engine, tmp_path):
    files, chat = two_files(tmp_path, "qwen3.5"), messages(picture(32, 32), "What is it?")
    with engine(files.path, skip_tokenizer_init=False, max_num_seqs=1) as llm:
        (result,) = llm.chat(for_vllm(chat), vllm.SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
    inputs = torchwick.load_processor(files.path).apply_chat_template(chat, **AS_INPUTS)
    expected = files.model.generate(**inputs, max_new_tokens=6)[0].tolist()
    assert result.prompt_token_ids + list(result.outputs[0].token_ids) == expected


@pytest.mark.slow
def test_a_model_whose_pictures_need_other_masks_serves_only_text(engine, tmp_path):
    folder = saved_with_processor(tmp_path, "gemma-3")
    with engine(folder, skip_tokenizer_init=False, max_num_seqs=1) as llm:
        (result,) = llm.chat(messages("Hello"), vllm.SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
        assert result.prompt_token_ids + list(result.outputs[0].token_ids) == expected_tokens(
            folder, messages("Hello"), 4
        )
        with pytest.raises(Exception, match="not a multimodal model"):
            llm.chat(for_vllm(messages(picture(16, 16))))


@pytest.mark.slow
@pytest.mark.real_checkpoint
def test_smolvlm_names_a_colour():
    name, chat = (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        messages(Image.new("RGB", (64, 64), "red"), "Which colour is it?"),
    )
    limits = ["--max-model-len", 256, "--max-num-seqs", 1, "--max-num-batched-tokens", 48]
    with serve(name, "--dtype", "float32", *limits, "--mm-processor-kwargs", '{"do_image_splitting": false}') as server:
        options = {"temperature": 0, "max_tokens": 4, "extra_body": {"return_token_ids": True}}
        reply = server.wait().client.chat.completions.create(model=name, messages=for_vllm(chat), **options)
    assert "red" in reply.choices[0].message.content.lower()
    assert reply.prompt_token_ids + reply.choices[0].token_ids == expected_tokens(
        name, chat, 4, do_image_splitting=False
    )

"""Tokens that a GGUF file suppresses."""

import torch
from vllm import SamplingParams

from tests.support.checkpoints_on_disk import saved_as_gguf
from tests.support.helpers import tiny_model


def test_a_files_suppressed_tokens_are_not_served(engine, tmp_path):
    model, prompt = tiny_model("Llama", vocab_size=258), torch.tensor([[5, 17, 101, 42]])
    suppressed = model.generate(prompt, max_new_tokens=3)[0, 4:].tolist()
    key = "tokenizer.ggml.suppress_tokens"
    with engine(saved_as_gguf(tmp_path / "a.gguf", model, adjust=lambda to: to.add_array(key, suppressed))) as llm:
        settings = SamplingParams(temperature=0, max_tokens=6)
        (result,) = llm.generate({"prompt_token_ids": prompt[0].tolist()}, settings, use_tqdm=False)
    expected = model.generate(prompt, max_new_tokens=6, suppress_tokens=suppressed)[0, 4:].tolist()
    assert list(result.outputs[0].token_ids) == expected

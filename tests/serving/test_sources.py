"""The models and sources that Torchwick loads itself, against transformers on the CPU."""

import json

import huggingface_hub
import pytest
import torch
import torchwick
import vllm
from torchwick._extension import native

from tests.serving.packers import packer
from tests.serving.requests_to import PROMPTS, check_against, expected_logprobs, prompt_logprobs
from tests.support.checkpoints_on_disk import TEMPLATE, saved_as_gguf
from tests.support.families import text_model
from tests.support.helpers import DEVICE, assert_same, tiny_model
from tests.support.hub import files_in, hub  # noqa: F401
from tests.support.packed import WIDE, as_fp8, formats_of, repacked, saved_in_mxfp4

SLOW = ["gemma-2", "gemma-3", "gemma-4-moe", "qwen3.5", "qwen3-next", "lfm2", "granite-4"]


@pytest.mark.parametrize("name", ["gpt-oss", "gemma-4", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)])
def test_families(engine, name):
    model = text_model(name)
    with engine(model, max_num_seqs=2, max_num_batched_tokens=8) as llm:
        check_against(llm, model)


@pytest.mark.slow
def test_long_rope_has_the_frequencies_of_the_whole_context(engine):
    model = text_model("llama-long-rope")
    with engine(model, model_impl="transformers", max_num_seqs=2) as llm:
        check_against(llm, model, PROMPTS[2:])


def test_a_gguf_file_brings_its_tokenizer_and_template_and_may_lie_in_host_memory(engine, tmp_path):
    def adjust(writer):
        writer.add_chat_template(TEMPLATE)

    model = tiny_model("Qwen2", vocab_size=258, intermediate_size=96)
    path = saved_as_gguf(tmp_path / "model.gguf", model, kind="Q4_0", adjust=adjust)
    reference, tokenizer = torchwick.load(path, torch.float32).to("cpu"), torchwick.load_tokenizer(path)
    options = {"skip_tokenizer_init": False, "max_num_seqs": 1, "additional_config": {"max_memory": "20KiB"}}
    with engine(path, **options) as llm:
        (served,) = llm.apply_model(lambda served: served)
        assert formats_of(served) == {"Q4_0"}
        assert {native.is_in_host_memory(each) for each in served.parameters()} == {False, True}
        check_against(llm, reference, PROMPTS[2:])
        chat = [{"role": "user", "content": "ok"}]
        (result,) = llm.chat(chat, vllm.SamplingParams(max_tokens=1), use_tqdm=False)
        assert result.prompt_token_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_repository_and_a_quantisation_name_a_file_in_the_hubs_cache(engine, tmp_path, monkeypatch, is_offline):
    repository = tmp_path / "models--owner--model"
    for folder in ("refs", "snapshots/0"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text("0")
    model = tiny_model("Qwen2", vocab_size=258, intermediate_size=96, num_hidden_layers=1)
    path = saved_as_gguf(repository / "snapshots" / "0" / "model-Q8_0.gguf", model, kind="Q8_0")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: [])
    with engine("owner/model:Q8_0", skip_tokenizer_init=False, max_num_seqs=1) as llm:
        assert llm.model_config.served_model_name == "owner/model:Q8_0"
        check_against(llm, torchwick.load(path, torch.float32).to("cpu"), PROMPTS[1:2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "pack", "block_type"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, as_fp8(128), "FP8/128"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, packer("awq", 128), "INT4/128"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 64}, packer("gptq", 64), "INT4/32"),
    ],
)
def test_a_hub_quantisation_keeps_its_blocks(engine, tmp_path, settings, pack, block_type):
    folder = repacked(tmp_path, tiny_model("Qwen3", **WIDE), settings, pack)
    with engine(folder, max_num_seqs=1) as llm:
        assert llm.apply_model(formats_of) == [{block_type}]
        check_against(llm, torchwick.load(folder, torch.float32).to("cpu"))


@pytest.mark.slow
def test_gpt_oss_keeps_its_mxfp4(engine, tmp_path):
    reference = saved_in_mxfp4(tmp_path)
    with engine(tmp_path, max_num_seqs=1, max_num_batched_tokens=8) as llm:
        assert llm.apply_model(formats_of) == [{"MXFP4"}]
        check_against(llm, reference)


@pytest.mark.parametrize("implementation", ["vllm", pytest.param("transformers", marks=pytest.mark.slow)])
def test_a_cache_of_8_bits_rounds_as_generates_does(engine, implementation):
    model, prompt = tiny_model("Qwen3", head_dim=32), PROMPTS[3]
    exact = expected_logprobs(model, prompt)
    with engine(model, kv_cache_dtype="q8_0", model_impl=implementation, max_num_seqs=1) as llm:
        served = prompt_logprobs(llm, prompt)
        (result,) = llm.generate([{"prompt_token_ids": prompt}], vllm.SamplingParams(temperature=0), use_tqdm=False)
        (layer, _), *_ = llm.collective_rpc(lambda worker: list(worker.get_kv_cache_layer_configs().values()))
    assert layer.spec.page_size_bytes == 2 * 2 * 16 * 34
    assert (served - exact).abs().max() > 1e-4
    assert_same(served, exact, 0.02)
    fast = torchwick.optimize(model, cache_dtype="q8_0")
    tokens = fast.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=16)
    assert result.outputs[0].token_ids == tokens[0, len(prompt) :].tolist()


def test_heads_that_are_too_small_for_8_bits_are_refused(engine):
    with pytest.raises(ValueError, match="multiple of 32"), engine(tiny_model("Qwen3"), kv_cache_dtype="q8_0"):
        pass


def test_a_stored_output_layer_survives_a_config_that_says_tied(engine, tmp_path):
    model = tiny_model("Qwen2", tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    with engine(tmp_path, max_num_seqs=1) as llm:
        check_against(llm, model, PROMPTS[2:])


def test_a_cached_model_is_served_once_the_hub_has_lost_it(engine, hub, tmp_path):
    model = tiny_model("Qwen2")
    model.save_pretrained(tmp_path / "model")
    hub.history["owner/name"] = [files_in(tmp_path / "model")]
    huggingface_hub.snapshot_download("owner/name")
    hub.history.clear()
    with engine("owner/name", max_num_seqs=1) as llm:
        assert llm.llm_engine.model_config.served_model_name == "owner/name"
        check_against(llm, model, PROMPTS[2:])

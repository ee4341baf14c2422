"""`vllm.LLM` on one rank, against transformers on the CPU."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch
import torchwick
import vllm
from torchwick._extension import native
from torchwick._vllm.runner.generation import Runner

from tests.serving.requests_to import (
    PROMPTS,
    answers,
    ask,
    check_against,
    check_step_against_fast_path,
    counted_step,
    expected_logprobs,
    greedy,
    metric,
    passes_of,
    prompt_logprobs,
    prompts,
)
from tests.support.experts import mixture
from tests.support.families import text_model
from tests.support.helpers import stat, tiny_model

MODELS = {
    "qwen2": lambda: tiny_model("Qwen2", tie_word_embeddings=True),
    "qwen3": lambda: tiny_model("Qwen3"),
    "llama": lambda: tiny_model("Llama"),
    "sliding-window": lambda: tiny_model("Mistral", sliding_window=12),
    "qwen2-moe": lambda: mixture("qwen2-sparse-step"),
    "qwen3-moe": lambda: mixture("qwen3-dense-layer"),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_match_and_compile_nothing_after_warm_up(engine, name):
    model = MODELS[name]()
    with engine(model) as llm:
        check_against(llm, model)
        ask(llm, prompts(*range(2, 13)), temperature=1, top_k=5, repetition_penalty=1.2, logprobs=3)
        assert stat("shaders_compiled") == stat("plans_compiled") == stat("cpu_fallbacks") == 0


def test_long_contexts_in_the_gpus_kernels(engine, gpu_kernels):
    model, given = tiny_model("Qwen3"), prompts(3, 508, 700)
    with engine(model, max_model_len=1024, max_num_batched_tokens=600, max_num_seqs=2) as llm:
        assert answers(llm, given) == greedy(model, given)


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_a_step_is_one_readback_and_about_the_fast_paths_dispatches(engine, gpu_kernels, name):
    model = tiny_model(name.capitalize(), torch.bfloat16, num_hidden_layers=12)
    check_step_against_fast_path(engine, model, max_num_seqs=1)


def test_a_step_is_queued_before_the_last_ones_tokens_are_read_and_has_no_padding(engine, monkeypatch):
    model, readbacks, execute = MODELS["llama"](), [], Runner.execute
    with engine(model) as llm:
        given = prompts(2, 3, 4)
        with passes_of(llm, "decode") as shapes:
            assert answers(llm, given, max_tokens=4) == greedy(model, given, 4)
        assert shapes == {(3, 1): 3}
        monkeypatch.setattr(Runner, "execute", lambda *given: execute(*given) or readbacks.append(stat("readbacks")))
        torch.webgpu.reset_stats()
        ask(llm, given, max_tokens=4, min_tokens=4, repetition_penalty=1.1, presence_penalty=1, logit_bias={3: 1})
        assert readbacks[:4] == [0, 0, 1, 2]
        assert counted_step(lambda count: ask(llm, given, max_tokens=count))["bytes_uploaded"] == 0


def test_a_window_holds_only_its_window(engine):
    """Whole, each text would take 7 blocks in each table. Layers of different sizes share those blocks."""
    model, given = text_model("gemma-4", sliding_window=8, global_head_dim=32), prompts(100, 101)
    with engine(model, num_gpu_blocks_override=27, max_num_seqs=2, disable_log_stats=False) as llm:
        (tables,) = llm.collective_rpc(lambda worker: worker._plans.config.tables)
        check_against(llm, model, given)
        assert tables * 7 * len(given) > 27
        assert metric(llm, "num_preemptions") == 0


@pytest.mark.parametrize(("name", "quantization"), [("qwen2", "q8_0"), ("qwen3-moe", "q4_0")])
def test_quantization_rounds_as_load_does(engine, name, quantization):
    model = MODELS[name]()
    with engine(model, quantization=quantization) as llm:
        (formats,) = llm.apply_model(lambda served: {*map(native.block_format, served.parameters())})
        rounded = torchwick.optimize(model, quantize=quantization).to("cpu")
        assert formats == {None, "Q8_0", quantization.upper()}
        torch.testing.assert_close(
            prompt_logprobs(llm, PROMPTS[3]), expected_logprobs(rounded, PROMPTS[3]), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"enable_lora": True, "tensor_parallel_size": 2}, "--enable-lora with several ranks"),
        ({"async_scheduling": True, "tensor_parallel_size": 2}, "--async-scheduling"),
        ({"kv_cache_dtype": "fp8"}, r"--kv-cache-dtype \(fp8\)"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"masked_token_ids": [3]}, "--masked-token-ids"),
        ({"compilation_config": {"mode": 3}}, "--compilation-config's mode"),
        ({"speculative_config": {"method": "ngram", "draft_temperature_scale": 2.0}}, "draft_temperature_scale"),
        ({"additional_config": {"cache_dtype": "q4_0"}}, "cache_dtype takes"),
        ({"additional_config": {"max_memory": "much"}}, "max_memory takes"),
        ({"model_impl": "transformers", "hf_overrides": {"rms_norm_eps": 0.1}}, "--hf-overrides"),
        ({"attention_config": {"use_non_causal": True}}, "use_non_causal"),
        ({"attention_config": {"backend_per_kind": {"full_attention": "TRITON_ATTN"}}}, "backend_per_kind"),
        ({"hf_overrides": {"rswa_window": 8}}, r"rswa_window \(8\)"),
        ({"hf_overrides": {"canvas_length": 8}}, "a diffusion model"),
        ({"quantization": "fp8"}, "fp8 quantization"),
        ({"logprobs_mode": "processed_logits"}, "--logprobs-mode"),
        ({"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2}}, r"method \(ngram_gpu\)"),
    ],
)
def test_unsupported_options_are_refused_by_name(saved, options, name):
    with pytest.raises(ValueError, match=name):
        vllm.EngineArgs(saved(MODELS["llama"]()), skip_tokenizer_init=True, **options).create_engine_config()


def test_an_option_that_a_later_vllm_adds_is_refused(saved):
    later = dataclasses.make_dataclass("Later", [("new_trick", int, 0)], bases=(vllm.EngineArgs,))
    folder = saved(MODELS["llama"]())
    later(folder, skip_tokenizer_init=True).create_engine_config()
    with pytest.raises(ValueError, match=r"--new-trick \(2\) is not supported"):
        later(folder, skip_tokenizer_init=True, new_trick=2).create_engine_config()


def test_another_vllm_gets_one_message(tmp_path):
    (folder := tmp_path / "vllm-0.34.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: vllm\nVersion: 0.34.0\n")
    command = [sys.executable, "-c", "from _torchwick_startup.command import main; main()", "serve", str(tmp_path)]
    ended = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert ended.returncode == 1
    assert ended.stderr.strip().endswith("needs vLLM 0.36, and 0.34.0 is installed: pip install 'vllm==0.36.0'")
    assert "Traceback" not in ended.stderr


@pytest.mark.parametrize(
    ("family", "options"), [("HrmText", {}), ("Llama4Text", {"intermediate_size_mlp": 64, "num_local_experts": 2})]
)
def test_masks_other_than_causal_or_sliding_are_refused(engine, family, options):
    with pytest.raises(ValueError, match="chunked, bidirectional"), engine(tiny_model(family, **options)):
        pass


def test_a_cache_past_the_adapters_limit_is_refused(engine):
    with (
        pytest.raises(ValueError, match="lower --kv-cache-memory-bytes"),
        engine(MODELS["llama"](), kv_cache_memory_bytes=2**36),
    ):
        pass

"""A second start takes its plans from the cache."""

import pytest
import torchwick
from torchwick._decoding.plans import Plans
from torchwick._vllm.runner.worker import Worker

from tests.serving.requests_to import PROMPTS, answers, check_against, greedy
from tests.support.gguf_models import model_named, tokenizer  # noqa: F401 - a fixture.
from tests.support.helpers import tiny_model


@pytest.fixture
def traced(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWICK_PLAN_CACHE", str(tmp_path / "plans"))
    names, trace = [], Plans.trace
    monkeypatch.setattr(Plans, "trace", lambda *given: names.append(given[1].name) or trace(*given))
    return names


@pytest.mark.parametrize("kind", ["vllm's class", "gguf"])
def test_they_serve_a_cache_of_another_size(engine, traced, tmp_path, monkeypatch, tokenizer, kind):
    if kind == "gguf":
        torchwick.save_gguf(model := model_named("qwen3_5_text"), path := tmp_path / "a.gguf", tokenizer=tokenizer)
    else:
        (model := tiny_model("Qwen3")).save_pretrained(path := tmp_path / "model")
    usual = Worker.determine_available_memory
    for factor in (1, 8):
        monkeypatch.setattr(Worker, "determine_available_memory", lambda worker, factor=factor: usual(worker) * factor)
        traced.clear()
        with engine(path, max_model_len=64, max_num_seqs=2) as llm:
            assert bool(traced) == (factor == 1)
            # The larger cache hands out blocks that the first did not have.
            for _ in range(factor // 2 + 1):
                check_against(llm, model)


def test_other_settings_get_other_plans(engine, traced, tmp_path):
    for theta in (1e4, 1e2):
        model = tiny_model("Llama", rope_parameters={"rope_type": "default", "rope_theta": theta}, num_hidden_layers=1)
        model.save_pretrained(tmp_path / "model")
        traced.clear()
        with engine(tmp_path / "model", max_num_seqs=1) as llm:
            assert traced
            assert answers(llm, PROMPTS) == greedy(model, PROMPTS)

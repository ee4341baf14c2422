"""`--enable-lora` over a quantised hybrid, against PEFT on the CPU."""

import copy
import itertools

import peft
import pytest
import torch
import torchwick
import vllm
from vllm.lora.request import LoRARequest

from tests.serving.requests_to import PROMPTS, TINY, answers, greedy, serve
from tests.support.checkpoints_on_disk import saved_as_gguf
from tests.support.families import text_model
from tests.support.helpers import stat
from tests.support.packed import formats_of

SETTINGS = {
    "attention": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "everything": {"r": 8, "lora_alpha": 2, "target_modules": "all-linear", "use_rslora": True},
    "patterns": {"r": 2, "target_modules": ["up_proj", "out_proj"], "alpha_pattern": {"up_proj": 1}},
}

# vLLM refuses a number that another adapter has had.
NUMBERS = itertools.count(9)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = text_model("qwen3.5", vocab_size=258, intermediate_size=96)
    return saved_as_gguf(tmp_path_factory.mktemp("base") / "model.gguf", model, kind="Q8_0")


@pytest.fixture(scope="module")
def base(path):
    plain = text_model("qwen3.5", vocab_size=258, intermediate_size=96)
    plain.load_state_dict({name: each.cpu() for name, each in torchwick.load(path, torch.float32).state_dict().items()})
    return plain


@pytest.fixture(scope="module")
def llm(engine, path):
    with engine(path, enable_lora=True, max_loras=2, max_lora_rank=8) as llm:
        yield llm


def adapted(base, folder, **settings):
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(folder)
    return model


def test_adapters_share_batches_and_take_turns_on_the_device(llm, base, tmp_path):
    models, requests = [base], [None]
    for number, (name, settings) in enumerate(SETTINGS.items(), 1):
        models.append(adapted(base, tmp_path / name, **settings))
        requests.append(LoRARequest(name, number, str(tmp_path / name)))
    given = [PROMPTS[2]] * 4 + [PROMPTS[3]] * 4
    params = vllm.SamplingParams(temperature=0, max_tokens=8)
    results = llm.generate([{"prompt_token_ids": each} for each in given], params, lora_request=requests * 2)
    expected = [greedy(model, [prompt], 8)[0] for model, prompt in zip(models * 2, given, strict=True)]
    assert [list(each.outputs[0].token_ids) for each in results] == expected
    assert len(set(map(tuple, expected))) == 8
    assert llm.apply_model(formats_of) == [{"Q8_0"}]
    assert stat("dispatches") > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"r": 16}, "--max-lora-rank is 8"),
        ({"use_dora": True}, "use_dora"),
        ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"modules_to_save": ["lm_head"]}, "only linear layers"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_refused_and_serving_goes_on(llm, base, tmp_path, settings, cause):
    adapted(base, tmp_path, **{"r": 2, "target_modules": ["q_proj"], **settings})
    with pytest.raises(OSError, match=cause):
        llm.generate({"prompt_token_ids": [1]}, lora_request=LoRARequest("bad", next(NUMBERS), str(tmp_path)))
    assert answers(llm, PROMPTS[:1]) == greedy(base, PROMPTS[:1])


@pytest.mark.slow
def test_the_command_serves_adapters_by_name_within_a_limit_on_memory(path, base, tmp_path):
    model = adapted(base, tmp_path, **SETTINGS["everything"])
    flags = ["--enable-lora", "--lora-modules", f"tuned={tmp_path}", "--max-memory", "100KiB", "--max-num-seqs", 2]
    with serve(str(path), *TINY, *flags) as server:
        assert server.wait().answers(PROMPTS[2:]) == greedy(base, PROMPTS[2:])
        server.model = "tuned"
        assert server.answers(PROMPTS[2:]) == greedy(model, PROMPTS[2:])
        assert "into host memory" in server.log.read_text()

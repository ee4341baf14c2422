"""Every kind of adapter over every kind of base, against what PEFT makes of the same files on the CPU."""

import json
import shutil

import pytest
import torch
import torchwick
import transformers
from torchwick._extension import native
from torchwick._weights.checkpoint import Checkpoint

from tests.support.checkpoints_on_disk import byte_tokenizer, saved, saved_as_gguf
from tests.support.families import text_model, vision_model
from tests.support.gptq import GPTQ, gptq, written
from tests.support.helpers import assert_same, tiny_model
from tests.support.host_memory import in_host
from tests.support.packed import formats_of

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:The following alpha_pattern keys")

PROMPT = torch.tensor([[8, 3, 77, 21]])
TARGETS = ["q_proj", "down_proj"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """For each: its source, `load`'s options, and a folder of the floats that it stands for."""
    root, model = tmp_path_factory.mktemp("bases"), tiny_model("Llama", intermediate_size=96, num_hidden_layers=1)
    plain = saved(root / "plain", model)
    exact = saved(root / "exact", written(root / "gptq", GPTQ, gptq()))
    wide = tiny_model("Llama", vocab_size=288, intermediate_size=96, num_hidden_layers=1)
    file = saved_as_gguf(root / "a.gguf", wide, kind="Q8_0")
    wide.load_state_dict(torchwick.load(file, torch.float32).state_dict())
    return {
        "plain": (plain, {}, plain),
        "quantize": (plain, {"quantize": "q8_0"}, plain),
        "spilled": (plain, {"max_memory": 0}, plain),
        "gptq": (root / "gptq", {"max_memory": 0}, exact),
        "gguf": (file, {}, saved(root / "expanded", wide)),
    }


def on_cpu(folder, vocabulary=None, loader=transformers.AutoModelForCausalLM):
    model = loader.from_pretrained(folder)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def trained(folder, config, base, source=None, **saving):
    """Saves an adapter whose weights have all changed, and returns what PEFT reopens over a new `base()`."""
    model = peft.get_peft_model(base(), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape)
    model.save_pretrained(folder, **saving)
    if source:
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(source)}))
    return peft.PeftModel.from_pretrained(base(), folder)


def lora(**options):
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": TARGETS} | options)


@torch.no_grad()
def logits(model):
    return model(input_ids=PROMPT.to(model.device)).logits


def tokens(model):
    prompt = PROMPT.to(model.device)
    return model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4).tolist()


# Each has LoRA's options, the change in the vocabulary's size, and how it is saved.
KINDS = {
    "added tokens": ({}, 5, {"save_embedding_layers": True}),
    "dropped padding": ({"modules_to_save": ["embed_tokens", "lm_head"]}, -3, {"save_embedding_layers": False}),
    "trainable tokens": ({"trainable_token_indices": [3, 77]}, 0, {}),
    "adapted tables": ({"target_modules": ["embed_tokens", "lm_head"]}, 0, {}),
    "pissa": ({"init_lora_weights": "pissa"}, 0, {}),
    "olora": ({"init_lora_weights": "olora"}, 0, {}),
    "dora": ({"use_dora": True}, 0, {}),
    "replication": ({"layer_replication": [[0, 1], [0, 1]]}, 0, {}),
    "activated": ({"alora_invocation_tokens": [3, 77]}, 0, {}),
    "parameters": ({"target_modules": [], "target_parameters": ["mlp.down_proj.weight"]}, 0, {}),
}
QUICK = [
    *(("added tokens", "quantize"), ("dropped padding", "gguf"), ("adapted tables", "gguf"), ("pissa", "quantize")),
    *(("olora", "gptq"), ("trainable tokens", "spilled"), ("replication", "gptq"), ("activated", "plain")),
]


@pytest.mark.parametrize(
    ("kind", "base"),
    [
        pytest.param(kind, base, marks=[] if (kind, base) in QUICK else pytest.mark.slow)
        for kind in KINDS
        for base in ("plain", "quantize", "spilled", "gptq", "gguf")
    ],
)
@pytest.mark.filterwarnings("ignore::torchwick.SlowLoopWarning")
def test_lora(kind, base, bases, tmp_path, request):
    (options, growth, saving), (source, loading, floats) = KINDS[kind], bases[base]
    size = on_cpu(floats).config.vocab_size + growth
    reference = trained(tmp_path, lora(**options), lambda: on_cpu(floats, size), source, **saving)
    model = torchwick.load(tmp_path, torch.float32, **loading)
    assert Checkpoint(tmp_path).configs()[0].vocab_size == size
    assert_same(logits(model), logits(reference), 0.08 if base == "quantize" else 1e-3)
    if base == "quantize":
        own = [each for name, each in model.named_parameters() if "lora_" not in name and "default" not in name]
        assert {native.block_format(each) for each in own if each.dim() > 1} == {"Q8_0"}
    elif base == "spilled":
        assert in_host(model) == {name for name, each in model.named_parameters() if each.dim() > 1}
    if base == "plain" or (base != "quantize" and request.node.get_closest_marker("slow")):
        assert tokens(model) == tokens(reference)


def test_new_tokens_that_only_the_tokenizer_shows_start_at_the_mean(bases, tmp_path):
    trained(tmp_path, lora(), lambda: on_cpu(bases["plain"][0]))
    byte_tokenizer().save_pretrained(tmp_path)
    assert torchwick.load(tmp_path).config.vocab_size == 211
    byte_tokenizer("<tool>").save_pretrained(tmp_path)
    reference = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert_same(torchwick.load(tmp_path).lm_head.weight, reference.lm_head.weight, 1e-4)


def test_a_folder_may_hold_a_config_or_a_whole_base_beside_its_adapter(bases, tmp_path):
    plain = bases["plain"][0]
    reference = trained(tmp_path, lora(), lambda: on_cpu(plain))
    shutil.copy(plain / "config.json", tmp_path)
    assert_same(logits(torchwick.load(tmp_path)), logits(reference), 1e-3)
    reference = trained(tmp_path, lora(), lambda: on_cpu(plain), source="gone/away")
    shutil.copy(plain / "model.safetensors", tmp_path)
    assert_same(logits(torchwick.load(tmp_path, max_memory=0)), logits(reference), 1e-3)


def test_an_adapter_for_another_task_or_for_more_layers_is_refused(bases, tmp_path):
    plain, classifier = bases["plain"][0], transformers.AutoModelForSequenceClassification
    trained(tmp_path, lora(task_type="SEQ_CLS"), lambda: on_cpu(plain, loader=classifier))
    with pytest.raises(OSError, match=r"task_type is .*SEQ_CLS"):
        torchwick.load(tmp_path)
    trained(tmp_path, lora(), lambda: tiny_model("Llama", intermediate_size=96), plain)
    with pytest.raises(OSError, match=r"unexpected adapter keys.*layers\.1\."):
        torchwick.load(tmp_path)


TOWERS = {
    "names": {"target_modules": ["q_proj", "qkv", "linear_fc1"], "modules_to_save": ["norm"]},
    "patterns": {
        "target_modules": r"model\.(language_model\.)?layers\.\d\.(mlp\.up|self_attn\.v)_proj|lm_head",
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 50, "language_model.layers.0.mlp.up_proj": 40},
    },
    "all": {"target_modules": "all-linear", "trainable_token_indices": {"embed_tokens": [3]}},
}


@pytest.mark.parametrize("vision", [False, True])
@pytest.mark.parametrize("had_tower", [False, True])
@pytest.mark.parametrize("targets", TOWERS)
def test_an_adapter_fits_whether_or_not_either_model_has_the_tower(targets, had_tower, vision, tmp_path):
    base = saved(tmp_path / "base", vision_model("qwen3.5"))
    loader = transformers.AutoModelForImageTextToText if had_tower else transformers.AutoModelForCausalLM
    reference = trained(tmp_path / "adapter", lora(**TOWERS[targets]), lambda: on_cpu(base, loader=loader))
    model = torchwick.load(tmp_path / "adapter", vision=vision)
    assert_same(logits(model.cpu()), logits(reference), 1e-4)
    assert hasattr(model.model, "visual") == vision


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.filterwarnings("ignore::torchwick.SlowLoopWarning")
def test_lora_on_experts(quantize, tmp_path):
    base = saved(tmp_path / "base", text_model("gpt-oss"))
    config = lora(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    reference = trained(tmp_path / "adapter", config, lambda: on_cpu(base))
    model = torchwick.load(tmp_path / "adapter", quantize=quantize)
    assert_same(logits(model), logits(reference), 0.1 if quantize else 1e-3)
    assert formats_of(model) == ({"Q8_0"} if quantize else set())
    assert quantize or tokens(model) == tokens(reference)


# What a method needs to suit a tiny model. Those that are APART need more than a prompt, or are tested above.
METHODS = {
    "ADALORA": {"total_step": 10},
    "ADAPTION_PROMPT": {"target_modules": None, "adapter_len": 2, "adapter_layers": 1},
    "C3A": {"block_size": 16},
    "FOURIERFT": {"n_frequency": 50},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "ROAD": {"group_size": 16},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3]},
    "VBLORA": {"vector_length": 16},
    "WAVEFT": {"n_frequency": 50},
    "RANDLORA": {"r": 8},
    "GRALORA": {"r": 8},
    "PSOFT": {"r": 8},
    "ADAMSS": {"r": 16},
}
APART = {"LORA", "XLORA", "CPT", "CARTRIDGE", "MULTITASK_PROMPT_TUNING", "POLY"}


@pytest.mark.slow
@pytest.mark.parametrize("base", ["plain", "gptq"])
@pytest.mark.parametrize("method", sorted({each.value for each in peft.PEFT_TYPE_TO_CONFIG_MAPPING} - APART))
@pytest.mark.usefixtures("allow_fallback")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_methods(method, base, bases, tmp_path):
    (source, loading, floats), kind = bases[base], peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    options = {"num_virtual_tokens": 3} if issubclass(kind, peft.PromptLearningConfig) else {"target_modules": TARGETS}
    config = kind(task_type="CAUSAL_LM", **options | METHODS.get(method, {}))
    reference = trained(tmp_path, config, lambda: on_cpu(floats), source)
    model = torchwick.load(tmp_path, **loading)
    assert_same(logits(model), logits(reference), 1e-3)
    assert tokens(model) == tokens(reference)

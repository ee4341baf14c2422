"""`save_gguf` writes what a model with adapters computes, whichever of them are active."""

import contextlib

import gguf
import pytest
import torch
import torchwick
import transformers
from torchwick._extension import native

from tests.support.adapters import KINDS, adapted, logits, lora, peft
from tests.support.checkpoints_on_disk import saved
from tests.support.gguf_models import model_named, tokenizer  # noqa: F401 - a fixture.
from tests.support.helpers import assert_same
from tests.support.llama_tools import small_tokenizer


def check_written(model, tokenizer, folder):
    """Returns the names of the file's tensors."""
    torchwick.save_gguf(model, path := folder / "a.gguf", tokenizer=tokenizer)
    assert_same(logits(torchwick.load(path, torch.float32).cpu()), logits(model), 2e-4)
    return {tensor.name for tensor in gguf.GGUFReader(path).tensors}


def tied():
    return model_named("qwen3", tie_word_embeddings=True, num_hidden_layers=1)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_over_tied_layers_and_disabled(kind, tokenizer, tmp_path):
    config, unties = KINDS[kind]
    model = adapted(tied(), config())
    before = logits(model)
    assert not torch.allclose(before, logits(tied()), atol=1e-2)
    assert ("output.weight" in check_written(model, tokenizer, tmp_path)) == unties
    with model.disable_adapter():
        assert "output.weight" not in check_written(model, tokenizer, tmp_path)
    assert logits(model).equal(before)


@pytest.mark.parametrize(
    ("active", "use_dora"), [(["0"], False), (["1"], False), (["0", "1"], False), (["0", "1"], True)]
)
def test_only_the_active_ones_of_several(active, use_dora, tokenizer, tmp_path):
    first = lora("q_proj", "v_proj", modules_to_save=["norm"], use_dora=use_dora)
    model = adapted(tied(), first, lora("v_proj", "up_proj", use_dora=use_dora))
    model.base_model.set_adapter(active)
    check_written(model, tokenizer, tmp_path)


@pytest.mark.parametrize("then", ["nothing", "another is activated", "it is disabled"])
def test_an_adapter_that_is_merged_in_place_counts_once(then, tokenizer, tmp_path):
    model = adapted(tied(), lora(), lora())
    model.merge_adapter()
    if then == "another is activated":
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.set_adapter("1")
    with model.disable_adapter() if then == "it is disabled" else contextlib.nullcontext():
        check_written(model, tokenizer, tmp_path)


def test_an_adapter_for_experts(tokenizer, tmp_path):
    config = lora("q_proj", target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    check_written(adapted(model_named("qwen3_moe", num_hidden_layers=1), config), tokenizer, tmp_path)


def test_a_layer_whose_adapter_is_not_active_keeps_its_blocks(tokenizer, tmp_path):
    model = adapted(torchwick.optimize(tied(), quantize="q8_0"), lora("q_proj"), lora("up_proj"))
    torchwick.save_gguf(model, path := tmp_path / "a.gguf", tokenizer=tokenizer)
    layer = torchwick.load(path, torch.float32).model.layers[0]
    assert [native.block_format(each.weight) for each in (layer.self_attn.q_proj, layer.mlp.up_proj)] == [None, "Q8_0"]


REFUSED = {
    "activated LoRA": lambda: [lora(), lora(task_type="CAUSAL_LM", alora_invocation_tokens=[5])],
    "no bias": lambda: [lora(lora_bias=True)],
}


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("cause", REFUSED)
def test_an_adapter_that_no_weights_equal_is_refused_while_it_is_active(cause, tokenizer, tmp_path):
    model = adapted(tied(), *REFUSED[cause]())
    model.base_model.set_adapter(list(model.peft_config))
    for given in (model, model.get_base_model()):
        with pytest.raises(ValueError, match=cause):
            torchwick.save_gguf(given, tmp_path / "a.gguf", tokenizer=tokenizer)
    assert not any(tmp_path.iterdir())
    with model.disable_adapter():
        check_written(model, tokenizer, tmp_path)


def test_a_layer_that_computes_something_else_than_its_merge_is_refused(tokenizer, tmp_path):
    model = adapted(tied(), lora())
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    layer.lora_A["0"].register_forward_hook(lambda _, inputs, output: output.relu())
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj cannot be merged"):
        torchwick.save_gguf(model, tmp_path / "a.gguf", tokenizer=tokenizer)


def test_a_learned_prompt_is_refused(tokenizer, tmp_path):
    model = peft.get_peft_model(tied(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="a learned prompt"):
        torchwick.save_gguf(model, tmp_path / "a.gguf", tokenizer=tokenizer)


def test_a_loaded_adapter_brings_its_tokenizer_and_guards_its_base(tokenizer, tmp_path):
    torchwick.save_gguf(tied(), base := tmp_path / "base.gguf", tokenizer=tokenizer)
    whole, trained = base.read_bytes(), adapted(torchwick.load(base), lora())
    trained.save_pretrained(tmp_path)
    tuned = small_tokenizer()
    tuned.chat_template = "Tuned: {{ messages }}"
    tuned.save_pretrained(tmp_path / "0")
    (link := tmp_path / "link.gguf").symlink_to(base)
    model = torchwick.load(tmp_path / "0")
    for given, path in [(model, base), (model, link), (trained, base)]:
        with pytest.raises(ValueError, match="it is the base of this model's adapter"):
            torchwick.save_gguf(given, path)
    assert base.read_bytes() == whole
    torchwick.save_gguf(model, tmp_path / "tuned.gguf")
    assert torchwick.load_tokenizer(tmp_path / "tuned.gguf").chat_template == tuned.chat_template
    # Without an adapter, a model may replace its own file.
    torchwick.save_gguf(torchwick.load(base), base)


def test_a_file_beside_a_base_in_safetensors_may_be_replaced(tokenizer, tmp_path):
    base = saved(tmp_path, tied(), tokenizer)
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(base), lora())
    (base / "a.gguf").write_text("old")
    check_written(model, None, base)
    with pytest.raises(ValueError, match="it is the base"):
        torchwick.save_gguf(model, base / "model.safetensors")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "dtype"), [("qwen3", torch.float32), ("gemma3_text", torch.bfloat16)])
def test_each_kind_over_a_quantised_base_on_the_device(kind, name, dtype, tokenizer, tmp_path):
    base = torchwick.optimize(model_named(name, tie_word_embeddings=True).to(dtype), quantize="q8_0")
    model = adapted(base, KINDS[kind][0]())
    torchwick.save_gguf(model, path := tmp_path / "a.gguf", tokenizer=tokenizer)
    actual, expected = logits(torchwick.load(path, dtype)).float(), logits(model).float()
    assert (actual - expected).norm() < (1e-3 if dtype == torch.float32 else 0.05) * expected.norm()

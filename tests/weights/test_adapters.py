"""PEFT adapters from training to reuse, against the same steps on the CPU."""

import copy

import peft
import pytest
import torch
import torchwick
import transformers
from torchwick._extension import native

from tests.support.checkpoints_on_disk import saved, saved_as_gguf
from tests.support.generation import generate
from tests.support.helpers import DEVICE, assert_same, moved, stat, tiny_model


def base(**overrides):
    return tiny_model("Llama", **{"vocab_size": 288, "intermediate_size": 96, "num_hidden_layers": 1} | overrides)


def lora(model, **options):
    """Its weights are random, and the same on every device."""
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **options))
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            weight.data.copy_(0.15 * torch.randn(weight.shape))
    return model.eval()


def tokens(model):
    prompt = torch.tensor([[8, 3, 77, 21]], device=model.device)
    return model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8).tolist()


def quantised_pair(dtype=torch.float32):
    model, reference = torchwick.optimize(base(dtype=dtype), quantize="q4_0"), base(dtype=dtype)
    reference.load_state_dict(moved(model.state_dict(), "cpu"))
    return model, reference


def test_optimize_takes_a_peft_model_and_follows_its_switches():
    reference = lora(base())
    model = torchwick.optimize(copy.deepcopy(reference))
    assert tokens(model) == tokens(reference)
    torch.webgpu.reset_stats()
    assert tokens(model) == tokens(reference)
    assert stat("plans_compiled") == 0
    with model.disable_adapter():
        assert tokens(model) == tokens(base()) != tokens(reference)
    assert tokens(model) == tokens(reference)


def test_quantising_a_peft_model_leaves_its_adapter_trainable():
    model = torchwick.optimize(lora(base(), r=32), quantize="q4_0")
    for name, weight in model.named_parameters():
        if "_proj" in name:
            assert (native.block_format(weight), weight.requires_grad) == (
                (None, True) if "lora" in name else ("Q4_0", False)
            )


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_a_learned_prompt_takes_effect_and_reopens(tmp_path, kind):
    inner = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base", base()))
    reference = peft.get_peft_model(inner, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    reference.save_pretrained(tmp_path / "adapter")
    with pytest.warns(torchwick.SlowLoopWarning, match="`prepare_inputs_for_generation` is overridden"):
        assert tokens(torchwick.load(tmp_path / "adapter")) == tokens(reference) != tokens(base())


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_an_adapter_reopens_from_another_folder_with_its_bases_tokenizer(tmp_path, monkeypatch, command, form):
    monkeypatch.chdir(tmp_path)
    saved("base", base()) if form == "folder" else saved_as_gguf("base", base(), kind="Q8_0")
    model = lora(torchwick.load("base"))
    model.save_pretrained("adapter")
    through_peft = peft.PeftModel.from_pretrained(torchwick.load("base"), "adapter")
    monkeypatch.chdir("adapter")
    assert tokens(torchwick.load(".")) == tokens(through_peft) == tokens(model) != tokens(base())

    tokenizer = torchwick.load_tokenizer(".")
    prompt = torch.tensor([tokenizer.encode("Hi")])
    reply = tokenizer.decode(generate(model, prompt, max_new_tokens=5)[0], skip_special_tokens=True)
    assert command("generate", ".", "Hi", "--raw", "--max-new-tokens", 5).out[-3:] == reply[-2:] + "\n"


def test_an_adapter_without_its_base_or_its_tensors_is_refused(tmp_path):
    model = lora(torchwick.load(saved(tmp_path / "base", base())))
    some = {name: weight for name, weight in model.state_dict().items() if "up_proj" not in name}
    model.save_pretrained(tmp_path / "adapter", state_dict=some)
    with pytest.raises(OSError, match=r"missing adapter keys.*up_proj"):
        torchwick.load(tmp_path / "adapter")
    (tmp_path / "base").rename(tmp_path / "elsewhere")
    with pytest.raises(OSError, match=r"needs its base.*No such file"):
        torchwick.load(tmp_path / "adapter")


@pytest.mark.parametrize("options", [{}, {"safe_merge": True}])
def test_merging_into_a_quantised_base(options):
    model, reference = (lora(each) for each in quantised_pair())
    tokens(model)
    merged, expected = model.merge_and_unload(**options), reference.merge_and_unload(**options)
    assert_same(list(merged.state_dict().values()), list(expected.state_dict().values()))
    assert tokens(merged) == tokens(expected)
    assert native.block_format(merged.lm_head.weight) == "Q8_0"


def test_preparing_for_kbit_training_keeps_the_blocks_and_turns_on_checkpointing():
    model, exact = quantised_pair(torch.bfloat16)[0], base(dtype=torch.bfloat16).float()
    exact = torchwick.optimize(exact, quantize="q4_0")
    before = torch.webgpu.memory_allocated()
    peft.prepare_model_for_kbit_training(model)
    assert torch.webgpu.memory_allocated() - before < 4096
    assert model.dtype == torch.float32 and model.is_gradient_checkpointing
    ids = torch.tensor([[8, 3, 77]], device=DEVICE)
    assert_same(model(ids).logits, exact(ids).logits.cpu(), 1e-4)


def test_a_resumed_run_with_dropout_and_checkpointing_equals_an_unbroken_one(tmp_path):
    def trained(resume=None, **options):
        examples = [{"input_ids": row, "labels": row} for row in torch.arange(1, 49).view(8, 6).tolist()]
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, per_device_train_batch_size=2, learning_rate=0.01, **options
        )
        model = lora(base(), lora_dropout=0.3)
        transformers.Trainer(model, arguments, train_dataset=examples).train(resume)
        assert model.device.type == DEVICE
        return [weight.detach().cpu() for weight in model.parameters() if weight.requires_grad]

    torchwick.enable_trainer()
    whole = trained()
    assert_same(trained(str(tmp_path / "checkpoint-2")), whole, 1e-6)
    name = next(
        each
        for each in ("activation_checkpointing", "gradient_checkpointing")
        if hasattr(transformers.TrainingArguments, each)
    )
    assert_same(trained(**{name: True}), whole, 1e-4)

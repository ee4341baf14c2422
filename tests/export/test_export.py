"""Writing an export, and refusing to. No browser is needed."""

import dataclasses
import hashlib
import os
from pathlib import Path

import pytest
import torch
import torchwick
import transformers
from torch import nn
from torchwick._export import site, tokenizing, variants

from tests.support.checkpoints_on_disk import saved
from tests.support.exports import byte_tokenizer, export_quietly, manifest_of
from tests.support.helpers import run_python, tiny_model
from tests.support.mtp_heads import add_to_checkpoint, checkpoint_tensors, head_for

INPUTS = (torch.ones(2, 4),)


@pytest.fixture
def one_variant(monkeypatch):
    """Compiling is most of an export's time."""
    monkeypatch.setattr(variants, "VARIANTS", variants.VARIANTS[:1])


@pytest.mark.usefixtures("one_variant")
def test_weights_are_stored_by_name_and_the_model_stays_as_it_was(tmp_path):
    model = tiny_model("Qwen2", tie_word_embeddings=True).train()
    model.config.name_or_path = str(tmp_path / "private" / "tuned")
    folder = export_quietly(model, tmp_path / "new" / "site", max_length=10**6)
    assert model.training and all(each.device.type == "cpu" and each.requires_grad for each in model.parameters())
    assert all(each.device.type == "cpu" for each in model.buffers())

    manifest = manifest_of(folder)
    assert manifest["name"] == "tuned" and manifest["text"]["maxLength"] == model.config.max_position_embeddings
    stream = b""
    for shard in manifest["shards"]:
        stream += (content := (folder / shard["path"]).read_bytes())
        assert hashlib.sha256(content).hexdigest() == shard["sha256"]
    for name, parameter in model.named_parameters():
        place = manifest["weights"][name]
        assert stream[place["offset"] :][: place["bytes"]] == parameter.detach().numpy().tobytes()
    assert len(stream) < sum(each.nbytes for each in model.parameters()) + 1024
    assert os.listdir(folder.parent) == ["site"]


def test_an_empty_folder_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torchwick.export(nn.Linear(4, 4), ".", example_inputs=INPUTS)
    assert sorted(os.listdir()) == ["data", "model.json", "runtime", "torchwick.d.ts", "torchwick.js"]


@pytest.mark.parametrize("target", [".", "notes.txt"])
def test_it_never_writes_over_other_files(tmp_path, command, target):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not an empty folder"):
        torchwick.export(nn.Linear(4, 4), tmp_path / target, example_inputs=INPUTS)
    with pytest.raises(SystemExit, match="not an empty folder"):
        command("export", tmp_path, tmp_path / target)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("target", [".", "site"])
def test_an_interrupted_export_leaves_nothing(tmp_path, monkeypatch, target):
    def interrupt(*_):
        assert list(tmp_path.rglob("core-*.json"))
        raise KeyboardInterrupt

    monkeypatch.setattr(site, "write_weights", interrupt)
    with pytest.raises(KeyboardInterrupt):
        torchwick.export(nn.Linear(4, 4), tmp_path / target, example_inputs=INPUTS)
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_a_module_needs_no_transformers(tmp_path):
    code = """
        import sys
        sys.modules["transformers"] = None
        import torch, torchwick
        torchwick.export(torch.nn.Linear(4, 4), sys.argv[1], example_inputs=(torch.ones(4),))
    """
    ran = run_python(code, tmp_path)
    assert (tmp_path / "model.json").exists(), ran.stderr


@pytest.mark.usefixtures("one_variant")
def test_the_command_takes_a_folder_without_a_tokenizer(tmp_path, command):
    tiny_model("Llama", head_dim=32).save_pretrained(tmp_path / "tuned")
    flags = "--dtype", "bfloat16", "--quantize", "q8_0", "--cache-dtype", "q8_0", "--max-length", 20
    printed = command("export", tmp_path / "tuned", tmp_path / "my site", *flags)
    assert "torchwick: the export takes only token ids" in printed.err and "/my site'" in printed.out
    manifest = manifest_of(tmp_path / "my site")
    assert manifest["name"] == "tuned" and manifest["text"]["maxLength"] == 20
    assert manifest["weights"]["model.layers.0.self_attn.q_proj.weight"]["blocks"] == "Q8_0"
    assert manifest["weights"]["model.norm.weight"]["bytes"] == 2 * 64


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.special.i0, "aten::i0 cannot be part of a plan"),
        (lambda x: x.nonzero(), "aten::nonzero cannot be part of a plan"),
        (lambda x: x + torch.rand_like(x), "aten::rand_like cannot be part of a plan"),
        (lambda x: x if x.sum() > 0 else -x, "aten::_local_scalar_dense cannot be part of a plan"),
        (lambda x: None, "returns no tensor"),
        (lambda x: x[:0], "cannot export an output"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, function, message):
    with pytest.raises(ValueError, match=message):
        torchwick.export(Calling(function), tmp_path, example_inputs=INPUTS)
    assert os.listdir(tmp_path) == []


def test_a_text_model_off_the_fast_path_is_refused_with_the_reason(tmp_path):
    model = tiny_model("Llama")
    model.model.norm = Calling(lambda x: torch.linalg.inv(x.mT @ x)[:, :1] + x)
    with pytest.raises(ValueError, match="cannot export LlamaForCausalLM: aten::linalg_inv_ex cannot be part"):
        export_quietly(model, tmp_path)
    model = tiny_model("Llama")
    model.model.norm.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="it has forward hooks"):
        export_quietly(model, tmp_path)


def test_adapters_that_act_outside_the_layers_are_refused(tmp_path):
    peft = pytest.importorskip("peft")
    learned = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="a learned prompt"):
        torchwick.export(peft.get_peft_model(tiny_model("Llama"), learned), tmp_path)
    activated = peft.get_peft_model(
        tiny_model("Llama"), peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5])
    )
    with pytest.raises(ValueError, match="an activated LoRA"):
        torchwick.export(activated.get_base_model(), tmp_path)


@pytest.mark.usefixtures("one_variant")
def test_only_active_adapters_are_stored_and_a_disabled_one_is_taken_out_of_the_weights(tmp_path):
    from tests.support.adapters import adapted, logits, lora

    model = adapted(tiny_model("Llama", num_hidden_layers=1), lora("q_proj"), lora("v_proj"))
    model.set_adapter("1")
    stored = manifest_of(export_quietly(model, tmp_path / "a", max_length=8))["weights"]
    assert {name.partition("self_attn.")[2] for name in stored if "lora_A" in name} == {"v_proj.lora_A.1.weight"}
    model.merge_adapter()
    with model.disable_adapter():
        stored = manifest_of(export_quietly(model, tmp_path / "b", max_length=8))["weights"]
        assert not any("lora" in name for name in stored)
        torch.testing.assert_close(logits(model), logits(tiny_model("Llama", num_hidden_layers=1)))


@pytest.mark.usefixtures("one_variant")
def test_trained_tokens_are_stored_in_the_tied_table_and_the_models_own_stays(tmp_path):
    from tests.support.adapters import adapted, lora

    model = adapted(
        tiny_model("Llama", num_hidden_layers=1, tie_word_embeddings=True), lora(trainable_token_indices=[4])
    )
    embedding = model.get_input_embeddings()
    before = embedding.original_module.weight.clone()
    manifest = manifest_of(export_quietly(model, tmp_path, max_length=8))
    stream = (tmp_path / manifest["shards"][0]["path"]).read_bytes()
    assert stream.count(embedding(torch.arange(211)).detach().numpy().tobytes()) == 1
    assert embedding.original_module.weight.equal(before) and before.detach().numpy().tobytes() not in stream


@pytest.mark.usefixtures("one_variant")
def test_a_loaded_adapter_gives_its_name_and_tokenizer_and_an_mtp_head_is_named(tmp_path, monkeypatch):
    from tests.support.adapters import adapted, lora

    model = tiny_model("Llama", num_hidden_layers=1, vocab_size=260)
    base = add_to_checkpoint(saved(tmp_path / "base", model), checkpoint_tensors(head_for(model)))
    adapted(transformers.AutoModelForCausalLM.from_pretrained(base), lora()).save_pretrained(tmp_path)
    byte_tokenizer(chat_template="Tuned").save_pretrained(adapter := (tmp_path / "0").rename(tmp_path / "tuned"))
    monkeypatch.setattr(tokenizing, "write_tokenizer", tokenizing.entry_for)
    with pytest.warns(UserWarning, match="MTP head is left out"):
        torchwick.export(torchwick.load(adapter), tmp_path / "site", max_length=8)
    manifest = manifest_of(tmp_path / "site")
    assert (manifest["name"], manifest["text"]["tokenizer"]["chatTemplate"]) == ("tuned", "Tuned")


def test_a_setting_for_replies_that_a_page_lacks_is_refused_by_name(tmp_path):
    model = tiny_model("Llama")
    model.generation_config.min_new_tokens = 5
    with pytest.raises(ValueError, match="min_new_tokens=5"):
        torchwick.export(model, tmp_path)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (lambda: "gpt2", {}, TypeError, "takes a torch.nn.Module, not a str"),
        (nn.ReLU, {}, TypeError, "needs `example_inputs`"),
        (nn.ReLU, {"example_inputs": INPUTS[0]}, TypeError, "tuple of tensors"),
        (nn.ReLU, {"example_inputs": (INPUTS[0].double(),)}, ValueError, "an input of torch.float64"),
        (nn.ReLU, {"example_inputs": INPUTS, "tokenizer": "gpt2"}, ValueError, "takes no `tokenizer`"),
        (lambda: tiny_model("Llama"), {"max_length": 1}, ValueError, "max_length is 1"),
        (lambda: tiny_model("Llama"), {"tokenizer": "gpt2"}, TypeError, "a str has none"),
    ],
)
def test_bad_arguments(tmp_path, model, options, error, message):
    with pytest.raises(error, match=message):
        torchwick.export(model(), tmp_path, **options)


@pytest.mark.parametrize(
    ("npm", "message"), [(None, "the command `npm` is missing"), ("exit 1", "`npm install` failed")]
)
@pytest.mark.usefixtures("one_variant")
def test_without_npm_it_says_so_and_exports_for_token_ids(tmp_path, monkeypatch, npm, message):
    if npm:
        Path(tmp_path, "npm").write_text(f"#!/bin/sh\n{npm}")
        Path(tmp_path, "npm").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(UserWarning, match=message):
        torchwick.export(tiny_model("Llama", vocab_size=260), tmp_path / "site", tokenizer=byte_tokenizer())
    text = manifest_of(tmp_path / "site")["text"]
    assert text["tokenizer"] is None and text["endTokens"] == [256]


def test_a_variant_whose_buffers_are_too_small_is_left_out(tmp_path, monkeypatch):
    core, inputs = variants.VARIANTS[-1], (torch.ones(2**20),)
    small = dataclasses.replace(core, name="small", binding_bytes=2**20, buffer_bytes=2**21)
    monkeypatch.setattr(variants, "VARIANTS", [small])
    with pytest.raises(ValueError, match="a tensor of 4 MiB, and one buffer holds 2 MiB"):
        torchwick.export(nn.ReLU(), tmp_path, example_inputs=inputs)
    monkeypatch.setattr(variants, "VARIANTS", [small, core])
    with pytest.warns(UserWarning, match='no variant "small"'):
        torchwick.export(nn.ReLU(), tmp_path, example_inputs=inputs)
    assert [each["name"] for each in manifest_of(tmp_path)["variants"]] == ["core"]


def test_code_that_mixes_a_prompts_tokens_is_refused(tmp_path):
    model = tiny_model("Llama", num_hidden_layers=1)
    model.model.norm = Calling(lambda x: x - x.mean(1, keepdim=True))
    with pytest.raises(ValueError, match="how a prompt is cut into chunks"):
        export_quietly(model, tmp_path)

"""Safetensors repositories through the hub's real client, from a server on this machine that changes under it."""

import json

import huggingface_hub
import pytest
import torch
import torchwick

from tests.support.checkpoints_on_disk import byte_tokenizer, saved
from tests.support.helpers import assert_same, tiny_model
from tests.support.hub import (
    commit_of,
    files_in,
    hub,  # noqa: F401 - a fixture.
)


def go_offline():
    huggingface_hub.constants.HF_HUB_OFFLINE = True


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two models, each with its files."""
    folder, first = tmp_path_factory.mktemp("hub") / "model", tiny_model("Llama", num_hidden_layers=1)
    second = tiny_model("Llama", num_hidden_layers=1, initializer_range=0.2)
    first.generation_config.eos_token_id = 7
    files = files_in(saved(folder, first, byte_tokenizer("<first>"), max_shard_size="100KB"))
    return (first, files), (second, files_in(saved(folder, second, byte_tokenizer("<second>"))))


@pytest.mark.parametrize("change", ["RepoNotFound", "GatedRepo", "emptied", "new card", "half fetched", "damaged"])
@pytest.mark.filterwarnings("ignore:an earlier version of owner/m")
def test_a_cached_model_opens_whatever_has_happened_since(change, hub, versions):
    (model, files), (_, newer) = versions
    history = hub.history["owner/m"] = [files]
    torchwick.load("owner/m")
    if change == "emptied":
        history.append({"README.md": b"Moved.", "config.json": files["config.json"]})
    elif change == "new card":
        history.append(files | {"README.md": b"New."})
        huggingface_hub.hf_hub_download("owner/m", "README.md")
        go_offline()
    elif change == "half fetched":
        history.append(newer)
        assert "<second>" in torchwick.load_tokenizer("owner/m").get_vocab()
        go_offline()
    elif change == "damaged":
        history.append(files | {"config.json": b'{"model_type": "of the future"}'})
    else:
        history.append(newer)
        hub.refusal = change
    for _ in range(2):
        loaded = torchwick.load("owner/m", max_memory=0)
        assert_same(loaded.lm_head.weight, model.lm_head.weight, 0)
        assert (loaded.name_or_path, loaded.generation_config.eos_token_id) == ("owner/m", 7)
        tokenizer = torchwick.load_tokenizer("owner/m")
        assert "<first>" in tokenizer.get_vocab() and tokenizer.chat_template and tokenizer.name_or_path == "owner/m"
        go_offline()


def test_the_current_version_comes_first_and_only_what_is_needed_is_downloaded(hub, versions):
    (_, files), (model, newer) = versions
    hub.history["owner/m"] = [files]
    torchwick.load_tokenizer("owner/m")
    assert not [name for name in hub.sent if name.endswith(".safetensors")]
    torchwick.load("owner/m")
    extras = {"pytorch_model.bin": b"1", "onnx/config.json": b"2", "consolidated.safetensors": b"3"}
    hub.history["owner/m"].append(newer | extras)
    assert_same(torchwick.load("owner/m").lm_head.weight, model.lm_head.weight, 0)
    assert extras.keys().isdisjoint(hub.sent)
    with pytest.raises(OSError, match="cannot load owner/other"):
        torchwick.load("owner/other")


def test_a_cached_adapter_opens_over_the_revision_of_its_base_that_it_names(hub, versions, tmp_path):
    peft = pytest.importorskip("peft")
    (_, files), (_, newer) = versions
    adapted = peft.get_peft_model(tiny_model("Llama", num_hidden_layers=1), peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    adapter = files_in(tmp_path / "adapter")
    base = {"base_model_name_or_path": "owner/m", "revision": commit_of(files)}
    adapter["adapter_config.json"] = json.dumps(json.loads(adapter["adapter_config.json"]) | base).encode()
    hub.history |= {"owner/m": [files, newer], "owner/a": [adapter | {"config.json": files["config.json"]}]}
    torchwick.load("owner/m")
    prompt = torch.tensor([[8, 3, 77]])
    for change in (lambda: None, hub.history.clear, go_offline):
        change()
        assert_same(torchwick.load("owner/a").cpu()(prompt).logits, adapted(prompt).logits)
        assert "<first>" in torchwick.load_tokenizer("owner/a").get_vocab()

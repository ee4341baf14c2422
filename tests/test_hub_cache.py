"""Safetensors repositories through the hub's real client, from a server on this machine that changes under it."""

import hashlib
import http.server
import json
import shutil
import threading
import urllib.parse

import huggingface_hub
import pytest
import torch
import torchwick
from checkpoints_on_disk import byte_tokenizer, saved
from helpers import assert_same, tiny_model


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, body=b"", headers=None):
        self.send_response(status)
        for header in ({"Content-Length": str(len(body))} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        owner, name, verb, revision, file = [*path.removeprefix("/api/models")[1:].split("/", 4), "", "main", ""][:5]
        history, refusal = self.server.history.get(f"{owner}/{name}"), self.server.refusal
        if not history or (refusal and (refusal != "GatedRepo" or verb == "resolve")):
            return self.send(401, headers={"X-Error-Code": refusal or "RepoNotFound"})
        files = {commit_of(each): each for each in history}.get(revision, history[-1])
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if verb == "tree":
            answer = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
        elif verb != "resolve":
            answer = {"id": name, "sha": commit_of(files), "siblings": [{"rfilename": each} for each in files]}
        elif file in files:
            self.server.sent += [file] * (self.command == "GET")
            return self.send(200, files[file], {"ETag": digests[file], "X-Repo-Commit": commit_of(files)})
        else:
            return self.send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_of(files)})
        return self.send(200, json.dumps(answer).encode())

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.history, server.refusal, server.sent, address = {}, None, [], f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "cache")}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def files_in(folder):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    shutil.rmtree(folder)
    return files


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

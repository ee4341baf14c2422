"""GGUF files on a hub that keeps changing, through the hub's real client."""

import hashlib
import json
import os
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
import pytest
from gguf_files import write_gguf
from torchwick._weights.gguf import open_if_gguf, open_projector, remote

from tests.support.helpers import tiny_model

REPOSITORY = "owner/m"


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Answers(BaseHTTPRequestHandler):
    """The server's `files` are those of the latest commit. None stands for a repository that is gone."""

    def answer(self):
        files, route = self.server.files, unquote(urlsplit(self.path).path)
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        if files is None:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        commit = digest(repr(files).encode())
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
        ]
        if "/tree/" in route or "/paths-info/" in route:
            return 200, json.dumps([each for each in listing if each["path"] in form.get("paths", files)]).encode(), {}
        if route.startswith("/api/"):
            about = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, json.dumps(about).encode(), {}
        if (data := files.get(route.split("/", 5)[5])) is None:
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return 206, data[first : last + 1], {}
        self.server.downloads += self.command == "GET"
        return 200, data, {"ETag": digest(data), "X-Repo-Commit": commit}

    def do_GET(self):
        status, body, headers = self.answer()
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        """It stays quiet."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Answers) as server:
        server.downloads, address = 0, f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    """The files of a model in two shards, whose `general.name` tells it from the others."""
    model = tiny_model("Llama", num_hidden_layers=1)

    def files(label, stem="m-Q4_K_M", architecture="llama"):
        def adjust(writer):
            writer.add_name(label)
            writer.add_string("general.architecture", architecture)

        folder = tmp_path_factory.mktemp("version")
        write_gguf(folder / f"{stem}.gguf", model, adjust=adjust, split_max_tensors=6)
        return {f"big/{path.name}": path.read_bytes() for path in sorted(folder.iterdir())}

    return files


def opened(quantization=":Q4_K_M"):
    return open_if_gguf(REPOSITORY + quantization).value("general.name", str)


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("change", ["renamed", "deleted", "gone", "unsupported", "half deleted", "updated"])
def test_a_cached_file_opens_whatever_happens_upstream(hub, version, change, monkeypatch):
    hub.files = version("first")
    assert opened() == "first"
    hub.files = {
        "renamed": version("first", "m-UD-Q4_K_M"),
        "deleted": {"README.md": b"Sorry"},
        "gone": None,
        "unsupported": version("second", architecture="mamba"),
        "half deleted": dict([min(version("second").items())]),
        "updated": version("second"),
    }[change]
    expected = "second" if change == "updated" else "first"
    assert (opened(), opened("")) == (expected, expected)
    assert (hub.downloads > 2) == (change == "updated")
    go_offline(monkeypatch)
    assert (opened(), opened("")) == (expected, expected)


def test_files_of_all_snapshots_open_offline_but_shards_are_not_mixed(hub, version, monkeypatch):
    hub.files = version("first") | {"m-mmproj.gguf": min(version("tower").items())[1].replace(b"split.c", b"other.c")}
    open_projector(REPOSITORY, open_if_gguf(REPOSITORY))
    hub.files = version("second") | version("large", "m-Q8_0") | version("half", "m-Q6_K")
    assert opened(":Q8_0") == "large"
    # Two downloads that were cut short.
    for name in ("m-Q4_K_M", "m-Q6_K"):
        huggingface_hub.hf_hub_download(REPOSITORY, f"big/{name}-00001-of-00002.gguf")
    go_offline(monkeypatch)
    assert (opened(), opened(":Q8_0")) == ("first", "large")
    assert open_projector(REPOSITORY, open_if_gguf(REPOSITORY)).value("general.name", str) == "tower"
    with pytest.raises(OSError, match=r"m-Q6_K-00002-of-00002\.gguf is missing"):
        opened(":Q6_K")


def test_judging_a_header_writes_nothing(hub, version, tmp_path, monkeypatch):
    hub.files = version("first", architecture="mamba")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 512)
    with pytest.raises(OSError, match=r"owner.m.big.m-Q4_K_M.*is mamba"):
        opened()
    assert hub.downloads == 0
    assert not [name for _, _, names in os.walk(tmp_path) for name in names]

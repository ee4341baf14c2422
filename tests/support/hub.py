"""A model hub on this machine."""

import hashlib
import http.server
import json
import shutil
import threading
import urllib.parse

import huggingface_hub
import pytest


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

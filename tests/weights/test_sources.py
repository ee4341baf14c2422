"""Folders and names as people have them, whole or damaged."""

import contextlib
import io
import json

import huggingface_hub
import pytest
import torchwick
from gguf_files import write_gguf
from torchwick._weights.gguf import remote, sources

from tests.support.checkpoints_on_disk import saved
from tests.support.gguf_files import ROPES, add_ternary
from tests.support.helpers import assert_same, tiny_model


@pytest.fixture(scope="module")
def reference():
    return tiny_model("Llama", num_hidden_layers=1)


def test_a_path_may_start_at_home_and_a_folder_may_hold_one_gguf_file(tmp_path, monkeypatch, reference):
    monkeypatch.setenv("HOME", str(tmp_path))
    saved(tmp_path / "folder", reference)
    (tmp_path / "ggufs").mkdir()
    write_gguf(tmp_path / "ggufs" / "only.gguf", reference, split_max_tensors=6)
    (tmp_path / "ggufs" / "mmproj-F16.gguf").touch()
    for source in ("~/folder", "~/ggufs", "~/ggufs/only-00002-of-00002.gguf"):
        assert_same(torchwick.load(source).lm_head.weight, reference.lm_head.weight, 0)
    (tmp_path / "ggufs" / "other.gguf").touch()
    with pytest.raises(OSError, match=r"several GGUF models.*only.gguf, other.gguf"):
        torchwick.load("~/ggufs")


LISTED = [
    *("config.json", "mmproj-m-Q4_K_M.gguf", "mtp-Q4_K_M.gguf", "dflash-Q8_0.gguf", "m-BF16.gguf", "m_q8_0.gguf"),
    *("m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m.IQ4_XS-imat.gguf", "F16/m-F16-00001-of-00002.gguf"),
    "F16/m-F16-00002-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("name", "downloads"),
    [
        (None, LISTED[7:8]),
        ("Q8_0", LISTED[5:6]),
        ("iq4_xs", LISTED[8:9]),
        ("f16", LISTED[9:]),
        ("UD-Q4_K_M", LISTED[6:7]),
    ],
)
def test_only_the_file_that_llama_cpp_would_choose_is_downloaded(tmp_path, monkeypatch, name, downloads):
    asked = []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: LISTED)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, allow_patterns: asked.extend(allow_patterns) or tmp_path
    )
    monkeypatch.setattr(sources, "GgufFile", lambda path: path)
    monkeypatch.setattr(sources, "check_on_hub", lambda *_: None)
    assert sources.open_if_gguf(f"owner/m:{name}" if name else "owner/m") == tmp_path / downloads[0]
    assert asked == downloads


def configured(**changes):
    def damage(folder):
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return damage


def overwritten(name, contents):
    def damage(folder):
        if name.startswith(("pytorch", "model.safetensors.")):
            (folder / "model.safetensors").unlink()
        (folder / name).write_bytes(contents)

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (configured(hidden_size=32), "not as its config says"),
        (configured(num_attention_heads=0), "cannot load"),
        (configured(hidden_act="none"), "cannot load"),
        (configured(rms_norm_eps=float("nan")), "rms_norm_eps cannot be nan"),
        (configured(rope_parameters={"rope_type": "default", "rope_theta": -1.0}), "rope_theta cannot be -1"),
        (configured(num_hidden_layers=10**9), "num_hidden_layers cannot be"),
        (configured(quantization_config={"quant_method": "awq", "bits": 3}), "by awq, are not supported"),
        (configured(quantization_config={"bits": 4, "group_size": 32}), "are not supported"),
        (overwritten("config.json", b"[1]"), "cannot load"),
        (overwritten("generation_config.json", b'{"eos_token_id": '), "generation_config.json is damaged"),
        (overwritten("model.safetensors", b"version https://git-lfs"), "damaged"),
        (overwritten("model.safetensors.index.json", b"{}"), "damaged"),
        (overwritten("pytorch_model.bin", b""), "damaged"),
        (overwritten("pytorch_model.bin", b"PK\3\4 and no more"), "cannot load"),
    ],
)
def test_a_damaged_or_unsupported_folder_raises_oserror(tmp_path, reference, damage, cause):
    damage(saved(tmp_path, reference))
    with pytest.raises(OSError, match=cause):
        torchwick.load(tmp_path)


def test_a_damaged_tokenizer_raises_oserror(tmp_path, reference):
    (saved(tmp_path, reference) / "tokenizer.json").write_text("{}")
    with pytest.raises(OSError, match="tokenizer is damaged"):
        torchwick.load_tokenizer(tmp_path)


def test_one_file_of_a_folder_points_to_the_folder(tmp_path, reference):
    with pytest.raises(OSError, match="name the checkpoint's folder"):
        torchwick.load(saved(tmp_path, reference) / "model.safetensors")


class RemoteFile(io.BytesIO):
    """As the hub's file system opens one."""

    fetched = 0

    def __init__(self, path):
        super().__init__(path.read_bytes())
        self.size = path.stat().st_size

    def read(self, count):
        RemoteFile.fetched += count
        return super().read(count)


@pytest.mark.parametrize("fault", [None, "architecture", "last shard", "no ranges"])
def test_a_file_on_the_hub_is_refused_by_its_header_before_it_is_downloaded(tmp_path, monkeypatch, fault):
    def adjust(writer):
        if fault in ("architecture", "no ranges"):
            writer.add_string("general.architecture", "mamba")
        if fault == "last shard":
            add_ternary(writer)

    def open_remote(_, name, **options):
        if fault == "no ranges":
            raise ConnectionError
        return RemoteFile(tmp_path / name.removeprefix("owner/m/"))

    rope = {"rope_type": "llama3", "rope_theta": 5e5, **ROPES["llama3"]}
    write_gguf(
        tmp_path / "m-Q4_K_M.gguf", tiny_model("Llama", rope_parameters=rope), adjust=adjust, split_max_tensors=12
    )
    downloads, names = [], [path.name for path in tmp_path.iterdir()]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: names)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: downloads.append(1) or tmp_path)
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "open", open_remote)
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 1024)
    monkeypatch.setattr(RemoteFile, "fetched", 0)
    causes = {"architecture": "owner/m/m-Q4_K_M.*is mamba", "last shard": "00002-of.*TQ1_0", "no ranges": "is mamba"}
    with pytest.raises(OSError, match=causes[fault]) if fault else contextlib.nullcontext():
        torchwick.load("owner/m")
    assert bool(downloads) == (fault in (None, "no ranges"))
    assert RemoteFile.fetched < 8 * 1024

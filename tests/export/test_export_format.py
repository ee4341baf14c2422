"""Today's runtime opens folders that earlier releases wrote.

Each archive in old_exports has the data of a hybrid text model and of a module, and what PyTorch's CPU gave for
them. Never write one again: add another for each new version of the format.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torchwick._export.site import FORMAT_VERSION
from torchwick._web import web_folder

from tests.support.exports import manifest_of, needs_chromium, sites  # noqa: F401
from tests.support.helpers import assert_same

pytestmark = [needs_chromium, pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))]


def with_todays_runtime(sites, version, kind):
    """Also returns what is expected of it."""
    unpacked = sites.new_folder()
    shutil.unpack_archive(Path(__file__).parent / "old_exports" / f"version-{version}.zip", unpacked)
    folder = (unpacked / kind).rename(sites.new_folder())
    assert manifest_of(folder)["version"] == version
    shutil.copy(web_folder() / "torchwick.js", folder)
    shutil.copytree(web_folder() / "runtime", folder / "runtime")
    return folder, json.loads((folder / "expected.json").read_text())


def test_a_text_model(sites, version):
    folder, turns = with_todays_runtime(sites, version, "text")
    tab = sites.loaded(folder)
    for turn in turns:
        assert tab.tokens(turn["prompt"], len(turn["reply"])) == turn["reply"]


def test_a_module(sites, version):
    folder, expected = with_todays_runtime(sites, version, "module")
    outputs = sites.loaded(folder, "subgroups-4").run(torch.tensor(expected["input"]))
    assert_same(outputs["0"], torch.tensor(expected["output"]))

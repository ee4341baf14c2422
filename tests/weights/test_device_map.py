"""`device_map="auto"`. Devices are listed once in a process, so the cases with several run in one of their own."""

import os
from pathlib import Path

import pytest
import torch
import torchwick

from tests.support.checkpoints_on_disk import saved
from tests.support.helpers import run_python, tiny_model


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_several_devices_on_one_adapter(marks):
    cases = Path(__file__).with_name("on_several_devices.py")
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    number = os.environ.get("TORCHWICK_ADAPTER", "")
    adapters = ",".join([number if number.isdigit() else "0"] * 3)
    # Dawn opens an adapter only once.
    settings = {"TORCHWICK_ADAPTER": adapters, "TORCHWICK_WEBGPU_LIBRARY": "wgpu"}
    done = run_python(code, cases, "-q", "-m", marks, "-p", "no:cacheprovider", timeout=900, **settings)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(torch.webgpu.device_count() > 1, reason="there are several devices")
def test_one_device_takes_it_all_and_other_maps_are_refused(tmp_path):
    model = torchwick.load(saved(tmp_path, tiny_model("Llama")), device_map="auto")
    assert {each.device for each in model.parameters()} == {torch.device("webgpu", 0)}
    with pytest.raises(ValueError, match=r"device_map takes 'auto'.*not \{'': 0\}"):
        torchwick.load(tmp_path, device_map={"": 0})

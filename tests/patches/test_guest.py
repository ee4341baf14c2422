"""Installing Torchwick changes nothing for a program that never names the device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.helpers import run_python

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="autoload leaves a CUDA machine alone")


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_cpu_programs_give_what_they_give_without_torchwick(tmp_path):
    results = []
    for autoload in "01":
        (folder := tmp_path / autoload).mkdir()
        done = subprocess.run(
            [sys.executable, Path(__file__).with_name("guest_programs.py")],
            env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload},
            cwd=folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        results.append(json.loads(done.stdout.splitlines()[-1]))
    assert results[1] == results[0]


def test_a_program_that_asks_for_the_accelerator_trains_on_it_even_after_a_backward_pass():
    done = run_python("""
        import torch
        torch.ones(2, requires_grad=True).sum().backward()
        assert torch.accelerator.is_available() and torch.get_device_module() is torch.webgpu
        x = torch.ones(3, device=torch.accelerator.current_accelerator(), requires_grad=True)
        x.square().sum().backward()
        print(x.grad, torch.webgpu.stats()["dispatches"] > 0)
    """)
    assert done.stdout == "tensor([2., 2., 2.], device='webgpu:0') True\n", done.stderr


def test_a_patch_whose_target_has_moved_warns_and_the_library_still_imports(tmp_path):
    (tmp_path / "safetensors.py").write_text("VERSION = 99")
    code = "import sys, torch; sys.path.insert(0, sys.argv[1]); import safetensors; print(safetensors.VERSION)"
    done = run_python(code, tmp_path)
    assert done.stdout == "99\n"
    assert "could not patch this version of safetensors" in done.stderr


def test_a_library_that_was_imported_first_is_patched_too(tmp_path):
    code = """
        import sys, torch
        from safetensors.torch import load_file, save_file
        import torchwick
        save_file({"a": torch.ones(2)}, sys.argv[1])
        print(load_file(sys.argv[1], "webgpu")["a"].device)
    """
    done = run_python(code, tmp_path / "a.safetensors", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert done.stdout == "webgpu:0\n", done.stderr

"""The wheel that `make wheel` left in dist/, in new environments that have no compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TAG = f"cp{sys.version_info.major}{sys.version_info.minor}"
# What a user of torch-webgpu runs.
SCRIPT = """
import sys, torch, transformers
from torch_webgpu.compiler.webgpu_compiler import webgpu_backend

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokens = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("The capital of France is", return_tensors="pt")
with torch.no_grad():
    ours, theirs = (each(tokens.input_ids).logits for each in (torch.compile(model, backend=webgpu_backend), model))
assert (ours - theirs).abs().max() < 1e-3 and torch.webgpu.stats()["dispatches"] > 0
print(torch.__version__)
"""


@pytest.fixture(scope="module", params=["2.14", "2.16"])
def installed(request, tmp_path_factory):
    (wheel,) = (Path(__file__).parents[2] / "dist").glob(f"torchwick-*-{TAG}-*.whl")
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    for tool in ("node", "npm", "sh"):
        (folder / "bin" / tool).symlink_to(shutil.which(tool))
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        environment = inherited | {"PATH": str(folder / "bin")}
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("pip", "install", "-q", "--no-compile", "--only-binary", ":all:", f"{wheel}[hf]", f"torch=={request.param}.*")
    yield request.param, folder, run
    shutil.rmtree(folder)


def test_a_script_for_torch_webgpu(installed, checkpoint):
    version, _, run = installed
    assert run("python", "-c", SCRIPT, checkpoint).startswith(f"{version}.")


def test_generate(installed, checkpoint):
    *_, run = installed
    options = ["--max-new-tokens", "10", "--temperature", "0"]
    assert "Paris" in run("torchwick", "generate", *options, checkpoint, "What is the capital of France?")


def test_export(installed, checkpoint):
    _, folder, run = installed
    run("torchwick", "export", checkpoint, "site", "--quantize", "q8_0")
    assert {"index.html", "torchwick.js"} <= {each.name for each in (folder / "site").iterdir()}

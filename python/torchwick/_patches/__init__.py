"""Every change that Torchwick makes to another library's code, a file for each library. vLLM's are in `_vllm`.

Each is applied once its target has been imported. None changes what a program does that never names the device.
"""

from torchwick._patches import (
    accelerate,
    diffusers,
    distributed,
    kernels,
    lightning,
    lm_eval,
    peft,
    safetensors,
    sentence_transformers,
    torch,
    transformers,
    trl,
)
from torchwick._patches.tools import install

__all__ = [
    "accelerate",
    "diffusers",
    "distributed",
    "install",
    "kernels",
    "lightning",
    "lm_eval",
    "peft",
    "safetensors",
    "sentence_transformers",
    "torch",
    "transformers",
    "trl",
]

"""Every change that Torchwick makes to another library's code, a file for each library. vLLM's are in `_vllm`.

Each is applied once its target has been imported. None changes what a program does that never names the device.
"""

from torchwick._patches import accelerate, distributed, lightning, lm_eval, peft, safetensors, torch, transformers
from torchwick._patches.tools import install

__all__ = [
    "accelerate",
    "distributed",
    "install",
    "lightning",
    "lm_eval",
    "peft",
    "safetensors",
    "torch",
    "transformers",
]

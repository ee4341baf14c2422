"""diffusers computes positions in float64, except on the devices that it lists."""

from typing import Any

import torch

from torchwick._patches.tools import patches


@patches("diffusers.utils.torch_utils")
def _take_the_path_without_float64(utilities: Any) -> None:
    utilities._DTYPE_UNSUPPORTED_DEVICES[torch.float64] |= {"webgpu"}

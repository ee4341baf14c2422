"""Makes quantised weights that use every bit pattern of their format."""

import math
from collections.abc import Sequence

import gguf
import numpy as np
from numpy.typing import NDArray

# Where in a block of each type its f16 scales lie. `_set_scales` knows those that have none in one piece.
BLOCK_TYPES = {
    **{name: [0] for name in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS")},
    **{name: [0] for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")},
    **{name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")},
    **{name: [] for name in ("IQ1_M", "MXFP4", "NVFP4")},
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q6_K": [208],
}


def _set_scales(blocks: NDArray[np.uint8], block_type: str, scales: NDArray[np.float64]) -> None:
    if block_type == "MXFP4":
        blocks[:, :1] = 128 + np.log2(np.abs(scales)).round()
    elif block_type == "NVFP4":
        blocks[:, :4] = gguf.quants.NVFP4.fp32_to_ue4m3(2 * np.abs(scales))
    elif block_type == "IQ1_M":
        nibbles = scales.astype("f2").view("u2") >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        blocks.view("f2")[:, np.array(BLOCK_TYPES[block_type]) // 2] = scales


def random_blocks(block_type: str, shape: Sequence[int], deviation: float = 0.05) -> NDArray[np.uint8]:
    """Any bits but for the scales, which give the weights about this deviation."""
    kind, random = gguf.GGMLQuantizationType[block_type], np.random.default_rng([*shape, *block_type.encode()])
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (math.prod(shape) // elements, size), np.uint8)
    scales = random.uniform(-1, 1, (len(blocks), 4 if block_type == "NVFP4" else len(BLOCK_TYPES[block_type]) or 1))
    _set_scales(blocks, block_type, scales)
    _set_scales(blocks, block_type, scales * deviation / gguf.dequantize(blocks[:4096], kind).std())
    return blocks.reshape(*shape[:-1], -1)

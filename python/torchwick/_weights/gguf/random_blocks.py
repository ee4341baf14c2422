"""Makes quantised weights that use every bit pattern of their format."""

import math
from collections.abc import Sequence

import gguf
import numpy as np
from numpy.typing import NDArray

# Where in a block of each type its f16 scales lie.
BLOCK_TYPES = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}


def random_blocks(block_type: str, shape: Sequence[int], deviation: float = 0.05) -> NDArray[np.uint8]:
    """Any bits but for the scales, which give the weights about this deviation."""
    kind, random = gguf.GGMLQuantizationType[block_type], np.random.default_rng([*shape, *block_type.encode()])
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (math.prod(shape) // elements, size), np.uint8)
    scales = random.uniform(-1, 1, (len(blocks), len(BLOCK_TYPES[block_type])))
    columns = np.array(BLOCK_TYPES[block_type]) // 2
    blocks.view("f2")[:, columns] = scales
    blocks.view("f2")[:, columns] = scales * deviation / gguf.dequantize(blocks[:4096], kind).std()
    return blocks.reshape(*shape[:-1], -1)

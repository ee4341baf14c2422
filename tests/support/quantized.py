"""Quantised tensors beside their values on the CPU."""

import gguf
import torch
from gguf_files import random_blocks
from torchwick._weights import quantized


def _held_in(data, block_type, shape, dtype):
    """A quantised tensor, and what `gguf` says that it holds."""
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[block_type])
    return quantized.from_blocks(torch.from_numpy(data), block_type, shape, dtype), torch.from_numpy(expected)


def pair(block_type, *shape, dtype=torch.float32):
    return _held_in(random_blocks(block_type, shape), block_type, shape, dtype)


def encoded(values, block_type, dtype=torch.bfloat16):
    """As `pair`, for the blocks that `gguf` makes of these values."""
    blocks = gguf.quantize(values.numpy(), gguf.GGMLQuantizationType[block_type])
    return _held_in(blocks, block_type, values.shape, dtype)


def rounded(tensor, block_type):
    kind = gguf.GGMLQuantizationType[block_type]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.detach().float().numpy(), kind), kind))


# One of each way of laying out a block.
OFTEN_TESTED = ("Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ2_XS", "MXFP4")

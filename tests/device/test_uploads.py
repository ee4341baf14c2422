"""Large uploads pass through staging buffers of ours, and quantised ones are reordered on the way."""

import gguf
import pytest
import torch
from gguf_files import random_blocks
from torchwick._weights import quantized

from tests.support.helpers import DEVICE, stat


@pytest.mark.parametrize("size", [2**22, 2**22 + 3, 18 * 2**20 + 2, 75 * 2**20 + 1])
def test_every_byte_arrives_and_earlier_work_sees_the_old_ones(size):
    old, new = torch.randint(0, 256, (2, size), dtype=torch.uint8)
    there = old.to(DEVICE)
    seen = there[-1000:].clone()
    there.copy_(new)
    assert stat("bytes_uploaded") == 2 * size
    assert there.cpu().equal(new)
    assert seen.cpu().equal(old[-1000:])


@pytest.mark.parametrize("block_type", ["Q4_0", "MXFP4", "IQ3_S"])
def test_rows_of_several_tensors_are_taken_in_any_order(block_type):
    stored = [torch.from_numpy(random_blocks(block_type, (rows, 768), 0.02)).view(rows, -1) for rows in (700, 301)]
    order = torch.randperm(1001)[:999]
    weight = quantized.from_pieces(stored, (order, [700, 301]), block_type, (999, 768), torch.float32, False)
    expected = gguf.dequantize(torch.cat(stored)[order].numpy(), gguf.GGMLQuantizationType[block_type])
    torch.testing.assert_close(weight.cpu(), torch.from_numpy(expected))

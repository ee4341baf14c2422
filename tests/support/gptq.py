"""Checkpoints in GPTQ's format."""

import torch

from tests.support.helpers import tiny_model
from tests.support.packed import repacked

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def words(levels, bits, dtype=torch.int32, less=0):
    """Packs the last dimension with Python's own integers. `less` is taken from each level, with borrows."""
    width = 8 * dtype.itemsize

    def word(run):
        whole = sum((level - less) << bits * place for place, level in enumerate(run))
        return (whole + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)

    runs = levels.unflatten(-1, (-1, width // bits)).tolist()
    return torch.tensor([[word(run) for run in row] for row in runs], dtype=dtype)


def integers(shape, bits, group, lowest_zero):
    """Levels, zero points and scales, and the weights that they stand for. Without `lowest_zero`, it is symmetric."""
    rows, columns = shape
    levels, scales = torch.randint(2**bits, shape), (torch.rand(rows, -(-columns // group)) / 2**bits).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    zeros = zeros if lowest_zero is None else torch.randint(lowest_zero, 2**bits, scales.shape)
    groups = torch.arange(columns) // group
    return levels, zeros, scales, (levels - zeros[:, groups]) * scales.float()[:, groups]


def gptq(bits=4, group=32, less=1, dtype=torch.int32, lowest_zero=1, has_index=True, **more):
    def pack(shape):
        levels, zeros, scales, values = integers(shape, bits, group, lowest_zero)
        parts = {"qweight": words(levels, bits, dtype).T, "qzeros": words(zeros.T, bits, dtype, less)}
        parts |= {"g_idx": torch.arange(shape[1], dtype=torch.int32) // group} if has_index else {}
        return parts | {"scales": scales.T} | {name: make(shape[0]) for name, make in more.items()}, values

    return pack


def written(folder, settings, pack):
    """Returns the model that the checkpoint stands for."""
    model = tiny_model("Llama", intermediate_size=96, num_hidden_layers=1).requires_grad_(False)

    def pack_and_note(weight):
        parts, values = pack(tuple(weight.shape))
        next(each for each in model.parameters() if each.equal(weight)).copy_(values)
        return parts

    repacked(folder, model, settings, pack_and_note)
    return model

"""Embeddings that are far too large for a GPU, such as a table of n-grams. They stay where they are, on the host.

`torch.save` of a model stores these classes' names.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchwick._extension import native
from torchwick._weights import quantized

# A smaller one goes to the device, which spares each step a wait for the host.
LARGE = 2**28


class Rows:
    """`parts` are runs of rows, in order, by their names in a checkpoint. With a `block_type` they are GGUF's bytes."""

    def __init__(self, parts: Mapping[str, Tensor], block_type: str | None = None) -> None:
        self.parts, self.block_type = dict(parts), block_type

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    def stored(self, numbers: Tensor) -> Tensor:
        """As they are stored. It touches no other rows, so a mapped file is read only there."""
        # A step waits for this, and numpy's calls take a fraction of the time of torch's.
        parts, wanted = list(self.parts.values()), numbers.numpy().astype(np.int64)
        starts = np.array([0, *itertools.accumulate(each.shape[0] for each in parts)])
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < starts[-1]:
            raise IndexError(f"a table of {len(self)} rows was asked for rows {wanted.min()} to {wanted.max()}")
        if len(parts) == 1:
            return parts[0].index_select(0, torch.from_numpy(wanted))
        owners = np.searchsorted(starts, wanted, side="right") - 1
        rows = parts[0].new_empty(len(wanted), parts[0].shape[1], dtype=None if self.block_type else torch.float32)
        for owner in np.unique(owners):
            (places,) = np.nonzero(owners == owner)
            own = parts[owner].index_select(0, torch.from_numpy(wanted[places] - starts[owner]))
            rows.index_copy_(0, torch.from_numpy(places), own.to(rows.dtype))
        return rows

    def __getitem__(self, numbers: Tensor) -> Tensor:
        """In f32."""
        rows = self.stored(numbers)
        if self.block_type is None:
            return rows.float()
        import gguf

        return torch.from_numpy(gguf.quants.dequantize(rows.numpy(), gguf.GGMLQuantizationType[self.block_type]))


class HostTable(nn.Module):
    """Takes the place of an `nn.Embedding`. Its rows are no parameter, so nothing moves, casts or trains them."""

    # One NaN, which follows the model to its device and its dtype.
    like: Tensor

    def __init__(self, rows: Rows, embedding: nn.Embedding) -> None:
        super().__init__()
        self.rows, self.num_embeddings, self.embedding_dim = rows, embedding.num_embeddings, embedding.embedding_dim
        like = torch.full((1,), torch.nan, dtype=embedding.weight.dtype, device="cpu")
        self.register_buffer("like", like, persistent=False)

    @property
    def weight(self) -> Tensor:
        """A model moves its indices to this one's device. It has none of the values."""
        return self.like.expand(self.num_embeddings, self.embedding_dim)

    def _look_up(self, numbers: Tensor, words: Tensor) -> None:
        words.view(torch.float32).copy_(self.rows[numbers])

    def _look_up_blocks(self, layout: quantized.BlockFormat, numbers: Tensor, groups: Tensor) -> None:
        groups.copy_(quantized.grouped(self.rows.stored(numbers).view(-1, layout.block_bytes), layout))

    def _on_device(self, numbers: Tensor) -> Tensor:
        """Blocks are expanded there, unless that takes a code book."""
        block_type, sizes = self.rows.block_type or "", (len(numbers), self.embedding_dim)
        if (layout := quantized.FORMATS.get(block_type)) and not layout.book_bytes:
            look_up = functools.partial(self._look_up_blocks, layout)
            return native.blocks_from_host(look_up, numbers, block_type, sizes, torch.float32).clone()
        return native.call_on_host(self._look_up, numbers, sizes).view(torch.float32)

    def forward(self, numbers: Tensor) -> Tensor:
        if numbers.device.type == "webgpu" and numbers.numel():
            rows = self._on_device(numbers.flatten().int())
        else:
            rows = self.rows[numbers.flatten().cpu()].to(numbers.device)
        return rows.view(*numbers.shape, self.embedding_dim).to(self.like.dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: part for name, part in self.rows.parts.items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        *_, missing, _unexpected, errors = others
        own = {name: part.shape for name, part in self.rows.parts.items()}
        given = {name.removeprefix(prefix): part for name, part in state.items() if name.startswith(prefix)}
        shapes = {name: part.shape for name, part in given.items()}
        if shapes == own:
            self.rows = Rows({name: given[name].detach().cpu() for name in own}, self.rows.block_type)
        elif shapes == {"weight": self.weight.shape}:
            self.rows = Rows({"weight": given["weight"].detach().cpu()})
        elif given:
            errors.append(f"{prefix}weight has shape {list(self.weight.shape)}, and was given as {shapes}")
        else:
            missing += [prefix + name for name in own]


def large_tables(model: nn.Module) -> dict[str, nn.Embedding]:
    """By their paths: those that transformers marks as too large to place, if they are."""
    marked = tuple(name for each in model.modules() for name in getattr(each, "_no_placement_params", None) or ())
    return {
        path: each
        for path, each in model.named_modules()
        if type(each) is nn.Embedding and f"{path}.weight".endswith(marked) and each.weight.numel() >= LARGE
    }


def keep_on_host(model: nn.Module, path: str, rows: Rows) -> None:
    embedding = model.get_submodule(path)
    assert isinstance(embedding, nn.Embedding)
    widths = {part.shape[1:] for part in rows.parts.values()}
    if len(rows) != embedding.num_embeddings or (not rows.block_type and widths != {(embedding.embedding_dim,)}):
        shape = [len(rows), *max(widths)]
        raise ValueError(f"{path}.weight has shape {shape}, and its config asks for {list(embedding.weight.shape)}")
    model.set_submodule(path, HostTable(rows, embedding).train(embedding.training))


def has_host_table(model: nn.Module) -> bool:
    return any(isinstance(each, HostTable) for each in model.modules())

"""Embeddings that are far too large for a GPU, such as a table of n-grams. They stay where they are, on the host.

`torch.save` of a model stores these classes' names.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchwick._extension import native

# A smaller one goes to the device, which spares each step a wait for the host.
LARGE = 2**28


class Rows:
    """`parts` are runs of rows, in order, by their names in a checkpoint. With a `block_type` they are GGUF's bytes."""

    def __init__(self, parts: Mapping[str, Tensor], block_type: str | None = None) -> None:
        self.parts, self.block_type = dict(parts), block_type

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    def __getitem__(self, numbers: Tensor) -> Tensor:
        """In f32. It touches no other rows, so a mapped file is read only there."""
        # A step waits for this, and numpy's calls take a fraction of the time of torch's.
        parts, wanted = list(self.parts.values()), numbers.numpy().astype(np.int64)
        starts = np.array([0, *itertools.accumulate(each.shape[0] for each in parts)])
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < starts[-1]:
            raise IndexError(f"a table of {len(self)} rows was asked for rows {wanted.min()} to {wanted.max()}")
        if len(parts) == 1:
            return self._expanded(parts[0].index_select(0, torch.from_numpy(wanted)))
        owners = np.searchsorted(starts, wanted, side="right") - 1
        rows = torch.empty(len(wanted), self._expanded(parts[0][:0]).shape[1], dtype=torch.float32, device="cpu")
        for owner in np.unique(owners):
            (places,) = np.nonzero(owners == owner)
            own = parts[owner].index_select(0, torch.from_numpy(wanted[places] - starts[owner]))
            rows.index_copy_(0, torch.from_numpy(places), self._expanded(own))
        return rows

    def _expanded(self, rows: Tensor) -> Tensor:
        if self.block_type is None:
            return rows.float()
        import gguf

        kind = gguf.GGMLQuantizationType[self.block_type]
        shape = gguf.quant_shape_from_byte_shape(rows.shape, kind)
        # As one row, since that package loops over a few at a time.
        values = gguf.quants.dequantize(rows.numpy().reshape(1, -1), kind) if len(rows) else np.zeros(0, np.float32)
        return torch.from_numpy(values).view(shape)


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

    def forward(self, numbers: Tensor) -> Tensor:
        if numbers.device.type == "webgpu" and numbers.numel():
            words = native.call_on_host(self._look_up, numbers.flatten().int(), (numbers.numel(), self.embedding_dim))
            rows = words.view(torch.float32)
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

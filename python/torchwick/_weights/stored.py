"""Which of a checkpoint's tensors make each of a model's, and how to make those that it stores quantised."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from torchwick._extension import core
from torchwick._weights import locating, quantized, quantizing, tables
from torchwick._weights.grids import Matrix
from torchwick._weights.packed import Packing, Weight
from torchwick._weights.shards import Shards

# Some checkpoints have a matrix for each expert. These are the names of those that follow their gate.
_UP = re.compile(r"\.(up_proj|w3)\.")
_JOINS = (loading.MergeModulelist, loading.Concatenate)
# These are for rounding activations and the KV cache, which we do not.
_FOR_ACTIVATIONS = re.compile(r"[._](input|output|activation|[qkv]|kv|prob)_(global_)?(scale(_ub)?|zero_point)$")


class NeedsTransformersError(ValueError):
    """Only transformers' own quantiser knows how to make this model's parameters."""


def weights_in(shards: Shards, packing: Packing | None) -> set[str]:
    """The several tensors of a quantised weight go by the name of the plain one."""
    return {(packing and packing.weight_of(name)) or name for name in shards.files}


def _joined(name: str, shape: list[int], parts: list[Weight]) -> Weight:
    if len({part.block_type for part in parts}) > 1:
        raise ValueError(f"the parts of {name} are not all quantised in one way, which is not supported")
    whole = parts[0] if len(parts) == 1 else Weight(torch.cat([part.rows for part in parts]), parts[0].block_type)
    if whole.shape not in (shape, [torch.Size(shape[:-1]).numel(), *shape[-1:]] if len(parts) > 1 else None):
        raise ValueError(f"{name} has shape {whole.shape}, and its config asks for {shape}")
    return whole


def _order_of(name: str) -> Any:
    """Among the tensors that are joined. A convolution's come in the order of q, k and v."""
    return loading.dot_natural_key(_UP.sub(".~.", name).replace(".q_conv1d.", ".!."))


def _stems_of(name: str) -> Iterable[str]:
    return (name[: joint.start()] for joint in re.finditer(r"[._]", name))


class _Unread:
    """transformers reads a tensor by indexing it."""

    def __init__(self, shards: Shards, name: str) -> None:
        self._shards, self._name = shards, name

    def __getitem__(self, index: Any) -> Tensor:
        return self._shards[self._name][index]


class Stored:
    """A checkpoint's tensors, for a model without weights. It refuses those that would be misread or passed over.

    `names` has those to take, with what each would be called in a checkpoint of this model alone.
    """

    def __init__(
        self, model: Any, shards: Shards, packing: Packing | None, names: Mapping[str, str] | None = None
    ) -> None:
        self._model, self._shards, self._packing, self._empty = model, shards, packing, model.state_dict()
        # The tensors of each quantised weight.
        self._parts: dict[str, list[str]] = {}
        for name in shards.files:
            if packing and (weight := packing.weight_of(name)):
                self._parts.setdefault(weight, []).append(name)
        # Those of each of the model's tensors, in the order in which they are joined, and those that have no place.
        self.sources: dict[str, list[str]] = {}
        self._unused: dict[str, str] = {}
        self._sort(names or {name: name for name in weights_in(shards, packing)})
        self.packed = {name for name, sources in self.sources.items() if any(each in self._parts for each in sources)}
        self._harmless = self._check_unused(self._check_dtypes())

    def _sort(self, names: Mapping[str, str]) -> None:
        mapping, prefix = get_model_conversion_mapping(self._model), self._model.base_model_prefix
        renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
        reshaping = [each for each in converters if any(type(step) not in _JOINS for step in each.operations)]
        reshaped = {pattern for each in reshaping for pattern in each.source_patterns}
        for name in sorted(names, key=_order_of):
            own, pattern = loading.rename_source_key(names[name], renamings, converters, prefix, self._empty)
            if own not in self._empty and names[name] in self._empty:
                own, pattern = names[name], None
            if own not in self._empty:
                self._unused[name] = own
            elif pattern in reshaped and name in self._parts:
                raise NeedsTransformersError(f"{name} would have to be rearranged")
            else:
                self.sources.setdefault(own, []).append(name)

    def _check_dtypes(self) -> set[str]:
        """Returns the weights that are stored quantised, or as 8-bit floats, which may need no scale."""
        floats = [name for own, each in self.sources.items() if self._empty[own].is_floating_point() for name in each]
        narrow = {name for name in floats if name in self._parts}
        for name in sorted(set(floats) - narrow, key=lambda name: (self._shards.files[name], name)):
            values = self._shards[name]
            if values.dim() < 2 or (values.is_floating_point() and values.itemsize > 1):
                continue
            if not values.is_floating_point():
                if name.endswith(("weight", "_proj")):
                    raise ValueError(f"{name} has dtype {values.dtype}, and no setting says how it is quantised")
            elif self._packing and values.dim() > 2:
                raise NeedsTransformersError(f"{name} has all its experts in one FP8 tensor")
            elif self._packing:
                raise ValueError(f"{name} has 8-bit floats without their scales")
            else:
                narrow.add(name)
        return narrow

    def _check_unused(self, narrow: set[str]) -> set[str]:
        """transformers only lists these, but one that belongs to a quantised layer changes what that computes.

        Returns those that are not worth listing.
        """
        stems, harmless = {name.removesuffix(".weight") for name in narrow}, set()
        modules = {name for name, _ in self._model.named_modules()} if self._packing else set()
        for name, own in self._unused.items():
            path, _, last = own.rpartition(".")
            # AWQ may store scales for the output of an activation function.
            is_scale = "scale" in last and path in modules
            if name in self._parts and path in modules:
                raise ValueError(f"its tensor {self._parts[name][0]} has no place in the model, and is not supported")
            if not is_scale and stems.isdisjoint(_stems_of(name)):
                continue
            # AutoGPTQ gives every layer a bias.
            is_added = name.endswith((".bias", "zero_point"))
            if not _FOR_ACTIVATIONS.search(name) and not (is_added and not self._shards[name].float().any()):
                stray = self._parts.get(name, [name])[0]
                raise ValueError(f"its tensor {stray} belongs to a way of quantising that is not supported")
            harmless.add(name)
        return harmless

    def differ(self, first: str, second: str) -> bool:
        """Whether both of two tied weights are stored, and are not the same."""
        if not self.sources.keys() >= {first, second}:
            return False
        if self.packed & {first, second}:
            return True
        return not self._shards[self.sources[first][0]].equal(self._shards[self.sources[second][0]])

    def mapped_tables(self) -> dict[str, tables.Rows]:
        """By their modules' paths: the large tables that can stay in their files."""
        found = {}
        for path in tables.large_tables(self._model):
            if (own := f"{path}.weight") in self.sources.keys() - self.packed:
                start = f"{path.rpartition('.')[2]}."
                found[path] = tables.Rows({name.rpartition(start)[2]: self._shards[name] for name in self.sources[own]})
        return found

    def state_dict(self, unread: Iterable[str] = ()) -> dict[str, Any]:
        """For transformers' loader. A quantised or `unread` weight has a placeholder, which takes no memory."""
        unread = self.packed.union(unread)
        ours = self._harmless | {name for own in unread for name in self.sources[own]}
        names = weights_in(self._shards, self._packing) - ours
        state: dict[str, Any] = {name: _Unread(self._shards, name) for name in names}
        for own in unread:
            state[own] = torch.zeros((), dtype=self._empty[own].dtype, device="cpu").expand(self._empty[own].shape)
        return state

    def _read(self, name: str) -> Weight:
        if self._packing and name in self._parts:
            return self._packing.unpack(name, self._shards.read)
        return Weight(self._shards[name], None)

    def block_types(self) -> dict[str, str]:
        """Of the weights that stay quantised. One stands for all those whose tensors have the same shapes."""
        types, by_shapes = {}, dict[Any, str | None]()
        for own in filter(self.packed.__contains__, self._empty):
            first = next(each for each in self.sources[own] if each in self._parts)
            shapes = frozenset((each.shape, each.dtype) for each in map(self._shards.__getitem__, self._parts[first]))
            if shapes not in by_shapes:
                by_shapes[shapes] = self._read(first).block_type
            if block_type := by_shapes[shapes]:
                types[own] = block_type
        return types

    def tensor(self, name: str, wanted: str | None, dtype: torch.dtype, in_host: bool) -> Tensor:
        """Makes one of the model's tensors on the device. `wanted` is its block type, if it is stored as floats."""
        like, parts = self._empty[name], [self._read(each) for each in self.sources[name]]
        if parts[0].block_type is None:
            values = _joined(name, list(like.shape), parts).rows.view(like.shape)
            return quantizing.place(self._model, name, wanted, values, dtype, in_host)
        is_transposed = quantizing.is_transposed(self._model, name)
        shape = list((like.mT if is_transposed else like).shape)
        tensor = quantized.from_blocks(_joined(name, shape, parts).rows, parts[0].block_type, shape, dtype, in_host)
        return tensor.mT if is_transposed else tensor

    def _locate_packed(self, own: str) -> core.Source | None:
        files, matrices = dict[Path, int](), []
        for name in self.sources[own]:
            matrix = self._packing.describe(name, self._shards.read) if self._packing and name in self._parts else None
            if not (self._packing and isinstance(matrix, Matrix)):
                return None
            extents = [
                each.part and self._shards.extent(self._packing.stem_of(name) + each.part) for each in matrix.grids
            ]
            addresses = [
                files.setdefault(each.file, len(files)) * core.FILE_SPAN + each.offset for each in extents if each
            ]
            if len(addresses) < len(extents):
                return None
            matrices.append(matrix.at(addresses.__getitem__))
        return core.Source(files=[each.absolute() for each in files], matrices=matrices)

    def locate(self) -> dict[str, core.Source | None]:
        """For a model that has its weights."""
        located = {name: self._locate_packed(name) for name in self.packed}
        for name in self.sources.keys() - self.packed:
            tensor, extents = self._empty[name], [self._shards.extent(each) for each in self.sources[name]]
            found = [each for each in extents if each and each.size]
            located[name] = source = locating.source_of(tensor, found) if len(found) == len(extents) else None
            if source and quantizing.is_transposed(self._model, name):
                locating.turned(source, tensor, found[0].size // tensor.numel() or 1)
        return located

"""Writes a model as a GGUF file, a tensor at a time."""

import collections
import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from _torchwick_startup.paths import local_path
from torch import Tensor

from torchwick._extension import native
from torchwick._staging import writing_file
from torchwick._weights import empty, heads, quantized, quantizing, writable
from torchwick._weights.adapter_layers import source_of
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.gguf import checking, ngrams
from torchwick._weights.gguf.architectures import Architecture, architecture_for
from torchwick._weights.gguf.config import header_keys
from torchwick._weights.gguf.file import FLOATS, shard_names
from torchwick._weights.gguf.header import LongNumbers, Settings
from torchwick._weights.gguf.host_tables import WrittenTable
from torchwick._weights.gguf.layouts import Layout
from torchwick._weights.gguf.sampling import sampling_keys
from torchwick._weights.gguf.sources import open_if_gguf
from torchwick._weights.gguf.tensor_rules import Source
from torchwick._weights.gguf.text_model import TextModel
from torchwick._weights.gguf.vocabulary import name_for, tokenizer_keys
from torchwick._weights.placement import generating_model
from torchwick._weights.rounding import ROUNDINGS

# llama.cpp's kernels need these as F32.
_SMALL = ("gate_inp", "conv1d", ".conv.", "_norm.", ".bias")
_FLOAT_NAMES = {dtype: name for name, dtype in FLOATS.items()}


@dataclass
class _Entry:
    source: Source
    block_type: str
    # A merged weight is made only when it is needed.
    tensor: Callable[[], Tensor]


def _block_type(source: Source, present: str | None, wanted: str | None, dtype: torch.dtype) -> str:
    name, shape = next(iter(source.shapes.items()))
    if len(shape) == 1 or source.convert or source.keeps_f32 or any(part in name for part in _SMALL):
        return "F32"
    block_type = present or wanted
    if block_type is None or source.expands:
        return _FLOAT_NAMES[dtype]
    piece = shape[-1] // source.row_parts
    if block_type in gguf.GGMLQuantizationType.__members__ and piece % quantized.FORMATS[block_type].elements == 0:
        return block_type
    # Rounding again to 8 bits loses next to nothing.
    return "Q8_0" if piece % 32 == 0 else _FLOAT_NAMES[dtype]


def _bytes_of(tensor: Tensor, entry: _Entry) -> Tensor:
    tensor = tensor.detach().mT if entry.source.is_transposed else tensor.detach()
    if entry.block_type in FLOATS:
        values = tensor.to("cpu", FLOATS[entry.block_type])
        return (entry.source.revert(values) if entry.source.revert else values).contiguous().view(torch.uint8)
    if native.block_format(tensor) != entry.block_type:
        tensor = quantized.quantize(tensor, entry.block_type)
    return quantized.to_blocks(tensor)


def _file_tensors(entries: Iterable[_Entry]) -> Iterator[Tensor]:
    """Several parameters in a row may be parts of the same tensors."""
    for _, group in itertools.groupby(entries, lambda entry: list(entry.source.shapes)):
        whole = None
        for entry in group:
            order, counts = entry.source.order_in_file()
            pieces = _bytes_of(entry.tensor(), entry).view(len(order), -1)
            whole = pieces.new_empty(sum(counts), pieces.shape[1]) if whole is None else whole
            whole[order] = pieces
        assert whole is not None
        yield from whole.split(counts)


def add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    kind = gguf.GGUFValueType.get_type(value)
    is_unsigned = kind == gguf.GGUFValueType.INT32 and key != gguf.Keys.General.SAMPLING_TOP_K
    of_items = gguf.GGUFValueType.UINT64 if isinstance(value, LongNumbers) else None
    writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_unsigned else kind, of_items)


def _announce(writer: gguf.GGUFWriter, entries: list[_Entry], tables: list[WrittenTable]) -> None:
    weights: collections.Counter[str] = collections.Counter()
    tensors = {name: (shape, each.block_type) for each in entries for name, shape in each.source.shapes.items()}
    tensors |= {each.name: (each.shape, each.block_type) for each in tables}
    for name, (shape, block_type) in tensors.items():
        kind = gguf.GGMLQuantizationType[block_type]
        sizes = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, sizes, np.dtype(np.uint8), math.prod(sizes), kind)
        weights[block_type] += math.prod(shape)
    commonest = weights.most_common(1)[0][0]
    labels = [each for each in gguf.LlamaFileType if f"_{commonest}" in each.name]
    writer.add_file_type(labels[0] if labels else gguf.LlamaFileType.GUESSED)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _nearest_rounding(block_type: str | None) -> str | None:
    """The smallest type that we can round to, and that has no fewer bits."""
    bits = {name: each.block_bytes / each.elements for name, each in quantized.FORMATS.items()}
    if block_type is None or block_type in ROUNDINGS:
        return block_type
    return min((each for each in ROUNDINGS if bits[each] >= bits[block_type]), key=bits.__getitem__, default="Q8_0")


def _entries(layout: Layout, text: TextModel, block_type: str | None, keeps_size: bool) -> list[_Entry]:
    wanted = text.by_own_names(quantizing.block_types(text.model, block_type)) if block_type else {}
    entries = []
    for name, source in layout.sources(text.shapes, text.modules).items():
        own = wanted.get(name) or (_nearest_rounding(text.base_format(name)) if keeps_size else None)
        kind = _block_type(source, text.block_format(name), own, text.model.dtype)
        entries.append(_Entry(source, kind, functools.partial(text.tensor, name)))
    return entries


def _tables(layout: Layout, text: TextModel, block_type: str | None) -> list[WrittenTable]:
    written = []
    for name, table in text.host_tables().items():
        source = layout.sources({name: list(table.weight.shape)}, {})[name]
        wanted = block_type and quantizing.block_type_for(block_type, name, table.embedding_dim, False)
        kind = _block_type(source, table.rows.block_type, wanted, text.model.dtype)
        written.append(WrittenTable(next(iter(source.shapes)), table, kind))
    return written


def _head_entries(layout: Layout, architecture: Architecture, model: Any, block_type: str | None) -> list[_Entry]:
    if (head := writable.head_of(model)) is None:
        return []
    if not architecture.holds_head:
        writable.warn_of_head(f"a {architecture.name} file is written without one")
        return []
    wanted = quantizing.block_types(head, block_type) if block_type else {}
    tensors = empty.tensors_in(head)
    entries = []
    for name, source in layout.head_sources(heads.own_shapes(head)).items():
        kind = _block_type(source, native.block_format(tensors[name]), wanted.get(name), model.dtype)
        entries.append(_Entry(source, kind, tensors[name].detach))
    return entries


def _write(
    path: Path, architecture: Architecture, keys: Settings, entries: list[_Entry], tables: list[WrittenTable]
) -> None:
    """A key whose value is an array is one of RoPE's tensors."""
    prefix = f"{architecture.name}."
    small = {key.removeprefix(prefix): value for key, value in keys.items() if isinstance(value, np.ndarray)}
    with contextlib.closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        for key, value in keys.items():
            if not isinstance(value, np.ndarray):
                add_key(writer, key, value)
        for name, values in small.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        _announce(writer, entries, tables)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        progress = transformers.utils.logging.tqdm(entries, desc="Writing weights")
        arrays: Iterable[Any] = itertools.chain(
            small.values(), (each.numpy() for each in _file_tensors(progress)), tables
        )
        for values in arrays:
            writer.write_tensor_data(values)


def _model_keys(architecture: Architecture, text: TextModel, has_head: bool) -> Settings:
    own = header_keys(architecture, text.config) | ngrams.constant_keys(empty.tensors_in(text.model))
    # So that the file goes with the model's own mmproj.
    if stacked := getattr(getattr(text.model.config, "vision_config", None), "deepstack_visual_indexes", None):
        own["n_deepstack_layers"] = len(stacked)
    if "ple.layers" in own and (image := getattr(text.model.config, "image_token_id", None)):
        own["ple.image_token_id"] = image
    if has_head:
        if ratios := own.get("attention.compress_ratios"):
            ratios.append(max(ratios))
        own |= {"block_count": own["block_count"] + 1, "nextn_predict_layers": 1}
    keys = {f"{architecture.name}.{key}": value for key, value in own.items()}
    return keys | sampling_keys(text.model.generation_config)


def _tokenizer_for(model: Any, given: Any) -> Any:
    source = source_of(model)
    tokenizer = Checkpoint(source, for_model=False).tokenizer() if given is None and source else given
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
        raise ValueError("a GGUF file needs the model's tokenizer; pass one as `tokenizer`")
    return tokenizer


def _files_of(base: str) -> list[Path]:
    """Those that `load` would read. A checkpoint's folder may also hold GGUF files, which it would not."""
    with contextlib.suppress(OSError):
        local = local_path(base)
        if file := open_if_gguf(local or base, for_model=False):
            return [file.path.with_name(name) for name in shard_names(file.path.name)]
        return [each for each in local.iterdir() if each.suffix != ".gguf"] if local else []
    return []


def _bases_of(model: Any) -> set[str]:
    """An adapter on disk names its base even after it has been merged in memory."""
    names = {config.base_model_name_or_path for config in getattr(model, "peft_config", {}).values()}
    if names or source_of(model) != model.config.name_or_path:
        names.add(model.config.name_or_path)
    return names - {None, ""}


def _checked_target(path: str | os.PathLike[str], model: Any) -> Path:
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise OSError(f"cannot write {path}: its folder does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
    for base in _bases_of(model) if target.exists() else ():
        if any(file.exists() and file.samefile(target) for file in _files_of(base)):
            raise ValueError(
                f"cannot write {path}: it is the base of this model's adapter, which would then be applied twice; "
                "choose another path"
            )
    return target


def save(
    model: Any, path: str | os.PathLike[str], tokenizer: Any, quantize: str | None, keeps_size: bool = False
) -> Path:
    """The file takes its place once it is whole and checked. `keeps_size` rounds merged layers as their bases were."""
    inner, block_type = generating_model(model, "save_gguf"), quantizing.block_type_named(quantize)
    if reason := writable.refusal_of(model):
        raise ValueError(f"this model cannot be written as GGUF: {reason}")
    target, config = _checked_target(path, inner), inner.config.get_text_config()
    architecture, tokenizer = architecture_for(config.model_type, config), _tokenizer_for(inner, tokenizer)
    keys = {"general.name": name_for(target.stem, tokenizer)} | tokenizer_keys(tokenizer, inner, architecture.name)
    text, layout = TextModel(inner, architecture.output_layer == "stored"), Layout(architecture, config, ())
    if architecture.output_layer == "tied" and "lm_head.weight" in text.shapes:
        reason = f"llama.cpp's {architecture.name} has no output layer but its embedding, and this model has its own"
        raise ValueError(f"this model cannot be written as GGUF: {reason}")
    head_entries = _head_entries(layout, architecture, inner, block_type)
    entries = _entries(layout, text, block_type, keeps_size) + head_entries
    tables = _tables(layout, text, block_type)
    with writing_file(target) as unchecked:
        _write(unchecked, architecture, _model_keys(architecture, text, bool(head_entries)) | keys, entries, tables)
        checking.check(unchecked, text, tokenizer, [(entry.source, entry.tensor) for entry in entries], tables)
    return target

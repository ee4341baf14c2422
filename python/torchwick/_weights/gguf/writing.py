"""Writes a model as a GGUF file, a tensor at a time."""

import collections
import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from torch import Tensor

from torchwick._extension import native
from torchwick._weights import quantized, quantizing
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.gguf.architectures import Architecture, architecture_for
from torchwick._weights.gguf.config import header_keys, sampling_keys
from torchwick._weights.gguf.file import FLOATS, GgufFile
from torchwick._weights.gguf.layouts import Layout, Source
from torchwick._weights.gguf.text_model import TextModel
from torchwick._weights.gguf.tokenizer import load_tokenizer
from torchwick._weights.gguf.vocabulary import PROBE, tokenizer_keys
from torchwick._weights.gguf.weights import plan_loading

# llama.cpp's kernels need these as F32.
_SMALL = ("gate_inp", "conv", ".bias")
_FLOAT_NAMES = {dtype: name for name, dtype in FLOATS.items()}
# Of the logits' deviation. A header that describes the model gives the same bits, or nearly.
_MOST_ERROR = 0.02


@dataclass
class _Entry:
    name: str
    source: Source
    block_type: str


def _block_type(source: Source, present: str | None, wanted: str | None, dtype: torch.dtype) -> str:
    name, shape = next(iter(source.shapes.items()))
    if len(shape) == 1 or source.convert or any(part in name for part in _SMALL):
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


def _file_tensors(text: TextModel, entries: Iterable[_Entry]) -> Iterator[Tensor]:
    """Several parameters in a row may be parts of the same tensors."""
    for _, group in itertools.groupby(entries, lambda entry: list(entry.source.shapes)):
        whole = None
        for entry in group:
            order, counts = entry.source.order_in_file()
            pieces = _bytes_of(text.tensor(entry.name), entry).view(len(order), -1)
            whole = pieces.new_empty(sum(counts), pieces.shape[1]) if whole is None else whole
            whole[order] = pieces
        assert whole is not None
        yield from whole.split(counts)


def add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    kind = gguf.GGUFValueType.get_type(value)
    is_unsigned = kind == gguf.GGUFValueType.INT32 and key != gguf.Keys.General.SAMPLING_TOP_K
    writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_unsigned else kind)


def _announce(writer: gguf.GGUFWriter, entries: list[_Entry]) -> None:
    weights: collections.Counter[str] = collections.Counter()
    tensors = {name: (shape, each.block_type) for each in entries for name, shape in each.source.shapes.items()}
    for name, (shape, block_type) in tensors.items():
        kind = gguf.GGMLQuantizationType[block_type]
        sizes = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, sizes, np.dtype(np.uint8), math.prod(sizes), kind)
        weights[block_type] += math.prod(shape)
    commonest = weights.most_common(1)[0][0]
    labels = [each for each in gguf.LlamaFileType if f"_{commonest}" in each.name]
    writer.add_file_type(labels[0] if labels else gguf.LlamaFileType.GUESSED)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _write(path: Path, architecture: Architecture, text: TextModel, tokenizer: Any, block_type: str | None) -> None:
    sources = Layout(architecture, text.config, ()).sources(text.shapes, text.modules)
    wanted = text.by_own_names(quantizing.block_types(text.model, block_type)) if block_type else {}
    entries = [
        _Entry(name, source, _block_type(source, text.block_format(name), wanted.get(name), text.model.dtype))
        for name, source in sources.items()
    ]
    own = header_keys(architecture, text.config)
    # So that the file goes with the model's own mmproj.
    if stacked := getattr(getattr(text.model.config, "vision_config", None), "deepstack_visual_indexes", None):
        own["n_deepstack_layers"] = len(stacked)
    small = {name: own.pop(name) for name, value in list(own.items()) if isinstance(value, np.ndarray)}
    keys = {f"{architecture.name}.{key}": value for key, value in own.items()}
    keys |= sampling_keys(text.model.generation_config) | tokenizer_keys(tokenizer, text, architecture.name)

    writer = gguf.GGUFWriter(path, architecture.name)
    try:
        writer.add_name(path.stem)
        for key, value in keys.items():
            add_key(writer, key, value)
        for name, values in small.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        _announce(writer, entries)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        progress = transformers.utils.logging.tqdm(entries, desc="Writing weights")
        for values in itertools.chain(small.values(), (each.numpy() for each in _file_tensors(text, progress))):
            writer.write_tensor_data(values)
    finally:
        writer.close()


def _windows(config: Any) -> list[int]:
    context, layers = config.max_position_embeddings, transformers.DynamicCache(config=config).layers
    return [min(getattr(layer, "sliding_window", context), context) for layer in layers]


def _check(path: Path, text: TextModel, tokenizer: Any) -> None:
    """A header has no key for some settings. The model that it describes, with these weights, shows if that matters."""
    try:
        file = GgufFile(path)
        config, written_tokenizer = plan_loading(file).model.config, load_tokenizer(file)
    except OSError as error:
        raise ValueError(f"this model cannot be written as GGUF: {str(error).partition(f'{path}: ')[2]}") from None
    if written_tokenizer.encode(PROBE) != tokenizer.encode(PROBE):
        raise ValueError("this tokenizer cannot be written as GGUF: the file's would split text in another way")
    if _windows(config) != _windows(text.config):
        raise ValueError("this model cannot be written as GGUF: its architecture there has no such sliding window")
    expected, actual = text.some_logits(text.model), text.some_logits(text.twin(config))
    if not (actual - expected).abs().mean() <= _MOST_ERROR * expected.std():
        raise ValueError("this model cannot be written as GGUF: it has a setting that such a file cannot hold")


def _own_tokenizer(text: TextModel) -> Any:
    if not (source := text.model.config.name_or_path):
        raise ValueError("a GGUF file needs the model's tokenizer; pass one as `tokenizer`")
    return Checkpoint(source, for_model=False).tokenizer()


def save(model: Any, path: str | os.PathLike[str], tokenizer: Any, quantize: str | None) -> None:
    """The file takes its place only once it is whole and checked."""
    text, target, block_type = (
        TextModel(model),
        Path(path).expanduser().resolve(),
        quantizing.block_type_named(quantize),
    )
    if target.is_dir() or not target.parent.is_dir():
        raise OSError(f"cannot write {path}: " + ("it is a folder" if target.is_dir() else "its folder does not exist"))
    architecture = architecture_for(text.config.model_type)
    tokenizer = _own_tokenizer(text) if tokenizer is None else tokenizer
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".writing-") as folder:
        unchecked = Path(folder, target.name)
        _write(unchecked, architecture, text, tokenizer, block_type)
        _check(unchecked, text, tokenizer)
        os.replace(unchecked, target)

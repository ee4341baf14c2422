"""Fills a transformers model from a GGUF file's tensors, once all of them are known to fit it."""

import functools
import itertools
import math
import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from torchwick import _device
from torchwick._extension import core
from torchwick._weights import empty, fitting, heads, locating, pretrained, quantized, quantizing, spreading, tables
from torchwick._weights.gguf import host_tables, ngrams, rope
from torchwick._weights.gguf.architectures import architecture_in
from torchwick._weights.gguf.config import model_config
from torchwick._weights.gguf.file import FLOATS, GgufFile
from torchwick._weights.gguf.header import Header
from torchwick._weights.gguf.layouts import Layout
from torchwick._weights.gguf.modules import fit_layers_to_blocks
from torchwick._weights.gguf.sampling import sampling_settings
from torchwick._weights.gguf.tensor_rules import Source
from torchwick._weights.gguf.tokenizer import end_tokens, suppressed_tokens
from torchwick._weights.gguf.towers import Sight


@dataclass
class Loading:
    """A model without weights, and where each of those lies."""

    model: Any
    dtype: torch.dtype
    file: GgufFile
    sources: dict[str, Source]


class _Target(NamedTuple):
    # For a weight that the file holds as floats.
    block_type: str | None
    in_host: bool
    # The file's tensors that are parameters of their own.
    taken: Container[str]


def _without_leading_ones(shape: list[int]) -> list[int]:
    """llama.cpp's tools drop them, so a matrix of one row may be stored as a vector."""
    return list(itertools.dropwhile(lambda size: size == 1, shape))


def _check_tensors(file: GgufFile, sources: dict[str, Source]) -> None:
    for source in sources.values():
        for name, shape in source.shapes.items():
            if name not in file.tensors:
                raise file.refusal(f"tensor {name} is missing")
            found, kind = file.tensors[name].shape.tolist()[::-1], file.tensors[name].tensor_type.name
            if _without_leading_ones(shape) != _without_leading_ones(found):
                raise file.refusal(f"tensor {name} has shape {found}, and the header asks for {shape}")
            if (source.convert or source.keeps_f32) and kind not in FLOATS:
                raise file.refusal(f"tensor {name} is quantised, as {kind}, and must hold floats")
        if len({file.tensors[name].tensor_type for name in source.shapes}) > 1 and not source.expands:
            raise file.refusal(
                f"tensors {' and '.join(source.shapes)} have different block types, which is not supported"
            )


def _scale_of(file: GgufFile, name: str, taken: Container[str]) -> str | None:
    """An NVFP4 tensor may have a factor for each of its matrices."""
    scale, tensor = name.replace(".weight", ".scale"), file.tensors.get(name)
    if tensor is None or tensor.tensor_type.name != "NVFP4" or scale not in file.tensors or scale in taken:
        return None
    factors = file.tensors[scale]
    if factors.tensor_type.name != "F32" or factors.n_elements != math.prod(tensor.shape.tolist()[2:]):
        raise file.refusal(f"tensor {scale} does not hold a factor for each matrix of {name}")
    return scale


def _check_for_other_tensors(file: GgufFile, model: Any, sources: dict[str, Source]) -> None:
    config, blocks = (
        model.config.get_text_config(),
        file.value(f"{file.value('general.architecture', str)}.block_count", int),
    )
    known = {*rope.TENSORS, *(name for source in sources.values() for name in source.shapes)}
    known |= {scale for name in known if (scale := _scale_of(file, name, known))}
    # Those are for rounding activations, which we do not.
    known |= {name.replace(".weight", ".input_scale") for name in known}
    first_sharing = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    for name in sorted(file.tensors.keys() - known):
        found = re.match(r"blk\.(\d+)\.(attn_[kv])?", name)
        # Those of a head, and the keys and values of layers that use an earlier one's.
        if not found or not (first_sharing if found[2] else config.num_hidden_layers) <= int(found[1]) < blocks:
            raise file.refusal(
                f"tensor {name} has no place in a {type(model).__name__}, so this variant is not supported"
            )


def _text_part(model: Any) -> Any:
    """Its names are those of the plain causal LM."""
    text: Any = torch.nn.Module()
    text.model, text.lm_head, text.config = model.get_decoder(), model.lm_head, model.config.get_text_config()
    return text


def _text_sources(model: Any, layout: Layout) -> dict[str, Source]:
    """By the model's own names."""
    text = _text_part(model)
    sources = layout.sources(empty.shapes_in(text), dict(text.named_modules()))
    names, places = {tensor: name for name, tensor in empty.tensors_in(model).items()}, empty.tensors_in(text)
    return {names[places[name]]: source for name, source in sources.items()}


def plan_loading(file: GgufFile, dtype: torch.dtype = torch.float32, sight: Sight | None = None) -> Loading:
    """Needs only the header, and refuses all that can be refused."""
    architecture, config = model_config(file)
    try:
        whole = sight.config(config) if sight else config
        model = empty.empty_model(pretrained.loader_for(whole, bool(sight)), whole, dtype, "cpu")
    except (ValueError, RuntimeError, LookupError, ArithmeticError) as error:
        raise file.refusal(f"its header describes no valid model: {error}") from None
    fit_layers_to_blocks(file, _text_part(model), 0)
    ngrams.put_constants(Header(file), model)
    sources = _text_sources(model, Layout(architecture, config, file.tensors))
    _check_tensors(file, sources)
    _check_for_other_tensors(file, model, sources)
    suppressed = suppressed_tokens(file, config.vocab_size)
    model.generation_config.update(**sampling_settings(file, {}), suppress_tokens=suppressed or None)
    model.generation_config.eos_token_id = end_tokens(file) or None
    return Loading(model, dtype, file, sources)


def _plan_tower(sight: Sight, text: Loading) -> Loading:
    of_text = set(empty.tensors_in(_text_part(text.model)).values())
    shapes = {name: list(each.shape) for name, each in empty.tensors_in(text.model).items() if each not in of_text}
    tower = Loading(text.model, text.dtype, sight.header.file, sight.sources(shapes))
    _check_tensors(sight.header.file, tower.sources)
    return tower


def _with_factors(file: GgufFile, name: str, scale: str | None) -> Tensor:
    """Each block of an NVFP4 tensor is followed by its matrix's factor."""
    stored = file.bytes_of(name)
    blocks = stored.view(math.prod(stored.shape[:-3]), -1, quantized.FORMATS["NVFP4"].block_bytes)
    factors = file.bytes_of(scale) if scale else torch.ones(len(blocks), device="cpu").view(torch.uint8)
    joined = torch.cat([blocks, factors.view(len(blocks), 1, -1).expand(-1, blocks.shape[1], -1)], dim=2)
    return joined.view(*stored.shape[:-2], -1, 1)


def _stored(file: GgufFile, source: Source, taken: Container[str]) -> tuple[str, list[Tensor]]:
    """The block type, and the bytes of each tensor."""
    scales = {name: _scale_of(file, name, taken) for name in source.shapes}
    if any(scales.values()):
        return "NVFP4/scaled", [_with_factors(file, *each) for each in scales.items()]
    return file.tensors[next(iter(scales))].tensor_type.name, [file.bytes_of(name) for name in scales]


def _floats_of(file: GgufFile, name: str, shape: list[int]) -> Tensor:
    kind, (stored,) = _stored(file, Source({name: shape}), ())
    data = stored.flatten()
    if kind in FLOATS:
        return data.view(FLOATS[kind]).view(shape).to("webgpu", torch.float32)
    return quantized.from_blocks(data, kind, shape, torch.float32)


def _tensor_from(file: GgufFile, source: Source, shape: torch.Size, dtype: torch.dtype, target: _Target) -> Tensor:
    if source.expands:
        values = source.arrange(*(_floats_of(file, *each) for each in source.shapes.items())).view(shape)
        return quantized.place(values, None, dtype, target.in_host)
    kind, stored = _stored(file, source, target.taken)
    if kind not in FLOATS:
        return quantized.from_pieces(stored, source.order_in_file(), kind, shape, dtype, target.in_host)
    values = source.arrange(*stored).reshape(-1).view(FLOATS[kind]).view(shape)
    values = source.convert(values.float()) if source.convert else values
    return quantized.place(values, target.block_type, torch.float32 if source.keeps_f32 else dtype, target.in_host)


def _fill(loading: Loading, wanted: dict[str, str], places: dict[str, fitting.Place], title: str) -> None:
    tensors = empty.tensors_in(loading.model)
    taken = {name for source in loading.sources.values() for name in source.shapes}

    def read(name: str) -> Tensor:
        source, target = loading.sources[name], _Target(wanted.get(name), places[name].in_host, taken)
        shape = (tensors[name].mT if source.is_transposed else tensors[name]).shape
        tensor = _tensor_from(loading.file, source, shape, loading.dtype, target)
        return tensor.mT if source.is_transposed else tensor

    for name in transformers.utils.logging.tqdm(loading.sources, desc=title):
        with _device.device(places[name].device):
            empty.put(loading.model, name, places[name].keep(functools.partial(read, name)))


def _block_types_in(loading: Loading) -> dict[str, str]:
    first = {name: next(iter(source.shapes)) for name, source in loading.sources.items() if not source.expands}
    kinds = {name: loading.file.tensors[stored].tensor_type.name for name, stored in first.items()}
    scaled = {name: "NVFP4/scaled" for name, stored in first.items() if _scale_of(loading.file, stored, ())}
    return {name: kind for name, kind in kinds.items() if kind not in FLOATS} | scaled


def _is_plain(file: GgufFile) -> bool:
    return all(tensor.tensor_type.name in FLOATS for tensor in file.tensors.values())


def usual_dtype(file: GgufFile) -> torch.dtype:
    kinds = {tensor.tensor_type.name for tensor in file.tensors.values()}
    return FLOATS[max(kinds, key=list(FLOATS).index, default="F32")] if _is_plain(file) else torch.bfloat16


def _leave_tables_mapped(loading: Loading) -> None:
    for path in tables.large_tables(loading.model):
        (name,) = loading.sources.pop(f"{path}.weight").shapes
        if _scale_of(loading.file, name, ()):
            raise loading.file.refusal(f"tensor {name} has a factor, which is not supported for so large a table")
        tables.keep_on_host(loading.model, path, host_tables.rows_in(loading.file, name))


def load_model(
    file: GgufFile, dtype: torch.dtype | None, block_type: str | None, sight: Sight | None, budget: fitting.MemoryBudget
) -> Any:
    text = plan_loading(file, dtype or usual_dtype(file), sight)
    loadings = {"Loading weights": text} | ({"Loading the tower": _plan_tower(sight, text)} if sight else {})
    if block_type and not _is_plain(file):
        raise ValueError(f"{file.path} is already quantised")
    model = text.model
    _leave_tables_mapped(text)
    wanted = quantizing.block_types(model, block_type) if block_type else {}
    types = wanted | {name: kind for each in loadings.values() for name, kind in _block_types_in(each).items()}
    places = fitting.places_for(model, fitting.sizes_of(model, types), budget)
    for title, loading in loadings.items():
        _fill(loading, wanted, places, title)
    model.tie_weights()
    return spreading.settle(model, budget.devices)


def has_head(file: GgufFile, model: Any) -> bool:
    joiner = f"blk.{model.config.get_text_config().num_hidden_layers}.nextn.eh_proj.weight"
    return joiner in file.tensors and architecture_in(Header(file)).holds_head


def load_head(file: GgufFile, model: Any) -> Any:
    """None if the file has none."""
    config = model.config.get_text_config()
    if not has_head(file, model):
        return None
    head = heads.empty_head(model)
    fit_layers_to_blocks(file, head, config.num_hidden_layers)
    layout = Layout(architecture_in(Header(file)), config, file.tensors)
    loading = Loading(head, model.dtype, file, layout.head_sources(heads.own_shapes(head)))
    _check_tensors(file, loading.sources)
    wanted = heads.block_types(head, model)
    sizes = fitting.sizes_of(head, wanted | _block_types_in(loading))
    places = fitting.places_for(head, {name: sizes[name] for name in loading.sources}, fitting.budget_beside(model))
    _fill(loading, wanted, places, "Loading the head")
    heads.borrow(head, model)
    return head


def locate(file: GgufFile, model: Any, head: Any = None) -> dict[str, core.Source | None]:
    """The weights of a model that came from this file, or else its head's own."""
    config = model.config.get_text_config()
    layout = Layout(architecture_in(Header(file)), config, file.tensors)
    sources = _text_sources(model, layout) if head is None else layout.head_sources(heads.own_shapes(head))
    tensors = empty.tensors_in(model if head is None else head)

    def extent_of(name: str) -> locating.Extent:
        stored, kind = file.tensors[name], file.tensors[name].tensor_type.name
        return locating.Extent(file.paths[name], stored.start, stored.end - stored.start, FLOATS.get(kind, kind))

    return {
        name: locating.source_of(tensors[name], [*map(extent_of, each.shapes)], each.order_in_file(), each.change)
        for name, each in sources.items()
        if not each.expands
    }

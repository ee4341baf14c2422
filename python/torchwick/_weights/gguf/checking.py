"""Reads a written GGUF file back, and compares it with its model. Only one tensor is in memory at a time."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from torchwick._extension import native
from torchwick._weights import probes, quantized
from torchwick._weights.gguf.file import FLOATS, GgufFile
from torchwick._weights.gguf.host_tables import WrittenTable, rows_in
from torchwick._weights.gguf.tensor_rules import Source
from torchwick._weights.gguf.text_model import TextModel
from torchwick._weights.gguf.tokenizer import load_tokenizer
from torchwick._weights.gguf.weights import plan_loading

# Of the logits' deviation. A header that describes the model gives the same bits, or nearly.
_MOST_LOGIT_ERROR = 0.02
# Of a tensor's norm. Rounding to 8 bits costs under a hundredth, and to 4 bits about a tenth.
_MOST_8_BIT_ERROR, _MOST_ROUNDING_ERROR = 0.03, 0.25
# f32 rounds what the layout converts, such as a norm's weights to which it adds 1, and f16 the smallest scales.
_SLACK = 1e-5
_PIECE_ELEMENTS, _CHECKED_ROWS = 2**24, 2**14
_CHAT = probes.conversation("Hello, who are you?", "A model.", "Thanks!")


def _check_tokenizer(written: Any, own: Any) -> None:
    def ids(tokenizer: Any, text: str | None) -> Any:
        return text and tokenizer.encode(text, add_special_tokens=False)

    refusal = "this tokenizer cannot be written as GGUF: the file's would split {} in another way"
    if written.encode(probes.TEXT) != own.encode(probes.TEXT):
        raise ValueError(refusal.format("text"))
    _, (written_prompt, own_prompt) = probes.prompts_for(_CHAT, written, own)
    if ids(written, written_prompt) != ids(own, own_prompt):
        raise ValueError(refusal.format("a chat's prompt"))
    marks = written.get_added_vocab().keys() & own.get_added_vocab().keys()
    flagged = [each.content for each in own.added_tokens_decoder.values() if each.lstrip or each.rstrip]
    if odd := [mark for mark in flagged if mark in marks and ids(written, f"a {mark} b") != ids(own, f"a {mark} b")]:
        message = f"a GGUF file cannot say that {odd[0]} swallows the spaces beside it, so those become tokens"
        warnings.warn(f"{message}; the chat template puts none there", stacklevel=2)


def _windows(config: Any) -> list[int]:
    context, layers = config.max_position_embeddings, transformers.DynamicCache(config=config).layers
    return [min(getattr(layer, "sliding_window", context), context) for layer in layers]


def _check_settings(config: Any, text: TextModel) -> None:
    """A header has no key for some settings. The model that it describes, with these weights, shows if that matters."""
    if _windows(config) != _windows(text.config):
        raise ValueError("this model cannot be written as GGUF: its architecture there has no such sliding window")
    if not (text.some_logits(text.twin(config)) - text.logits).abs().mean() <= _MOST_LOGIT_ERROR * text.logits.std():
        raise ValueError("this model cannot be written as GGUF: it has a setting that such a file cannot hold")


def _read_back(file: GgufFile, source: Source, like: Tensor) -> Tensor:
    """Floats stay on the CPU."""
    stored = [file.bytes_of(name).flatten(-2) for name in source.shapes]
    kind = file.tensors[next(iter(source.shapes))].tensor_type.name
    if kind not in FLOATS:
        return quantized.from_pieces(stored, source.order_in_file(), kind, like.shape, like.dtype, False)
    shapes = source.shapes.values()
    values = source.arrange(*(each.view(FLOATS[kind]).view(shape) for each, shape in zip(stored, shapes, strict=True)))
    return (source.convert(values) if source.convert else values).reshape(like.shape)


def _holds(read: Tensor, own: Tensor, kind: str) -> bool:
    """It compares a few rows at a time, since blocks are expanded for that."""
    rows = max(_PIECE_ELEMENTS * len(own) // own.numel(), 1)
    pieces = zip(read.split(rows), own.split(rows), strict=True)
    if kind in FLOATS:
        return all(torch.allclose(actual, each.to("cpu", actual.dtype), _SLACK, _SLACK) for actual, each in pieces)
    error = size = 0.0
    for actual, each in pieces:
        expected = each.to(actual.device).float()
        error, size = error + float((actual.float() - expected).square().sum()), size + float(expected.square().sum())
    if native.block_format(own) == kind:
        return error == 0
    share = _MOST_8_BIT_ERROR if kind == "Q8_0" else _MOST_ROUNDING_ERROR
    return error <= share**2 * size + _SLACK**2 * own.numel()


def _require(is_held: bool, name: str, kind: str) -> None:
    if not is_held:
        raise ValueError(
            f"this model cannot be written as GGUF: tensor {name} does not read back as the model's weight, which may "
            f"hold NaN, or values that {kind} cannot"
        )


def _check_weight(file: GgufFile, source: Source, own: Tensor) -> None:
    own, name = own.detach().mT if source.is_transposed else own.detach(), next(iter(source.shapes))
    kind = file.tensors[name].tensor_type.name
    _require(_holds(_read_back(file, source, own), own, kind), name, kind)


def _check_table(file: GgufFile, written: WrittenTable) -> None:
    """Rows from all over it stand for the whole, which may take 100 GB."""
    count = written.table.num_embeddings
    numbers = torch.linspace(0, count - 1, min(count, _CHECKED_ROWS), dtype=torch.float64, device="cpu").long()
    read, own = rows_in(file, written.name)[numbers], written.table.rows[numbers]
    _require(
        _holds(read.to(FLOATS.get(written.block_type, read.dtype)), own, written.block_type),
        written.name,
        written.block_type,
    )


def check(
    path: Path,
    text: TextModel,
    tokenizer: Any,
    weights: list[tuple[Source, Callable[[], Tensor]]],
    tables: list[WrittenTable],
) -> None:
    """Raises ValueError unless `load` would find the model in the file."""
    try:
        file = GgufFile(path)
        config, written_tokenizer = plan_loading(file).model.config, load_tokenizer(file)
    except OSError as error:
        raise ValueError(f"this model cannot be written as GGUF: {str(error).partition(f'{path}: ')[2]}") from None
    _check_tokenizer(written_tokenizer, tokenizer)
    for source, tensor in transformers.utils.logging.tqdm(weights, desc="Checking weights"):
        _check_weight(file, source, tensor())
    for table in tables:
        _check_table(file, table)
    _check_settings(config, text)

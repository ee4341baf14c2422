"""`torchwick convert`."""

import argparse
import gc
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from torchwick._extension import native
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.gguf import writing

_PROBE = "Write a short letter to a friend, and say what you did last week. Then explain why 12 + 30 is 42."
_FAITHFUL_SHARE = 0.9


def _scores(model: Any, tokens: list[int]) -> Tensor:
    with torch.no_grad():
        logits: Tensor = model(torch.tensor([tokens], device=model.device)).logits.float().cpu()
    return (logits - logits.mean(-1, keepdim=True)).flatten()


def _report_rounding(base: Tensor, adapted: Tensor, written: Tensor) -> None:
    effect = adapted - base
    if not effect.any():
        return
    kept = float((written - base) @ effect / effect.square().sum())
    noise = float((written - base - kept * effect).norm() / effect.norm())
    print(f"On a short text, rounding kept {kept:.0%} of the adapter's effect, and added noise of {noise:.0%} of it.")
    if kept < _FAITHFUL_SHARE or noise > 1:
        print("More bits keep more: --quantize q8_0 keeps nearly all. Or use the adapter's folder as it is.")


def convert(options: argparse.Namespace) -> None:
    checkpoint, dtype = Checkpoint(options.model), options.dtype and getattr(torch, options.dtype)
    model, tokenizer = checkpoint.model(dtype, None), checkpoint.tokenizer()
    is_quantized = any(map(native.block_format, model.parameters()))
    if options.quantize and is_quantized and not checkpoint.is_adapter:
        raise ValueError(f"{options.model} is already quantised, so it takes no --quantize")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"torchwick: {message}", file=sys.stderr)
        file = writing.save(model, options.file, tokenizer, options.quantize, keeps_size=True)
    print(f"Wrote {file.stat().st_size / 2**20:.0f} MiB to {options.file}")
    if checkpoint.is_adapter and (is_quantized or options.quantize):
        tokens, dtype = tokenizer.encode(_PROBE), model.dtype
        adapted = _scores(model, tokens)
        model.disable_adapters()
        base = _scores(model, tokens)
        del model
        gc.collect()
        _report_rounding(base, adapted, _scores(Checkpoint(file).model(dtype, None), tokens))

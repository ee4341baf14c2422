"""`torchwick export`."""

import argparse
import shlex
import sys
import warnings

import torch

from torchwick._export import site
from torchwick._hf.generation import quantize_cache
from torchwick._staging import vacant
from torchwick._weights.checkpoint import Checkpoint


def export(options: argparse.Namespace) -> None:
    # Refused before the weights are read.
    folder = vacant(options.folder)
    model = Checkpoint(options.model).model(options.dtype and getattr(torch, options.dtype), options.quantize)
    if options.cache_dtype:
        quantize_cache(model)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"torchwick: {message}", file=sys.stderr)
        site.export(model, folder, None, options.max_length, None)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"Wrote {size / 2**20:.0f} MiB. To see the page, run this and open http://localhost:8000")
    print(f"python -m http.server --bind 127.0.0.1 --directory {shlex.quote(str(folder))}")

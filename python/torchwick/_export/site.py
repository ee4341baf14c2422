"""Puts the parts of an export together."""

import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from torchwick._export import module
from torchwick._export.folder import DataFiles
from torchwick._export.graphs import Graphs
from torchwick._export.scripts import write_scripts
from torchwick._export.variants import write_variants
from torchwick._export.weights import write_weights
from torchwick._staging import writing_folder
from torchwick._weights.adapter_layers import settle_adapters, source_of

FORMAT = "torchwick-export"
# It goes up when an older runtime would misread a folder. Newer runtimes go on opening every older version.
FORMAT_VERSION = 1


def _public_name(source: str) -> str:
    """A whole path would tell visitors about this machine."""
    return Path(source).resolve().name if os.path.isabs(source) or os.path.exists(source) else source


def _write(site: Path, name: str, graphs: Graphs, interface: dict[str, Any]) -> None:
    files = DataFiles(site)
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "exporter": f"Torchwick {version('torchwick')}",
        "name": name,
        **interface,
        "variants": write_variants(graphs, files),
        **write_weights(graphs.weights(), files),
    }
    (site / "model.json").write_text(json.dumps(manifest, indent=1, allow_nan=False), encoding="utf-8")


def export(model: Any, folder: str | os.PathLike[str], tokenizer: Any, max_length: int, example_inputs: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"export takes a torch.nn.Module, not a {type(model).__name__}")
    if example_inputs is not None and tokenizer is not None:
        raise ValueError("a module that is exported with `example_inputs` takes no `tokenizer`")
    source = source_of(model)
    name = _public_name(source) if source else type(model).__name__
    with writing_folder(folder, last="model.json") as site, torch.no_grad(), torch.autocast("webgpu", enabled=False):
        write_scripts(site, with_chat_page=example_inputs is None)
        settle_adapters(model)
        if example_inputs is not None:
            graphs, interface = module.trace(model, example_inputs)
            return _write(site, name, graphs, {"module": interface})
        # A plain module needs no transformers.
        from torchwick._export import text, tokenizing

        text.check(model, max_length)
        tokenizer = tokenizing.tokenizer_of(source) if tokenizer is None else tokenizer
        tokenizer_entry = None if tokenizer is None else tokenizing.write_tokenizer(tokenizer, site)
        graphs, interface = text.trace(model, tokenizer, max_length)
        _write(site, name, graphs, {"text": interface | {"tokenizer": tokenizer_entry}})

"""Models from a config alone, for `bench --random` and vLLM's `--load-format dummy`."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from torchwick._weights import empty, fitting, heads, placement, pretrained, quantizing, tables


def _random_values(name: str, like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like, device="webgpu").normal_(float("norm" in name), 0.02)


def _fill(model: Any, names: Iterable[str], types: dict[str, str], budget: fitting.MemoryBudget) -> None:
    tensors, sizes = empty.tensors_in(model), fitting.sizes_of(model, types)

    def make(name: str, in_host: bool) -> torch.Tensor:
        like = tensors[name]
        learns = isinstance(like, torch.nn.Parameter)
        values = _random_values(name, like) if learns else torch.ones_like(like, device="cpu")
        return quantizing.place(model, name, types.get(name), values, in_host=in_host)

    for name, place in fitting.places_for(model, {name: sizes[name] for name in names}, budget).items():
        empty.put(model, name, place.keep(functools.partial(make, name, place.in_host)))


def random_model(source: str, dtype: torch.dtype | None, quantize: str | None, budget: fitting.MemoryBudget) -> Any:
    """Filled a tensor at a time, so that a quantised model never needs the room of the plain one."""
    config = transformers.AutoConfig.from_pretrained(source)
    model = empty.empty_model(pretrained.loader_for(config, vision=False), config, dtype or config.dtype, "cpu")
    for path, table in tables.large_tables(model).items():
        row = 0.02 * torch.randn(table.embedding_dim, device="cpu")
        tables.keep_on_host(model, path, tables.Rows({"weight": row.expand(table.weight.shape)}))
    types = quantizing.block_types(model, quantize.upper()) if quantize else {}
    _fill(model, empty.tensors_in(model), types, budget)
    fitting.remember(model, budget)
    model.tie_weights()
    # No weights are to be read from there.
    model.config.name_or_path = ""
    placement.optimize(model.requires_grad_(False))
    return model


def config_has_head(model: Any) -> bool:
    config = model.config.get_text_config()
    return any(getattr(config, name, None) for name in ("mtp_num_hidden_layers", "num_mtp_layers"))


def random_head(model: Any) -> Any:
    head = heads.empty_head(model)
    _fill(head, heads.own_shapes(head), heads.block_types(head, model), fitting.budget_beside(model))
    heads.borrow(head, model)
    return head

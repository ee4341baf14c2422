"""Migrates a cache that an earlier release stored, in which a layer with latent attention has its keys in full."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding.kv_cache import KVShape
from torchwick._decoding.state import Name, Shape


def _by_token(keys: Tensor, values: Tensor) -> Tensor:
    return torch.cat([keys.float(), values.float()], dim=3).transpose(1, 2).flatten(2)


def _recover_latent(attention: Any, layer: Any, shape: KVShape) -> None:
    """Expanding is an affine map to more numbers than the latent has, so least squares undoes it."""
    depths = [shape.key_depth, shape.value_depth]
    # The unit vectors, and then zero.
    probes = torch.eye(sum(depths) + 1, sum(depths), dtype=shape.dtype, device=layer.keys.device)
    expanded = attention.expand_kv(*probes[None, None].split(depths, dim=3))
    if [each.shape[1::2] for each in expanded] != [each.shape[1::2] for each in (layer.keys, layer.values)]:
        return
    images = _by_token(*expanded)[0]
    weight = (images[:-1] - images[-1]).cpu().double()
    inverse = torch.linalg.lstsq(weight @ weight.T, weight).solution.T.float().to(images.device)
    found = (_by_token(layer.keys, layer.values) - images[-1]) @ inverse
    layer.keys, layer.values = (each.contiguous() for each in found[:, None].to(shape.dtype).split(depths, dim=3))


def migrate(cache: Any, model: Any, shapes: Mapping[Name, Shape]) -> None:
    for name, shape in shapes.items():
        if not (isinstance(shape, KVShape) and shape.is_latent and name.layer < len(cache.layers)):
            continue
        keys = getattr(layer := cache.layers[name.layer], "keys", None)
        if keys is not None and keys.dim() == 4 and keys.shape[1] > 1:
            expanding = (each for each in model.get_decoder().modules() if hasattr(each, "expand_kv"))
            _recover_latent(next(each for each in expanding if each.layer_idx == name.layer), layer, shape)

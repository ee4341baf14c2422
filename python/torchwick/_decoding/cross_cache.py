"""The keys and values that a decoder's layer has made of its encoder's output. No step changes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchwick._extension import core, native

_FEWEST_SLOTS = 64


class CrossCache(NamedTuple):
    # (rows, heads, slots, depth). The slots are a bucket, so that a plan serves sources of several lengths.
    keys: Tensor
    values: Tensor
    # (2, rows, 1, 1): each row's first slot, and the one after its last.
    bounds: Tensor

    @staticmethod
    def of(keys: Tensor, values: Tensor, bounds: Tensor) -> "CrossCache":
        padding = 0, 0, 0, core.round_up_coarsely(keys.shape[2], _FEWEST_SLOTS) - keys.shape[2]
        keys, values = (torch.nn.functional.pad(each, padding).contiguous() for each in (keys, values))
        return CrossCache(keys, values, bounds)

    def attend(self, query: Tensor, scoring: native.Scoring) -> Tensor:
        return native.attend_between(query, self.keys, self.values, self.bounds[0], self.bounds[1], scoring)

"""What the runner needs of a model, whether that is vLLM's class or transformers'."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from torchwick._decoding.paging import PagedStep
from torchwick._decoding.state import Shape


class Served(Protocol):
    module: Any
    # Of the states of this rank's layers. No other rank or model has the same names.
    shapes: Mapping[Any, Shape]
    # Of a hidden state.
    width: int
    # A row of each tensor that one stage of a pipeline hands to the next.
    relayed: Mapping[str, Tensor]

    def forward(self, step: PagedStep, parts: Mapping[Any, Any], given: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Each tensor has a row for each token.

        The last stage returns "hidden", and "features" if a draft model reads others than those. That is given them.
        """

    def logits(self, hidden: Tensor) -> Tensor: ...

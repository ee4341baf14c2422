"""What the runner needs of a model, whether that is vLLM's class or transformers'."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from torchwick._decoding.model import Extras
from torchwick._decoding.state import Shape
from torchwick._decoding.step import Step

Tensors = Mapping[str, Tensor]


class Served(Protocol):
    module: Any
    # Of the states of this rank's layers. An encoder has none.
    shapes: Mapping[Any, Shape]
    # Of a hidden state.
    width: int
    # The tokens that its generation config bans.
    suppressed: list[int]
    # A row of each tensor that one stage of a pipeline hands to the next.
    relayed: Mapping[str, Tensor]

    def forward(self, step: Step, parts: Mapping[Any, Any], extras: Extras, relayed: Tensors) -> Tensors:
        """Each tensor has a row for each token. `relayed` are from the stage before.

        The last stage returns "hidden", and "features" if a draft model reads others than those.
        """

    def logits(self, hidden: Tensor) -> Tensor: ...

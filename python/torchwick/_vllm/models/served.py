"""What the runner needs of a model, whether that is vLLM's class or transformers'."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from torchwick._decoding.paging import PagedStep
from torchwick._decoding.state import Shape


class Given(NamedTuple):
    """What a forward pass has for its tokens beside a step. A model takes what concerns it."""

    # From the stage before.
    relayed: Mapping[str, Tensor]
    # For a draft model: what its target left for it.
    features: Tensor | None
    adapters: Tensor
    types: Tensor
    # More arguments for the model's `forward`.
    picture: Mapping[str, Any]


class Served(Protocol):
    module: Any
    # Of the states of this rank's layers. An encoder has none.
    shapes: Mapping[Any, Shape]
    # Of a hidden state.
    width: int
    # A row of each tensor that one stage of a pipeline hands to the next.
    relayed: Mapping[str, Tensor]

    def forward(self, step: PagedStep, parts: Mapping[Any, Any], given: Given) -> Mapping[str, Tensor]:
        """Each tensor has a row for each token.

        The last stage returns "hidden", and "features" if a draft model reads others than those.
        """

    def logits(self, hidden: Tensor) -> Tensor: ...

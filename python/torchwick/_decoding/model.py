"""What a session's plans need of a model, whether that is transformers' class or vLLM's."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from torchwick._decoding.step import Step


class Extras(NamedTuple):
    """What a forward pass has beside a step. A model takes what concerns it."""

    # (1,): the one column whose logits are needed, if not all.
    logits_at: Tensor | None = None
    # Whether a head will read what this pass leaves.
    leaves_features: bool = False
    # For a head: what was left for each of its tokens.
    features: Tensor | None = None
    # For each token: the place of its LoRA adapter, and 1 in the second text of a pair.
    adapters: Tensor | None = None
    types: Tensor | None = None
    # More arguments for the model's `forward`.
    picture: Mapping[str, Any] = {}
    # What its decoder is to get in the place of the tokens: see `Prompts`.
    embedded: Mapping[str, Tensor] = {}


class Outputs(NamedTuple):
    """Each is (rows, columns, values). A model gives logits or hidden states; an early stage of a pipeline, neither."""

    logits: Tensor | None = None
    hidden: Tensor | None = None
    features: Tensor | None = None


class Model(Protocol):
    def forward(self, step: Step, parts: Mapping[Any, Any], extras: Extras) -> Outputs:
        """`parts` are those of its state."""

    def logits(self, hidden: Tensor) -> Tensor:
        """From rows of hidden states, if `forward` gives those."""

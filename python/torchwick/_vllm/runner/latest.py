"""A seat's latest token stays on the device, so that the next forward pass need not wait for the host to see it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Latest:
    """A seat's row has the token that was chosen after each count of drafts, and then the next drafts.

    Where the host would give a token, it may give a *reference* to one of these, which is a negative number.
    """

    def __init__(self, seats: int, drafts: int) -> None:
        self.drafts = drafts
        self.tokens = torch.zeros(seats, 2 * drafts + 1, dtype=torch.int32, device="webgpu")

    def choice(self, seats: np.ndarray, drafts_before: Any) -> np.ndarray:
        references: np.ndarray = -1 - (seats * (2 * self.drafts + 1) + drafts_before)
        return references

    def draft(self, seats: np.ndarray, number: Any) -> np.ndarray:
        return self.choice(seats, self.drafts + 1 + number)

    def resolve(self, tokens: Tensor) -> Tensor:
        """Where no token could be chosen, any will do."""
        return tokens.where(tokens >= 0, self.tokens.view(-1)[(-1 - tokens).clamp(min=0)].clamp(min=0)).long()

    def store(self, references: Tensor, tokens: Tensor) -> None:
        self.tokens.view(-1).index_copy_(0, -1 - references.flatten(), tokens.flatten().int())

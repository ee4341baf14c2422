"""Tensors that a model may only hand on to its attention function. A recorded step does not have their contents."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from torchwick._decoding.indexer import Choice
from torchwick._decoding.step import recorded_step
from torchwick._extension import native
from torchwick._hf.stepping.known_code import calling_module, is_known_module

_HARMLESS = ("device", "dtype", "ndim", "dim")


class _Placeholder(Tensor):
    refusal: ClassVar[str]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A property arrives as the `__get__` of its descriptor.
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        # transformers tells masks apart by their dimensions, and Accelerate moves each layer's arguments.
        if name in _HARMLESS or (name in ("shape", "to") and is_known_module(calling_module())):
            with torch._C.DisableTorchFunctionSubclass():
                return args[0] if name == "to" else func(*args, **kwargs or {})
        raise native.NotRecordableError(cls.refusal)


class Mask(_Placeholder):
    """Our attention takes bounds on the keys, so it needs to know only what kind of mask this is."""

    refusal = "it uses its attention mask outside transformers' attention interface"
    # Whether it hides nothing but later tokens, padding, and what lies before `window`.
    is_causal: bool
    window: int | None
    # Or nothing but what a `PaddingMask` does.
    hides_only_padding: bool
    # If it also hides the keys that an indexer has not chosen.
    chosen: "ChosenKeys | None" = None

    @staticmethod
    def of(is_causal: bool, window: int | None, hides_only_padding: bool = False) -> "Mask":
        mask = torch.empty(1, 1, 1, 1, dtype=torch.bool, device="cpu").as_subclass(Mask)
        mask.is_causal, mask.window, mask.hides_only_padding = is_causal, window, hides_only_padding
        return mask

    def __getitem__(self, index: Any) -> "Mask":
        """Gemma 4 cuts its mask down to the queries whose logits are kept. That may be all of them."""
        every, step = slice(None), recorded_step()
        for queries in (slice(0, None), slice(-step.tokens.shape[1], None)) if step else ():
            if (
                isinstance(index, tuple)
                and all(type(each) is slice for each in index)
                and index == (every, every, queries, every)
            ):
                return self
        raise native.NotRecordableError(self.refusal)


class PaddingMask(_Placeholder):
    """The mask of (rows, tokens) that `generate()` would give. Our attention has each row's start instead."""

    refusal = "it reads the mask of its padding"

    @staticmethod
    def make() -> "PaddingMask":
        return torch.empty(1, 1, dtype=torch.bool, device="cpu").as_subclass(PaddingMask)


class TokenCounts(_Placeholder):
    """An indexer's mask, which counts the tokens up to each slot. A step has each row's start instead."""

    refusal = "its indexer does not group and choose keys in transformers' usual way"

    @staticmethod
    def make() -> "TokenCounts":
        return torch.empty(1, 1, dtype=torch.long, device="cpu").as_subclass(TokenCounts)

    @classmethod
    def check(cls, mask: Any) -> None:
        if not isinstance(mask, cls):
            raise native.NotRecordableError(cls.refusal)


class ChosenKeys(_Placeholder):
    """Stands for the slots that an indexer has chosen for each query."""

    refusal = "it reads its indexer's choice outside transformers' attention interface"
    # None if they are all that a query can see.
    choice: Choice | None

    @staticmethod
    def of(choice: Choice | None) -> "ChosenKeys":
        chosen = torch.empty(1, 1, 1, dtype=torch.int32, device="cpu").as_subclass(ChosenKeys)
        chosen.choice = choice
        return chosen

    def as_mask(self) -> Mask:
        mask = Mask.of(is_causal=True, window=None)
        mask.chosen = self
        return mask


class EncoderStates(_Placeholder):
    """A step has only the keys and values that were made of them."""

    refusal = "it reads its encoder's output outside cross-attention"

    @staticmethod
    def like(states: Tensor, slots: int) -> "EncoderStates":
        return states[:, :1].expand(-1, slots, -1).as_subclass(EncoderStates)


class CachedKeys(_Placeholder):
    """Stands for all of a layer's keys or values, of which a step has only the `latest`."""

    refusal = "code from outside transformers reads the keys or values in its cache"
    latest: Tensor

    @staticmethod
    def ending_in(latest: Tensor) -> "CachedKeys":
        cached = latest.as_subclass(CachedKeys)
        cached.latest = latest
        return cached

"""Reads transformers' switches for assisted decoding, and keeps what drafting needs from one call to the next."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from torchwick._decoding.contiguous import Drafts
from torchwick._decoding.model import Extras
from torchwick._decoding.step import Step
from torchwick._hf import cache_dtype
from torchwick._hf.forward import Forward
from torchwick._hf.request import Call
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._weights import heads
from torchwick._weights.structure import without_peft

# They need the drafter's probabilities, or run the model in another way.
_UNSUPPORTED_SETTINGS = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type")
_ONE_ROW = torch.zeros(1, 1, device="cpu")

# Beside their models, so that a model saves and counts its parameters as it did before it drafted.
_heads: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
# By the cache whose text they have read.
_paused: "weakref.WeakKeyDictionary[Any, _Paused]" = weakref.WeakKeyDictionary()
_adapts = ContextVar("torchwick_adapts", default=True)


@dataclass
class Assistance:
    """The arguments that only assisted decoding has."""

    model: Any = None
    tokenizers: tuple[Any, Any] = (None, None)


class _Paused(NamedTuple):
    """A drafter between two calls."""

    model: "weakref.ref[Any]"
    # What its state was made for.
    layout: Any
    text: Tensor
    drafts: Drafts


@contextlib.contextmanager
def always_the_most() -> Iterator[None]:
    """Rounds have all the drafts that they may, whether or not that pays. This is for timing and testing them."""
    entered = _adapts.set(False)
    try:
        yield
    finally:
        _adapts.reset(entered)


def adapts() -> bool:
    return _adapts.get()


def give_head(model: Any, head: Any) -> None:
    _heads[model] = head


def head_of(model: Any, checkpoint: Any = None) -> Any:
    """None if it has none. A head takes memory, so it is read from the model's source only now."""
    head = _heads.get(model)
    if head is None or not heads.fits(head, model):
        # Only loading needs the `gguf` package.
        from torchwick._weights.checkpoint import Checkpoint

        source = model.config.name_or_path
        head = _heads[model] = (checkpoint or Checkpoint(source)).head(model) if checkpoint or source else None
    if head is not None:
        heads.borrow(head, model)
        cache_dtype.set_quantizes_cache(head, cache_dtype.quantizes_cache(model))
    return head


def _transformers_has_head(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "num_mtp_layers", None))


def transformers_can_draft(model: Any, config: Any) -> bool:
    is_recurrent = getattr(model, "_is_stateful", False) or any(
        isinstance(layer, LinearAttentionLayer) for layer in transformers.DynamicCache(config=model.config).layers
    )
    return not is_recurrent and (not config.use_mtp or _transformers_has_head(model))


class _HeadForward(Forward):
    _follows_indexer = False

    def _inputs(self, step: Step, extras: Extras) -> dict[str, Tensor]:
        return {"inputs_embeds": heads.inputs_for(self._model, step.tokens, extras.features)}


class _AssistantForward(Forward):
    def _inputs(self, step: Step, extras: Extras) -> dict[str, Tensor]:
        """Relatives pad one vocabulary to different sizes."""
        return {"input_ids": step.tokens.clamp(max=self._facts.vocabulary - 1)}


def can_record_head(head: Any) -> bool:
    try:
        _HeadForward(head, _ONE_ROW)
    except NeedsSlowLoopError:
        return False
    return True


def _needed_head(model: Any) -> Any:
    try:
        head = head_of(model)
    except OSError as error:
        if _transformers_has_head(model):
            raise NeedsSlowLoopError(f"its MTP head is not one that we can read: {error}") from None
        raise
    if head is None and _transformers_has_head(model):
        raise NeedsSlowLoopError("its checkpoint has no MTP head in a layout that we read")
    if head is None:
        raise ValueError(f"`use_mtp` needs an MTP head, and {model.config.name_or_path or 'this model'} has none")
    return head


@functools.lru_cache(maxsize=1)
def share_a_vocabulary(tokenizer: Any, other: Any) -> bool:
    """One of them may have more tokens at its end."""
    ours, theirs = ({number: text for text, number in each.get_vocab().items()} for each in (tokenizer, other))
    return all(theirs.get(number, text) == text for number, text in ours.items())


def _checked_assistant(model: Any, assistance: Assistance) -> Any:
    assistant, (tokenizer, its_tokenizer) = assistance.model, assistance.tokenizers
    if its_tokenizer is not None and not share_a_vocabulary(tokenizer, its_tokenizer):
        raise NeedsSlowLoopError("its assistant has another vocabulary")
    if assistant.device != model.device:
        raise NeedsSlowLoopError("its assistant is on another device")
    return without_peft(assistant)


def _layout_of(forward: Any) -> Any:
    return forward.shapes, forward.layer_devices


def _resume(drafts: Drafts, paused: _Paused, text: Tensor, known: int) -> None:
    """Goes back to what the drafter's state shares with this text, if that is of use.

    A head cannot make up for the `known` slots, whose hidden states the target will not compute again.
    """
    count = min(paused.text.shape[1], text.shape[1])
    computed = min(paused.drafts.computed, int((paused.text[0, :count] == text[0, :count]).cumprod(0).sum()))
    if computed >= max(paused.drafts.start, known if drafts.features else 0):
        drafts.start, drafts.state, drafts.computed = paused.drafts.start, paused.drafts.state, computed


class Drafting:
    """One call's drafts. The switches rank as they do in transformers."""

    def __init__(self, model: Any, config: Any, assistance: Assistance) -> None:
        if settings := [name for name in _UNSUPPORTED_SETTINGS if getattr(config, name, None) is not None]:
            raise NeedsSlowLoopError(f"it was asked for `{settings[0]}`")
        self.model: Any = None
        self._is_head = False
        counts = [config.num_assistant_tokens]
        if config.prompt_lookup_num_tokens is not None:
            counts = [config.prompt_lookup_num_tokens]
        elif config.use_mtp:
            self.model, self._is_head = _needed_head(model), True
        else:
            self.model = _checked_assistant(model, assistance)
            counts.append(self.model.generation_config.num_assistant_tokens)
        self._most = int(min(count for count in counts if count is not None))
        if self._most < 1:
            raise ValueError(f"the number of drafts must be 1 or more, not {self._most}")

    def drafts(self) -> Drafts:
        """For a text that the target prefills from its start."""
        drafts = Drafts(self._most, adapts=adapts())
        if self.model is not None:
            try:
                drafts.model = (_HeadForward if self._is_head else _AssistantForward)(self.model, _ONE_ROW)
            except NeedsSlowLoopError as error:
                raise NeedsSlowLoopError(f"its drafter cannot take the fast path: {error}") from None
            drafts.features = self.model.joiner.features if self._is_head else 0
        return drafts

    def start(self, target: Forward, call: Call, known: int) -> Drafts:
        """`known` are the slots that the target will not prefill itself."""
        prompts = call.prompts
        self._drafts = drafts = self.drafts()
        drafts.costs = target.draft_costs.setdefault((id(self.model), len(prompts.tokens)), {})
        drafts.start = max(prompts.length - prompts.tokens.shape[1], known if self._is_head else 0)
        if self.model is None:
            return drafts
        paused = _paused.pop(call.cache, None) if call.keeps_cache else None
        if paused and paused.model() is self.model and paused.layout == _layout_of(drafts.model):
            _resume(drafts, paused, prompts.texts(), known)
        return drafts

    def pause(self, call: Call, reply: Tensor) -> None:
        """So that the next turn of a chat need not make the drafter prefill it all again."""
        drafts = self._drafts
        if drafts.state and not drafts.state.recurrent and len(reply) == 1:
            text, kept = torch.cat([call.prompts.texts(), reply], dim=1), dataclasses.replace(drafts, model=None)
            _paused[call.cache] = _Paused(weakref.ref(self.model), _layout_of(drafts.model), text, kept)

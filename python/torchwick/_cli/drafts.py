"""`--draft`, as arguments of `generate()`."""

import sys
from typing import Any

import torch

from torchwick._extension import core
from torchwick._hf import drafts
from torchwick._hf.generation import takes_fast_path
from torchwick._weights import fitting
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.random_weights import random_model
from torchwick._weights.structure import without_peft

NO_DRAFTS = {"use_mtp": False, "prompt_lookup_num_tokens": None}


def _has_usable_head(model: Any, checkpoint: Checkpoint | None) -> bool:
    """Nobody asked for it, so a head that is damaged or does not fit is no failure."""
    if without_peft(model) is not model:
        return False
    try:
        head = drafts.head_of(model, checkpoint)
    except (OSError, torch.OutOfMemoryError) as error:
        print(f"torchwick: going on without drafts: {error}", file=sys.stderr)
        return False
    return head is not None and takes_fast_path(model) and drafts.can_record_head(head)


def _assistant(source: str, model: Any, checkpoint: Checkpoint | None, opened: Checkpoint | None) -> dict[str, Any]:
    if checkpoint is None:
        return {"assistant_model": random_model(source, None, None, fitting.budget_for(None))}
    its_checkpoint = opened or Checkpoint(source)
    tokenizers = {"tokenizer": checkpoint.tokenizer(), "assistant_tokenizer": its_checkpoint.tokenizer()}
    if not drafts.share_a_vocabulary(*tokenizers.values()):
        raise ValueError(f"{source} has another vocabulary than the model, so it cannot draft for it")
    assistant = its_checkpoint.model(None, None)
    # transformers wants the tokenizers if the sizes differ, and refuses them otherwise.
    sizes = {each.config.get_text_config().vocab_size for each in (model, assistant)}
    return {"assistant_model": assistant, **(tokenizers if len(sizes) > 1 else {})}


def switches(
    choice: str | None, model: Any, checkpoint: Checkpoint | None, assistant: Checkpoint | None = None
) -> dict[str, Any]:
    """Without a `choice`, a model drafts with its own head, if it has one. Without a checkpoint, weights are random."""
    if choice is None:
        return NO_DRAFTS | {"use_mtp": _has_usable_head(model, checkpoint)}
    if choice == "mtp" and drafts.head_of(model, checkpoint) is None:
        raise ValueError("--draft mtp needs an MTP head, and this model has none; try --draft lookup")
    named: dict[str, dict[str, Any]] = {
        "none": {},
        "mtp": {"use_mtp": True},
        "lookup": {"prompt_lookup_num_tokens": core.MOST_DRAFTS},
    }
    return NO_DRAFTS | (named[choice] if choice in named else _assistant(choice, model, checkpoint, assistant))

"""A chat's model as torch loads it. Its plans are traced as they are needed, and then kept for the next start."""

import argparse
import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from _torchwick_startup import plan_cache
from _torchwick_startup.chat import cached
from _torchwick_startup.chat.model import Facts, Turn
from _torchwick_startup.chat.pictures import Eyes, Picture
from _torchwick_startup.chat.progress import Progress
from _torchwick_startup.chat.prompts import Prompt
from _torchwick_startup.paths import local_path

from torchwick._cli import drafts, saving
from torchwick._cli.generating import Generating
from torchwick._decoding import scoring
from torchwick._end_tokens import end_tokens_of
from torchwick._extension import core
from torchwick._hf.conversation import Conversation, offsets_of
from torchwick._hf.drafts import Assistance, Drafting
from torchwick._hf.generation import quantize_cache
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._hf.traits import context_length, sampling_of
from torchwick._weights import fitting, gguf
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.structure import has_tower

# For the settings that a GGUF file lacks. A chat takes llama.cpp's, since a greedy one soon repeats itself.
_GGUF_SAMPLING: dict[str, dict[str, Any]] = {
    "generate": {},
    "chat": {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
}


def _stamps_before_reading(source: str) -> dict[str, Any]:
    """The hub's files never change once they are there."""
    path = local_path(source)
    return plan_cache.stamps_of([path] if path else [])


class LoadedModel:
    """It refuses what it can at once, and takes the GPU's memory only in `load`."""

    def __init__(self, options: argparse.Namespace, draft_choice: str | None, vision: bool) -> None:
        self._options, self._draft_choice, self._vision = options, draft_choice, vision
        sources = [options.model] + ([] if draft_choice in (None, *cached.NAMED_DRAFTS) else [str(draft_choice)])
        self._stamps = {path: stamp for each in sources for path, stamp in _stamps_before_reading(each).items()}
        self._checkpoint, *self._assistants = map(Checkpoint, sources)
        self._processor = self._checkpoint.processor() if vision else None
        self.tokenizer: Any = self._checkpoint.tokenizer() if self._checkpoint.gguf_file else None
        # Those that the state holds, with their places.
        self._pictures: list[tuple[Picture, range]] = []
        self._may_keep = not (vision or options.quantize or any(each.is_adapter for each in self._checkpoints))

    @property
    def _checkpoints(self) -> list[Checkpoint]:
        return [self._checkpoint, *self._assistants]

    def load(self) -> "LoadedModel":
        options, checkpoint = self._options, self._checkpoint
        dtype, budget = options.dtype and getattr(torch, options.dtype), fitting.budget_for(options.max_memory)
        self._model: Any = checkpoint.model(dtype, options.quantize, self._vision, budget)
        if options.cache_dtype:
            quantize_cache(self._model)
        self._load_tokenizer()
        self._switches = drafts.switches(self._draft_choice, self._model, checkpoint, *self._assistants)
        ends = end_tokens_of(self._model, self.tokenizer)
        self._generating = Generating(self._model, self.tokenizer, ends, self._switches)
        self._conversation: Conversation | None = None
        with contextlib.suppress(NeedsSlowLoopError), torch.no_grad():
            self._conversation = Conversation(self._model, ends, self._drafting(), self._saved_modules())
        self._kept_plans = self._count_plans()
        self.facts = self._facts(ends)
        return self

    def _load_tokenizer(self) -> None:
        if self.tokenizer is None:
            self.tokenizer = self._checkpoint.tokenizer()
        if not self.tokenizer.encode("a", add_special_tokens=False):
            raise OSError(f"{self._options.model} has no tokenizer")
        if has_tower(self._model) and not self.tokenizer.chat_template:
            # Older checkpoints keep it with their processor alone.
            with contextlib.suppress(OSError):
                self.tokenizer.chat_template = self._checkpoint.processor().chat_template

    @property
    def _drafts(self) -> str:
        return self._draft_choice or ("mtp" if self._switches["use_mtp"] else "none")

    def _drafting(self) -> Drafting | None:
        if self._drafts == "none":
            return None
        config = copy.copy(self._model.generation_config)
        config.use_mtp, config.prompt_lookup_num_tokens = (self._switches[name] for name in drafts.NO_DRAFTS)
        config.num_assistant_tokens = config.num_assistant_tokens or core.MOST_DRAFTS
        return Drafting(self._model, config, Assistance(self._switches.get("assistant_model")))

    def _saved_modules(self) -> list[bytes]:
        """So that an entry which lacked a plan keeps those that it had."""
        entry = cached.entry_for(self._options, self._drafts) if self._may_keep else None
        if entry is None or entry.manifest["commits"] != saving.origin_of(self._checkpoints).commits:
            return []
        return [entry.files[cached.module_name(part)] for part in range(len(entry.manifest["parts"]))]

    def _count_plans(self) -> int:
        return sum(len(part.module.programs()) for part in self._conversation.plans.parts) if self._conversation else 0

    def _facts(self, ends: list[int]) -> Facts:
        config, file, sampling = self._model.generation_config, self._checkpoint.gguf_file, {}
        for command, defaults in _GGUF_SAMPLING.items():
            sampling[command] = sampling_of(config)._asdict() | (gguf.sampling_settings(file, defaults) if file else {})
        vocabulary = self._conversation.forward.vocabulary if self._conversation else 0
        allowed = scoring.bits_for(config.suppress_tokens, vocabulary, False) if config.suppress_tokens else []
        return Facts(context_length(self._model), vocabulary, ends, allowed, sampling)

    def eyes(self) -> Eyes | None:
        if self._generating.eyes is None and has_tower(self._model):
            processor = self._processor or self._checkpoint.processor()
            self._generating.eyes = Eyes(processor, self._model.config.image_token_id)
        return self._generating.eyes

    def _same_pictures_up_to(self, prompt: Prompt) -> int:
        """Another picture has the same tokens."""
        others = [
            each
            for each in (*prompt.pictures, *self._pictures)
            if (each in prompt.pictures) != (each in self._pictures)
        ]
        return min((place.start for _, place in others), default=len(prompt.tokens))

    def _converse(self, conversation: Conversation, turn: Turn, most: int, see: Callable[[int], None]) -> None:
        prompt, offsets = turn.prompt, list[int]()
        known = conversation.core.go_back(prompt.tokens, most)
        self._pictures = prompt.pictures
        if prompt.pictures:
            end, inputs = prompt.pictures[-1][1].stop, dict(prompt.processed)
            offsets = offsets_of(self._model, inputs.pop("input_ids"), inputs).flatten().tolist()
            if known < end:
                conversation.prefill_eagerly(
                    prompt.tokens[:end], known, lambda cache: self._generating.prefill(prompt, end, cache)
                )
        conversation.core.reply(turn.request(self.facts, offsets), prompt.lasting, see)

    def reply(self, turn: Turn, see: Callable[[int], None]) -> None:
        prompt, most = turn.prompt, self._same_pictures_up_to(turn.prompt)
        # Only the model's own pass gives the logits after a picture.
        if self._conversation and not (prompt.pictures and prompt.pictures[-1][1].stop == len(prompt.tokens)):
            try:
                with torch.no_grad():
                    return self._converse(self._conversation, turn, most, see)
            except NeedsSlowLoopError:
                # A model may do at one shape what it does at no other.
                self._conversation, self._may_keep = None, False
        self._generating.go_back(prompt, most)
        self._pictures = prompt.pictures
        self._generating.reply(turn, see)

    def clear(self) -> None:
        self._generating.forget()
        if self._conversation:
            self._conversation.core.clear()

    def keep(self) -> None:
        if not (
            self._conversation and self._may_keep and self._count_plans() > self._kept_plans and plan_cache.can_write()
        ):
            return
        progress = Progress(self._count_plans, bar_format="Keeping plans for the next start: {n} [{elapsed}]")
        try:
            with progress, torch.no_grad():
                entry = saving.entry_for(
                    self._conversation, self._checkpoints, self.tokenizer, self.facts, self._options.max_memory
                )
            origin = saving.origin_of(self._checkpoints)
            stamps = plan_cache.stamps_of(origin.paths) | self._stamps
            plan_cache.write(cached.key_for(self._options, self._drafts), stamps, origin.commits, entry)
            self._kept_plans = self._count_plans()
        except (OSError, ValueError, RuntimeError, NeedsSlowLoopError) as error:
            print(f"torchwick: the next start will be no quicker: {error}", file=sys.stderr)
            self._may_keep = False

"""A server's entry in the cache of plans. Its weights are the loaded model's own, by name."""

import contextlib
from collections.abc import Sequence
from typing import Any

from _torchwick_startup import plan_cache
from _torchwick_startup.paths import local_path, plans_folder

from torchwick._decoding.plans import Plans, fields_of, named_tensors
from torchwick._decoding.state import State
from torchwick._extension import core, native
from torchwick._vllm.models.served import Served
from torchwick._vllm.plugin.sources import Source


def _described(model: Served, state: State) -> str:
    tensors = {
        name: (each.shape, each.stride(), each.dtype, native.block_format(each))
        for name, each in named_tensors(model.module).items()
    }
    return repr(
        [type(model.module), tensors, [(each.shape, each.layout) for each in state.caches.values()], model.shapes]
    )


class KeptPlans:
    """Plans that call other ranks cannot be saved, and those with adapters use memory that has no name."""

    def __init__(self, config: Any, own: core.Config, models: Sequence[Served], states: Sequence[State]) -> None:
        self._models, self._key, self.modules = models, None, [b""] * len(models)
        if config.parallel_config.world_size_across_dp > 1 or config.lora_config or plans_folder() is None:
            return
        source, speculation = Source.of(config), config.speculative_config
        configs = [config.model_config] + ([speculation.draft_model_config] if len(models) > 1 and not source else [])
        names = [source.name] if source else [each.model for each in configs]
        self._stamps = plan_cache.stamps_of(filter(None, map(local_path, names)))
        described = {
            "arguments": config.additional_config.get("arguments"),
            "settings": [repr(each.hf_config.to_dict() | {"_name_or_path": ""}) for each in configs],
            "commits": [getattr(each.hf_config, "_commit_hash", None) for each in configs],
            "session": fields_of(own),
            "models": [_described(*each) for each in zip(models, states, strict=True)],
            "sources": list(self._stamps),
        }
        self._key = plan_cache.key_for(described)
        if entry := plan_cache.read(self._key):
            self.modules = list(entry.files.values())

    def keep(self, plans: Plans) -> None:
        if self._key is None or any(self.modules) or not plan_cache.can_write():
            return
        # A server does without.
        with contextlib.suppress(OSError, RuntimeError):
            by_name = (dict.fromkeys(named_tensors(model.module), core.Source()) for model in self._models)
            modules = [part.module.save(sources) for part, sources in zip(plans.parts, by_name, strict=True)]
            files = {f"module-{number}": module for number, module in enumerate(modules)}
            plan_cache.write(self._key, self._stamps, {}, plan_cache.Entry({}, files))

"""transformers' own model, as `torchwick.load` gives it, as the runner sees it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from torchwick._decoding.model import Extras
from torchwick._decoding.state import Shape
from torchwick._decoding.step import Step
from torchwick._extension import core, native
from torchwick._hf.forward import noting_features
from torchwick._hf.stepping.attention import running_as_step
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT
from torchwick._hf.stepping.step_cache import StepCache
from torchwick._vllm.models.lora import Adapters
from torchwick._vllm.models.served import Tensors
from torchwick._vllm.models.sharding import Elsewhere
from torchwick._weights import heads


def _fix_rope(module: Any, length: int) -> None:
    """Some kinds of RoPE choose their frequencies by a text's length. Cached keys need one choice: the longest's."""
    for rope in module.modules():
        if getattr(rope, "rope_type", None) in ("longrope", "dynamic"):
            rope(rope.inv_freq, torch.tensor([[length - 1]], device=rope.inv_freq.device))
            rope.rope_type = "default"


@contextlib.contextmanager
def _returning(module: Any, outputs: Any) -> Iterator[None]:
    module.forward = lambda *_, **__: outputs
    try:
        yield
    finally:
        del module.forward


class LoadedModel:
    """Raises ValueError for a model that cannot run as steps."""

    _follows_indexer = True

    def __init__(self, module: Any, length: int, adapters: Adapters | None = None) -> None:
        self.module, self._adapters = module, adapters
        # In a pipeline: the layers of other stages, and those of them that border on this one's.
        layers = dict(enumerate(getattr(module.get_decoder(), "layers", ())))
        self._elsewhere = {number for number, layer in layers.items() if isinstance(layer, Elsewhere)}
        own = layers.keys() - self._elsewhere
        self._before, self._after = layers.get(min(own, default=0) - 1), layers.get(max(own, default=0) + 1)
        self._has_streams = heads.mixer_of(module) is not None
        self.relayed: Mapping[str, Tensor] = {}
        self.shapes: Mapping[Any, Shape] = {}
        self.suppressed: list[int] = list(module.generation_config.suppress_tokens or ())
        _fix_rope(module, length)
        tokens = torch.zeros(1, core.NARROWEST_CHUNK, dtype=torch.long, device="webgpu")
        try:
            native.dry_run(lambda: self._learn(tokens))
        except native.NotRecordableError as reason:
            raise ValueError(f"{type(module).__name__} is not supported by vLLM on WebGPU: {reason}") from None
        if self._elsewhere:
            self.relayed = {"hidden": torch.empty(1, self.width, dtype=module.dtype)}

    def _learn(self, tokens: Tensor) -> None:
        outputs, cache = self._run(Step.starting(tokens, tokens), None, Extras())
        if cache.was_asked_its_length:
            raise native.NotRecordableError("it goes by one length for all rows")
        self.shapes, self.width, self._output_class = cache.shapes, outputs.last_hidden_state.shape[-1], type(outputs)
        self.logits(outputs.last_hidden_state[0])

    def _inputs(self, step: Step, extras: Extras) -> dict[str, Any]:
        return {"input_ids": step.tokens, "position_ids": step.positions, **extras.picture}

    def _run(self, step: Step, parts: Mapping[Any, Any] | None, extras: Extras) -> tuple[Any, StepCache]:
        cache = StepCache(self.module.config, step, parts, None, follows_indexer=self._follows_indexer)
        with running_as_step(step, cache):
            inputs = self._inputs(step, extras) | {CACHE_ARGUMENT: cache}
            outputs = self.module.base_model(**inputs, use_cache=True, return_dict=True)
        cache.check_complete(self._elsewhere)
        return outputs, cache

    def forward(self, step: Step, parts: Mapping[Any, Any], extras: Extras, relayed: Tensors) -> Tensors:
        if self._before is not None:
            self._before.given = relayed["hidden"]
        streams = list[Tensor]()
        with (
            self._adapters.applied(cast(Tensor, extras.adapters)) if self._adapters else contextlib.nullcontext(),
            noting_features(self.module, step, streams) if self._has_streams else contextlib.nullcontext(),
        ):
            hidden = self._run(step, parts, extras)[0].last_hidden_state
        features = {"features": streams[-1].flatten(0, 1)} if streams else {}
        return {"hidden": (hidden if self._after is None else self._after.taken).flatten(0, 1), **features}

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's own code runs after its last layer, since some scale or cap their logits there."""
        with _returning(self.module.base_model, self._output_class(last_hidden_state=hidden[:, None])):
            logits: Tensor = self.module(inputs_embeds=hidden[:, None], return_dict=True).logits[:, 0]
        return logits


class MtpHead(LoadedModel):
    _follows_indexer = False

    def _inputs(self, step: Step, extras: Extras) -> dict[str, Any]:
        return {
            "inputs_embeds": heads.inputs_for(self.module, step.tokens, extras.features),
            "position_ids": step.positions,
        }

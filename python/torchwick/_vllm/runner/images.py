"""Pictures in prompts. The model's own code encodes each, places its tokens, and merges it into their embeddings."""

import functools
import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchwick._decoding.plans import Plans
from torchwick._extension import core

# What the tower gives has a row for each of the picture's tokens in these, and is not used otherwise.
_FEATURES = ("pooler_output", "deepstack_features")


def _some_rows(features: Tensor, first: int, end: int) -> Tensor:
    """Some towers give a block of rows for each tile. These rows then make one such block."""
    rows = features.flatten(0, -2)[first:end]
    return rows if features.dim() == 2 else rows[None]


class Pictures(NamedTuple):
    """Those of one prompt."""

    features: list[Any]
    # (3, tokens), for models whose tokens have a position along each of three axes.
    positions: Tensor | None


class Images:
    def __init__(self, model: Any, plans: Plans) -> None:
        self._model, self._passes = model.base_model, plans.passes[0]
        # A pass takes only some of a picture's rows, so it gives the model those in the place of pixels.
        self._tower = self._model.get_image_features
        self._model.get_image_features = lambda pixel_values, *_, **__: pixel_values
        # By the hash of a picture. The scheduler says which are kept.
        self.encoded: dict[str, Any] = {}
        # Hashes too. vLLM caches the keys that were computed without those pictures, so no request may use them.
        self._too_large: set[str] = set()
        self._by_sequence: dict[int, Pictures] = {}

    def place(self, new: Any, request: Any) -> Pictures:
        """Tells a request where its pictures lie, and how far they move the positions of its text."""
        places, positions = [each.mm_position for each in new.mm_features], None
        if hasattr(self._model, "get_rope_index"):
            tokens = torch.tensor([new.prefill_token_ids])
            types = torch.zeros_like(tokens)
            for place in places:
                types[0, place.offset : place.offset + place.length] = 1 if place.is_embed is None else place.is_embed
            grids = torch.stack([each.data["image_grid_thw"].data for each in new.mm_features])
            of_rows, shift = self._model.get_rope_index(tokens, mm_token_type_ids=types, image_grid_thw=grids)
            positions, request.offsets = of_rows[:, 0], [int(shift)] * core.MOST_AXES

        def offset_at(slot: int) -> int:
            return 0 if positions is None or slot < 0 else int(positions[0, slot]) - slot

        request.pictures = [
            core.Picture(first=each.offset, end=each.offset + each.length, offset_before=offset_at(each.offset - 1))
            for each in places
        ]
        return Pictures(list(new.mm_features), positions)

    def join(self, sequence: int, pictures: Pictures) -> None:
        self._by_sequence[sequence] = pictures

    def leave(self, sequence: int) -> None:
        self._by_sequence.pop(sequence, None)

    def _encode(self, picture: Any) -> dict[str, Any]:
        given = {name: each.data for name, each in picture.data.items()}
        taken = given.keys() & inspect.signature(self._tower).parameters
        inputs = {name: given[name].to("webgpu") for name in taken}
        if "image_grid_thw" in inputs:
            inputs["image_grid_thw"] = inputs["image_grid_thw"][None]
        outputs = self._tower(**inputs, return_dict=True)
        return {name: getattr(outputs, name, None) for name in _FEATURES}

    def _lacks_one(self, sequence: int) -> bool:
        pictures = self._by_sequence.get(sequence)
        return pictures is not None and any(each.identifier in self._too_large for each in pictures.features)

    def encode(self, step: Any, running: Mapping[str, Any]) -> list[str]:
        """Returns the step's requests that have a picture which is too large for the GPU."""
        for key in step.free_encoder_mm_hashes:
            self.encoded.pop(key, None)
        for name, numbers in step.scheduled_encoder_inputs.items():
            for picture in map(self._by_sequence[running[name].sequence].features.__getitem__, numbers):
                try:
                    self.encoded[picture.identifier] = self._encode(picture)
                except torch.OutOfMemoryError:
                    self._too_large.add(picture.identifier)
        names = step.num_scheduled_tokens if self._too_large else ()
        return [name for name in names if self._lacks_one(running[name].sequence)]

    @torch.no_grad()
    def run_picture(self, key: core.PlanKey, words: list[int], sequence: int, start: int, count: int) -> None:
        """The session's hook. A model merges a picture with ops whose sizes depend on the tokens, so this is eager."""
        (features, positions), inputs = self._by_sequence[sequence], dict[str, Any]()
        picture = next(each for each in reversed(features) if each.mm_position.offset <= start)
        place = picture.mm_position
        first, end = place.get_embeds_indices_in_range(start - place.offset, start + count - place.offset)
        if first < end and not self._lacks_one(sequence):
            own_rows = functools.partial(_some_rows, first=first, end=end)
            inputs["pixel_values"] = SimpleNamespace(
                **tree_map_only(Tensor, own_rows, self.encoded[picture.identifier])
            )
        if positions is not None:
            own = torch.nn.functional.pad(positions[:, None, start : start + count], (0, key.width - count))
            inputs["position_ids"] = own.to("webgpu")
        self._passes.prefill(key, torch.tensor(words, dtype=torch.int32, device="webgpu"), **inputs)

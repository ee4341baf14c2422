"""Pictures in prompts. The model's own code encodes each, places its tokens, and merges it into their embeddings."""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchwick._vllm.runner.requests import Requests, Spans

# What the tower gives has a row for each of the picture's tokens in these, and is not used otherwise.
_FEATURES = ("pooler_output", "deepstack_features")


def _some_rows(features: Tensor, first: int, end: int) -> Tensor:
    """Some towers give a block of rows for each tile. These rows then make one such block."""
    rows = features.flatten(0, -2)[first:end]
    return rows if features.dim() == 2 else rows[None]


class Images:
    def __init__(self, model: Any, requests: Requests) -> None:
        self._model, self._requests = model.base_model, requests
        # A pass takes only some of a picture's rows, so it gives the model those in the place of pixels.
        self._tower = self._model.get_image_features
        self._model.get_image_features = lambda pixel_values, *_, **__: pixel_values
        # By the hash of a picture. The scheduler says which are kept.
        self.encoded: dict[str, Any] = {}
        # Hashes too. vLLM caches the keys that were computed without those pictures, so no request may use them.
        self._too_large: set[str] = set()
        # By seat, for models whose tokens have a position along each of three axes.
        self._positions: dict[int, np.ndarray] = {}
        requests.listeners.append(lambda seat: self._positions.pop(seat, None))

    def _pictures(self, seat: int) -> list[Any]:
        return list(self._requests.details[seat].mm_features or ())

    def _encode(self, picture: Any) -> dict[str, Any]:
        given = {name: each.data for name, each in picture.data.items()}
        taken = given.keys() & inspect.signature(self._tower).parameters
        inputs = {name: given[name].to("webgpu") for name in taken}
        if "image_grid_thw" in inputs:
            inputs["image_grid_thw"] = inputs["image_grid_thw"][None]
        outputs = self._tower(**inputs, return_dict=True)
        return {name: getattr(outputs, name, None) for name in _FEATURES}

    def _place(self, seat: int) -> None:
        tokens, pictures = torch.from_numpy(self._requests.text(seat))[None].long(), self._pictures(seat)
        types = torch.zeros_like(tokens)
        for place in (each.mm_position for each in pictures):
            types[0, place.offset : place.offset + place.length] = 1 if place.is_embed is None else place.is_embed
        grids = torch.stack([each.data["image_grid_thw"].data for each in pictures])
        positions, shift = self._model.get_rope_index(tokens, mm_token_type_ids=types, image_grid_thw=grids)
        self._positions[seat], self._requests.shifts[seat] = positions[:, 0].numpy(), int(shift)

    def update(self, step: Any) -> None:
        for key in step.free_encoder_mm_hashes:
            self.encoded.pop(key, None)
        for new in step.scheduled_new_reqs:
            if new.mm_features and hasattr(self._model, "get_rope_index"):
                self._place(self._requests.seats[new.req_id])
        for name, numbers in step.scheduled_encoder_inputs.items():
            for picture in map(self._pictures(self._requests.seats[name]).__getitem__, numbers):
                try:
                    self.encoded[picture.identifier] = self._encode(picture)
                except torch.OutOfMemoryError:
                    self._too_large.add(picture.identifier)
        for seat in self._requests.seats.values() if self._too_large else ():
            hashes = {each.identifier for each in self._pictures(seat)}
            self._requests.lacks_picture[seat] = bool(hashes & self._too_large)

    def edges(self, spans: Spans) -> dict[int, list[int]]:
        """Where pictures start and end, for those seats that have not yet read all of theirs."""
        seats = spans.seats[spans.starts < self._requests.pictures_end[spans.seats]].tolist()
        places = {seat: [each.mm_position for each in self._pictures(seat)] for seat in seats}
        return {seat: [each.offset + end for each in places[seat] for end in (0, each.length)] for seat in seats}

    def shift_at(self, seat: int, start: int) -> int:
        """For text that comes before a picture."""
        return int(self._positions[seat][0, start] - start) if seat in self._positions else 0

    def inputs(self, seat: int, start: int, count: int, width: int) -> dict[str, Any]:
        """What the model needs for a pass of these tokens, if they are a picture's."""
        for picture in self._pictures(seat):
            place = picture.mm_position
            if place.offset <= start < place.offset + place.length:
                first, end = place.get_embeds_indices_in_range(start - place.offset, start + count - place.offset)
                if first == end or self._requests.lacks_picture[seat]:
                    break
                own_rows = functools.partial(_some_rows, first=first, end=end)
                rows = tree_map_only(Tensor, own_rows, self.encoded[picture.identifier])
                inputs: dict[str, Any] = {"pixel_values": SimpleNamespace(**rows)}
                if seat in self._positions:
                    positions = np.pad(self._positions[seat][:, start : start + count], ((0, 0), (0, width - count)))
                    inputs["position_ids"] = torch.from_numpy(positions)[:, None].to("webgpu")
                return inputs
        return {}

"""The devices' default generators. Nothing here opens a device."""

from collections.abc import Iterable

import torch
from torch.types import Device

from torchwick._device.devices import device_count, index_of
from torchwick._extension import native


def generator_of(device: Device = None) -> torch.Generator:
    generator: torch.Generator = native.default_generator(index_of(device))
    return generator


def manual_seed(seed: int) -> None:
    generator_of().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    native.seed_default_generators(int(seed) % 2**64)


def seed() -> None:
    generator_of().seed()


def seed_all() -> None:
    manual_seed_all(generator_of().seed())


def initial_seed() -> int:
    return generator_of().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return generator_of(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    generator_of(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)

"""An architecture's own keys in a GGUF header."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchwick._weights.gguf.file import GgufFile

# By transformers' names, or by those of a header's keys without their architecture.
Settings = dict[str, Any]


class LongNumbers(list[int]):
    """A list that llama.cpp reads only as numbers of 64 bits."""


class Header:
    """Each value is checked against its range. `read` has the keys and tensors that were asked for as settings."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.tensors, self.refusal = file, file.tensors, file.refusal
        self.architecture: str = file.value("general.architecture", str)
        self.read: set[str] = set()

    def _reading(self, key: str) -> str:
        self.read.add(key)
        return f"{self.architecture}.{key}"

    def expect(self, key: str, *allowed: Any) -> None:
        self.file.expect(self._reading(key), allowed)

    def value(self, key: str, kind: type, *default: Any) -> Any:
        return self.file.value(self._reading(key), kind, *default)

    def size(self, key: str, *default: int | None, least: int = 1, most: int = 2**20) -> Any:
        return self.file.number(self._reading(key), int, least, most, *default)

    def real(self, key: str, *default: float | None, least: float = 0, most: float = 1e6) -> Any:
        return self.file.number(self._reading(key), float, least, most, *default)

    def by_layer(self, key: str, layers: int) -> list[int]:
        """One number stands for all layers. A list may go on with the blocks of an MTP head."""
        value = self.value(key, object)
        values = value if isinstance(value, list) else [value] * layers
        values = values[:layers] if len(values) == self.size("block_count") else values
        if len(values) != layers or not all(isinstance(each, int) and 0 <= each <= 2**20 for each in values):
            raise self.refusal(f"its {key} is not a size for each of its {layers} layers")
        return values


@dataclass(frozen=True)
class SettingGroup:
    """Some settings, as a header and as transformers' config have them. `read` sees what earlier groups have read."""

    read: Callable[[Header, Settings], Settings]
    write: Callable[[Any], Settings]


def sizes(**keys: str) -> SettingGroup:
    """Whole numbers that only change their names."""
    return SettingGroup(
        lambda header, _: {name: header.size(key) for name, key in keys.items()},
        lambda config: {key: getattr(config, name) for name, key in keys.items()},
    )


def factor(name: str, key: str, default: float | None) -> SettingGroup:
    """A header may leave it out, or give 0, for its default."""
    return SettingGroup(
        lambda header, _: {name: header.real(key, None) or default},
        lambda config: {key: float(value)} if (value := getattr(config, name)) else {},
    )


def fixed(**settings: Any) -> SettingGroup:
    """What llama.cpp takes for granted of an architecture."""
    return SettingGroup(lambda *_: settings, lambda _: {})


def optional_size(name: str, key: str, default: int | None) -> SettingGroup:
    """A header may leave it out, or give 0, for its default."""
    return SettingGroup(
        lambda header, _: {name: header.size(key, 0, least=0) or default},
        lambda config: {key: value} if (value := getattr(config, name)) else {},
    )


def shown_by(name: str, *endings: str) -> SettingGroup:
    """A flag that has no key. It is set if a tensor's name has one of these endings."""
    return SettingGroup(lambda header, _: {name: any(each.endswith(endings) for each in header.tensors)}, lambda _: {})


def expected(key: str, *allowed: Any) -> SettingGroup:
    """A key whose other values transformers' model cannot follow."""

    def read(header: Header, _: Settings) -> Settings:
        header.expect(key, *allowed)
        return {}

    return SettingGroup(read, lambda _: {})


def unused(*keys: str) -> SettingGroup:
    """Keys that the converter writes for a part that the model lacks."""

    def read(header: Header, _: Settings) -> Settings:
        header.read.update(keys)
        return {}

    return SettingGroup(read, lambda _: {})

"""Any source of a model: a hub name, a folder, a GGUF file, or an adapter for one of those."""

import os
from pathlib import Path
from typing import Any

import torch
from _torchwick_startup.paths import local_path

from torchwick._weights import adapters, fitting, gguf, heads, pretrained, quantizing
from torchwick._weights.placement import optimize
from torchwick._weights.structure import without_peft


class Checkpoint:
    """A GGUF file's header is read once for both the model and its tokenizer."""

    def __init__(self, source: str | os.PathLike[str], may_be_adapter: bool = True, for_model: bool = True) -> None:
        self._source = local_path(source) or os.fspath(source)
        self.gguf_file = gguf.open_if_gguf(self._source, for_model)
        self._base: Checkpoint | None = None
        if self.gguf_file is None and (base := adapters.base_of(self._source)):
            if not may_be_adapter:
                raise OSError(f"cannot load {source}: an adapter's base cannot be another adapter")
            try:
                self._base = Checkpoint(base, may_be_adapter=False)
            except OSError as error:
                raise OSError(f"{source} is an adapter, and needs its base: {error}") from None
            self.gguf_file = self._base.gguf_file

    @property
    def _name(self) -> str:
        """What opens it again, from any working directory."""
        return str(self._source.absolute() if isinstance(self._source, Path) else self._source)

    @property
    def has_own_config(self) -> bool:
        """Whether other libraries can open it as a transformers checkpoint."""
        return self.gguf_file is None and self._base is None

    def configs(self, vision: bool = False) -> tuple[Any, Any]:
        """The model's config and its generation config, as `model` would have them. It opens no device."""
        if self._base is not None:
            return self._base.configs(vision)
        if self.gguf_file is None:
            return pretrained.load_configs(self._source)
        file = self.gguf_file
        model = gguf.plan_loading(file, gguf.usual_dtype(file), self._sight(file) if vision else None).model
        return model.config, model.generation_config

    def model(
        self, dtype: torch.dtype | None, quantize: str | None, vision: bool = False, room: fitting.Room | None = None
    ) -> Any:
        if self._base is not None:
            model = adapters.attach(self._base.model(dtype, quantize, vision, room), self._source)
            # `name_or_path` stays the base's, and an adapter may have a tokenizer of its own.
            vars(without_peft(model))["_torchwick_source"] = self._name
        else:
            model = self._own_model(
                dtype, quantizing.block_type_named(quantize), vision, room or fitting.room_for(None)
            )
        optimize(model)
        return model

    def _own_model(self, dtype: torch.dtype | None, block_type: str | None, vision: bool, room: fitting.Room) -> Any:
        try:
            if self.gguf_file is None:
                model = pretrained.load_model(self._source, dtype, block_type, vision, room)
            else:
                sight = self._sight(self.gguf_file) if vision else None
                model = gguf.load_model(self.gguf_file, dtype, block_type, sight, room)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(f"{self._source} does not fit on the device: {error}") from None
        fitting.remember(model, room)
        # PEFT stores this with an adapter.
        model.name_or_path = model.config.name_or_path = self._name
        return model

    def head(self, model: Any) -> Any:
        """The MTP head of the model that came from here, or None."""
        if self._base is not None:
            return self._base.head(model)
        return heads.load_head(self._source, model) if self.gguf_file is None else gguf.load_head(self.gguf_file, model)

    def tokenizer(self) -> Any:
        if self._base is not None and not adapters.has_file(self._source, "tokenizer_config.json"):
            return self._base.tokenizer()
        if self._base is None and self.gguf_file is not None:
            return gguf.load_tokenizer(self.gguf_file)
        return pretrained.load_tokenizer(self._source)

    def processor(self) -> Any:
        """What turns text and images into a model's inputs."""
        if self._base is not None:
            return self._base.processor()
        if self.gguf_file is not None:
            return self._sight(self.gguf_file).processor(self.tokenizer())
        return pretrained.load_processor(self._source)

    def _sight(self, file: Any) -> gguf.Sight:
        # It says so first if no tower would be of use.
        gguf.tower_of(file)
        return gguf.Sight(file, gguf.open_projector(self._source, file))

"""Any source of a model: a hub name, a folder, a GGUF file, or an adapter for one of those."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import torch
from _torchwick_startup import plan_cache
from _torchwick_startup.garbage import without_collecting
from _torchwick_startup.paths import local_path

from torchwick._extension import core
from torchwick._weights import adapters, fitting, gguf, heads, hub, pretrained, quantizing, recipes, schemes
from torchwick._weights.placement import optimize
from torchwick._weights.shards import first_file
from torchwick._weights.stored import Stored

_CONFIG = ("config.json",)
_PROCESSOR = ("*processor_config.json",)


class Checkpoint:
    """A GGUF file's header is read once for both the model and its tokenizer. `revision` is a version on the hub.

    An encoder-decoder model is refused, unless the caller `takes_encoder`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        may_be_adapter: bool = True,
        for_model: bool = True,
        revision: str | None = None,
        takes_encoder: bool = False,
    ) -> None:
        self._takes_encoder = takes_encoder
        self._source = local_path(source) or os.fspath(source)
        self.gguf_file = gguf.open_if_gguf(self._source, for_model)
        self.is_adapter = False
        self._base: Checkpoint | None = None
        if self.gguf_file is not None:
            if revision not in (None, "main") and not isinstance(self._source, Path):
                raise OSError(f"cannot load {source}: a GGUF file is taken from main, and its revision is {revision}")
            return
        self._files = hub.Files(self._source, revision)
        self.is_adapter = adapters.is_in(folder := self._files.folder)
        # As in transformers, a local folder that has weights too is its adapter's base.
        has_weights = isinstance(self._source, Path) and (folder / _CONFIG[0]).is_file() and first_file(folder)
        if self.is_adapter and not may_be_adapter:
            raise OSError(f"cannot load {source}: an adapter's base cannot be another adapter")
        if self.is_adapter and not has_weights:
            base = adapters.base_of(folder)
            try:
                self._base = Checkpoint(
                    base.name, may_be_adapter=False, revision=base.revision, takes_encoder=takes_encoder
                )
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
        return self.gguf_file is None and not self.is_adapter

    @property
    def has_quantization_file(self) -> bool:
        """Older quantisers keep their settings beside the config, where other libraries may not look."""
        return self.has_own_config and hub.has_any(self._files.folder, schemes.OWN_FILES)

    @property
    def cached_folder(self) -> Path | None:
        """For a name that the hub can no longer serve: the version in the cache that takes its place."""
        return self._files.folder if self.has_own_config and self._files.is_only_cached else None

    def stores_own_output_layer(self) -> bool:
        return self._files.read(pretrained.stores_own_output_layer, _CONFIG, with_weights=True)

    def _adapter(self) -> adapters.Adapter:
        first = self._files.folder

        def read(folder: Path) -> adapters.Adapter:
            if folder != first and adapters.base_of(folder) != adapters.base_of(first):
                raise OSError(f"cannot load {folder}: its version in the cache is for another base")
            return adapters.Adapter(folder, self._fit_tokenizer)

        return self._files.read(read, [adapters.CONFIG_FILE], with_weights=True)

    def _has_tokenizer(self) -> bool:
        folder = self._files.folder
        return (folder / "tokenizer_config.json").is_file() and hub.has_any(folder, hub.VOCABULARIES)

    def _fit_tokenizer(self, size: int) -> int:
        """A base's own tokenizer may have more tokens than its model, as Gemma 3's has."""
        if self._base is None or not self._has_tokenizer() or (length := len(self.tokenizer())) <= size:
            return size
        with contextlib.suppress(OSError):
            if length == len(self._base.tokenizer()):
                return size
        return length

    def configs(self, vision: bool = False) -> tuple[Any, Any]:
        """The model's config and its generation config, as `model` would have them. It opens no device."""
        if self._base is not None:
            configs = self._base.configs(vision)
        elif (file := self.gguf_file) is None:
            configs = self._files.read(pretrained.load_configs, _CONFIG)
        else:
            model = gguf.plan_loading(file, gguf.usual_dtype(file), self._sight(file) if vision else None).model
            configs = model.config, model.generation_config
        if self.is_adapter:
            self._adapter().adjust(configs[0])
        return configs

    def model(
        self,
        dtype: torch.dtype | None,
        quantize: str | None,
        vision: bool = False,
        budget: fitting.MemoryBudget | None = None,
    ) -> Any:
        block_type, budget = quantizing.block_type_named(quantize), budget or fitting.budget_for(None)
        if not self.is_adapter:
            model = self._own_model(dtype, block_type, vision, budget)
            optimize(model)
            recipes.note(model, recipes.Recipe(dtype, quantize))
            return model
        # An adapter is merged into whole weights.
        adapter, budget = self._adapter(), budget._replace(places=None)
        dtype, quantize = dtype or adapter.recipe.dtype, quantize or adapter.recipe.quantize
        block_type = quantizing.block_type_named(quantize)
        model = (self._base or self)._own_model(dtype, None if adapter.reads_base else block_type, vision, budget)
        recipes.note(model, recipes.Recipe(dtype, quantize))
        # `name_or_path` stays the base's, and an adapter may have a tokenizer of its own.
        vars(model)["_torchwick_source"] = self._name
        return adapter.attach(model, block_type, budget)

    def _own_model(
        self, dtype: torch.dtype | None, block_type: str | None, vision: bool, budget: fitting.MemoryBudget
    ) -> Any:
        try:
            if self.gguf_file is None:
                options: dict[str, Any] = {"dtype": dtype, "block_type": block_type, "vision": vision, "budget": budget}
                load = functools.partial(pretrained.load_model, **options, takes_encoder=self._takes_encoder)
                model = self._files.read(load, _CONFIG, with_weights=True)
            else:
                sight = self._sight(self.gguf_file) if vision else None
                model = gguf.load_model(self.gguf_file, dtype, block_type, sight, budget)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(f"{self._source} does not fit on the device: {error}") from None
        fitting.remember(model, budget)
        # PEFT stores this with an adapter.
        model.name_or_path = model.config.name_or_path = self._name
        return model

    def head(self, model: Any) -> Any:
        """The MTP head of the model that came from here, or None."""
        if self._base is not None:
            return self._base.head(model)
        if self.gguf_file is not None:
            return gguf.load_head(self.gguf_file, model)
        return self._files.read(functools.partial(heads.load_head, model=model), _CONFIG, with_weights=True)

    def has_head(self, model: Any) -> bool:
        return gguf.has_head(self.gguf_file, model) if self.gguf_file else heads.has_head(self._files.folder, model)

    def has_tensors_of_head(self) -> bool:
        """After `head`, which fetches them."""
        if self._base is not None:
            return self._base.has_tensors_of_head()
        if self.gguf_file is not None:
            return any(".nextn." in name for name in self.gguf_file.tensors)
        return heads.has_tensors_of_head(self._files.folder)

    def locate(self, model: Any, head: Any = None) -> dict[str, core.Source]:
        """Where the weights of the model that came from here lie, or else its head's own. Some may be left out."""
        if self.gguf_file is not None:
            found = gguf.locate(self.gguf_file, model, head)
        elif head is not None:
            found = heads.locate(self._files.folder, model, head)
        else:
            found = Stored(model, *schemes.shards_in(self._files.folder)).locate()
        return {name: source for name, source in found.items() if source}

    def origin(self) -> plan_cache.Origin:
        """What has been read."""
        files = sorted(set(self.gguf_file.paths.values())) if self.gguf_file else [self._files.folder]
        if isinstance(self._source, Path):
            return plan_cache.Origin([self._source, *files], {})
        repository = self._source.partition(":")[0]
        cache = hub.cache_of(repository)
        commit = files[0].relative_to(cache / "snapshots").parts[0]
        return plan_cache.Origin([*files, cache / "refs", cache / "snapshots"], {repository: commit})

    @without_collecting()
    def tokenizer(self) -> Any:
        if self._base is not None and not self._has_tokenizer():
            return self._base.tokenizer()
        if self._base is None and self.gguf_file is not None:
            return gguf.load_tokenizer(self.gguf_file)
        return self._files.read(functools.partial(pretrained.load_tokenizer, self._source), hub.VOCABULARIES)

    def processor(self) -> Any:
        """What turns text, images or sound into a model's inputs."""
        if self._base is not None:
            processor = self._base.processor()
            if self._has_tokenizer():
                # A processor's template may be another than its tokenizer's, so only a changed one replaces it.
                tokenizer, before = self.tokenizer(), processor.tokenizer.chat_template
                processor.tokenizer = tokenizer
                if tokenizer.chat_template not in (None, before):
                    processor.chat_template = tokenizer.chat_template
            return processor
        if self.gguf_file is not None:
            return self._sight(self.gguf_file).processor(self.tokenizer())
        return self._files.read(functools.partial(pretrained.load_processor, self._source), _PROCESSOR)

    def _sight(self, file: Any) -> gguf.Sight:
        # It says so first if no tower would be of use.
        gguf.tower_of(file)
        return gguf.Sight(file, gguf.open_projector(self._source, file))

"""Reopens a PEFT adapter over the model that it was trained on."""

import contextlib
import json
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from torchwick._extension import native
from torchwick._weights import fitting, placement, quantizing, recipes
from torchwick._weights.files import readable, refusing
from torchwick._weights.hub import ADAPTER_FILES

CONFIG_FILE = "adapter_config.json"
_DAMAGED = "the adapter is damaged, or is for another model"
# With any other `init_lora_weights`, such as PiSSA's, loading factorises the base's weights, and may rewrite them.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva")
# So do these methods, or they choose among those weights.
_READING_THE_BASE = ("ADAMSS", "DEFT", "FROD", "OSF", "PSOFT", "SUPERTUNING", "TINYLORA")
# Only a PeftModel applies these, in its `forward` and `generate`.
_WRAPPING = ("POLY", "SHADOW", "XLORA")
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
# Tensors that have an entry for each token, with the dimension of those.
_BY_TOKEN = {
    re.compile(r"\.(embed_tokens|wte|embed_in|lm_head|embed_out)(\.token_adapter)?(\.base_layer)?\.weight$"): 0,
    re.compile(r"\.(lm_head|embed_out)\.lora_B\.weight$"): 0,
    re.compile(r"\.(embed_tokens|wte|embed_in)\.lora_embedding_A$"): 1,
}


class Base(NamedTuple):
    name: str
    revision: str | None


def is_in(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file()


def base_of(folder: Path) -> Base:
    with refusing(folder, f"its {CONFIG_FILE} is damaged"):
        settings = json.loads((folder / CONFIG_FILE).read_bytes())
        base = settings.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ValueError(f"its {CONFIG_FILE} has no base_model_name_or_path")
        return Base(base, settings.get("revision"))


class Adapter:
    """`fit_tokenizer` takes the size of a vocabulary, and gives one that holds the tokens which its tokenizer adds."""

    def __init__(self, folder: Path, fit_tokenizer: Callable[[int], int]) -> None:
        self._folder, self._fit_tokenizer = folder, fit_tokenizer
        with refusing(folder, _DAMAGED), readable(folder) as name:
            import peft

            if not any((folder / each).is_file() for each in ADAPTER_FILES):
                raise ValueError(f"its {ADAPTER_FILES[0]} is missing")
            self._config: Any = peft.PeftConfig.from_pretrained(name)
            self.recipe = recipes.stored_in(folder)
            self._tensors: dict[str, Tensor] = peft.load_peft_weights(name, device="cpu")
            if self._config.task_type in _OTHER_TASKS:
                raise ValueError(f"its task_type is {self._config.task_type}, and only CAUSAL_LM generates text")

    def _vocabulary_size(self, of_base: int) -> int:
        """Training may have added tokens, or dropped the base's padding."""
        for pattern, dimension in _BY_TOKEN.items():
            if name := next(filter(pattern.search, self._tensors), None):
                return self._tensors[name].shape[dimension]
        trained = getattr(self._config, "trainable_token_indices", None) or getattr(self._config, "token_indices", ())
        tokens = [token for each in trained.values() for token in each] if isinstance(trained, dict) else trained
        return max(self._fit_tokenizer(of_base), max(tokens, default=-1) + 1)

    def adjust(self, config: Any) -> None:
        """Makes the base's config that of the adapted model."""
        text = config.get_text_config()
        text.vocab_size = self._vocabulary_size(text.vocab_size)
        if ranges := getattr(self._config, "layer_replication", None):
            text.num_hidden_layers = sum(end - start for start, end in ranges)

    @property
    def reads_base(self) -> bool:
        """Whether loading computes from the base's weights, which `quantize` must then round only afterwards."""
        is_plain = getattr(self._config, "init_lora_weights", True) in PLAIN_INITIALIZATIONS
        return (
            not is_plain or self._config.peft_type in _READING_THE_BASE or bool(getattr(self._config, "kasa_config", 0))
        )

    def _wrap(self, model: Any, tensors: Mapping[str, Tensor] | None) -> Any:
        """`tensors` take the place of the stored ones."""
        import peft

        with warnings.catch_warnings(), readable(self._folder) as folder, tempfile.TemporaryDirectory() as other:
            # PEFT would leave the former at their initial values, and drop the latter.
            warnings.filterwarnings("error", r".*(missing adapter keys|unexpected adapter keys.*(?<!mtp)\.layers\.)")
            if tensors is not None:
                copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
                safetensors.torch.save_file(copies, Path(other, ADAPTER_FILES[0]))
            source = folder if tensors is None else other
            return peft.PeftModel.from_pretrained(model, source, config=self._config, torch_device="cpu")

    def attach(self, model: Any, block_type: str | None, budget: fitting.MemoryBudget) -> Any:
        """Returns the model itself, or a PeftModel where only that applies the adapter.

        Weights that the adapter adds or changes are then quantised and placed, as the others were.
        """
        from torchwick._weights import adapter_names

        config = self._config
        with refusing(self._folder, _DAMAGED):
            tensors = None if config.is_prompt_learning else adapter_names.fitted(config, self._tensors, model)
            _resize(model, self._vocabulary_size(model.config.get_text_config().vocab_size))
            wanted = quantizing.wanted_types(model, block_type)
            # An adapter may be for the tower alone.
            if tensors != {}:
                with _on_the_cpu(model, config) if self.reads_base else contextlib.nullcontext():
                    wrapped = self._wrap(model, tensors)
                _check_layers(self._tensors if tensors is None else tensors, model)
                # PaCA writes into these in each forward pass, so they must be floats.
                for weight in [each.get_base_layer().weight for each in model.modules() if hasattr(each, "paca_delta")]:
                    wanted.pop(weight, None)
                    weight.data = weight.data.cpu()
                if config.is_prompt_learning or config.peft_type in _WRAPPING or _is_activated(config):
                    model = wrapped
                else:
                    # The adapter's layers are in the model now. This makes transformers save and switch them.
                    model._hf_peft_config_loaded = True
        placement.place(model, wanted, budget)
        return model


def _check_layers(tensors: Mapping[str, Tensor], model: nn.Module) -> None:
    """PEFT before 0.22 drops the tensors of layers that the model lacks, and does not say so."""
    numbers = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    for name in tensors:
        if (layer := re.search(r"(?<!mtp)\.layers\.(\d+)\.", name)) and layer[1] not in numbers:
            raise ValueError(f"it has unexpected adapter keys, such as {name}")


def _is_activated(config: Any) -> bool:
    return bool(getattr(config, "alora_invocation_tokens", None))


def _resize(model: Any, size: int) -> None:
    """On the CPU, where there is room for floats. A new token starts at the mean, as transformers draws it."""
    before = model.config.get_text_config().vocab_size
    if size == before:
        return

    def tables() -> list[nn.Parameter]:
        return [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]

    for table in tables():
        table.data = table.data.cpu()
    model.resize_token_embeddings(size, mean_resizing=False)
    for table in tables():
        table.data[before:] = table.data[:before].mean(0, dtype=torch.float32)


@contextlib.contextmanager
def _on_the_cpu(model: Any, config: Any) -> Iterator[None]:
    """Factorisations run there. Floats stay, to be placed anew. A quantised weight returns unless it is rewritten."""
    from peft.tuners.tuners_utils import check_target_module_exists

    is_named = config.target_modules not in (None, "all-linear")
    modules = [each for name, each in model.named_modules() if not is_named or check_target_module_exists(config, name)]
    targets, blocks = {parameter for each in modules for parameter in each.parameters()}, {}
    for parameter in model.parameters():
        if parameter in targets and native.block_format(parameter):
            blocks[parameter] = parameter.data
        if parameter in targets or not native.block_format(parameter):
            parameter.data = parameter.data.cpu()
    yield
    for parameter, original in blocks.items():
        if parameter.data.equal(original.cpu()):
            parameter.data = original

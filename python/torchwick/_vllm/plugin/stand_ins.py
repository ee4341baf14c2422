"""What vLLM's front end sees of a model that Torchwick's worker loads. It learns what one can do from its class."""

import inspect
from typing import Any, ClassVar, NoReturn

import torch
import transformers
from vllm.model_executor.models.transformers import multimodal
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.transformers_utils.config_parser_base import ConfigParserBase

CONFIG_FORMAT = "torchwick"


class ConfigParser(ConfigParserBase):
    """vLLM's usual one puts its own config classes in the place of transformers', whose models then do not load."""

    def parse(self, model: Any, *_: Any, **__: Any) -> tuple[dict[str, Any], Any]:
        config = transformers.AutoConfig.from_pretrained(model)
        return config.to_dict(), config


class TorchwickForCausalLM(torch.nn.Module):
    supports_lora = supports_pp = True
    packed_modules_mapping: ClassVar[dict[str, Any]] = {}
    embedding_modules: ClassVar[dict[str, Any]] = {}

    def __init__(self, vllm_config: Any) -> None:
        raise TypeError("this class only describes the models that Torchwick's worker loads")

    def _describes(self, input_ids: Any, positions: Any, intermediate_tensors: Any) -> NoReturn:
        raise TypeError("this class has no instances")

    forward = embed_input_ids = compute_logits = make_empty_intermediate_tensors = _describes


class _OnlyImages(multimodal.MultiModalProcessingInfo):
    _is_audio_model = _is_video_model = False


class _Processor(multimodal.MultiModalProcessor):
    def _get_num_patches_per_image(self, *arguments: Any) -> list[int] | None:
        """Processors that cut pictures into tiles count none for a picture that stays whole."""
        counts = super()._get_num_patches_per_image(*arguments)
        return counts and [max(count, 1) for count in counts]


@MULTIMODAL_REGISTRY.register_processor(
    _Processor, info=_OnlyImages, dummy_inputs=multimodal.MultiModalDummyInputsBuilder
)
class TorchwickForConditionalGeneration(TorchwickForCausalLM):
    supports_multimodal = True

    @classmethod
    def get_placeholder_str(cls, modality: str, number: int) -> None:
        """The chat template places each picture."""


def can_take_images(config: Any) -> bool:
    """As patches on a grid, or as tiles with masks. In other models, a picture's tokens may also see later ones."""
    model = transformers.MODEL_MAPPING.get(type(config), None)
    arguments: set[str] = set(inspect.signature(model.forward).parameters if isinstance(model, type) else ())
    return hasattr(model, "get_image_features") and bool(arguments & {"image_grid_thw", "pixel_attention_mask"})

"""Vision towers, which llama.cpp keeps in a second file, the `mmproj`. A row for each kind."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gguf
import torch
import transformers
from tokenizers import AddedToken

from torchwick._extension import core
from torchwick._weights.gguf import rope
from torchwick._weights.gguf.accounting import check_tower_keys
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.header import Header, SettingGroup, Settings
from torchwick._weights.gguf.tensor_rules import Source, end_to_end

# llama.cpp's, in tokens. transformers' would let one photo take 16,384.
_SIZES_OF_QWENS_PICTURES = {"shortest_edge": ("image_min_pixels", 8), "longest_edge": ("image_max_pixels", 4096)}
_QWENS_MERGERS = {
    **dict.fromkeys(("norm", "ln_q"), "v.post_ln"),
    **dict.fromkeys(("linear_fc1", "mlp.0"), "mm.0"),
    **dict.fromkeys(("linear_fc2", "mlp.2"), "mm.2"),
}


def _tensor_shape(header: Header, name: str) -> list[int]:
    if name not in header.tensors:
        raise header.refusal(f"tensor {name} is missing")
    return list(header.tensors[name].shape.tolist()[::-1])


def _shared(header: Header) -> Settings:
    keys = {"hidden_size": "embedding_length", "intermediate_size": "feed_forward_length", "patch_size": "patch_size"}
    return {name: header.size(f"vision.{key}") for name, key in keys.items()}


def _blocks(header: Header) -> int:
    return int(header.size("vision.block_count", most=len(header.tensors)))


def _colours(header: Header) -> Settings:
    return {name: header.value(f"vision.{name}", list) for name in ("image_mean", "image_std")}


def _usual_source(header: Header, name: str, shape: list[int]) -> Source:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, _blocks(header))
    stem, _, last = name.rpartition(".")
    stored = names.get_name(stem) or stem
    # The first converters mixed up these two names.
    down, width = header.tensors.get("v.blk.0.ffn_down.bias"), header.size("vision.embedding_length")
    if down is not None and down.shape.tolist() != [width]:
        stored = re.sub("ffn_(up|down)$", lambda found: "ffn_down" if found[1] == "up" else "ffn_up", stored)
    return Source({f"{stored}.{last}": shape or [1]})


def _qwens_sizes(header: Header) -> Settings:
    return {
        "depth": _blocks(header),
        "num_heads": header.size("vision.attention.head_count"),
        "patch_size": header.size("vision.patch_size"),
        "spatial_merge_size": header.size("vision.spatial_merge_size", 2),
    }


def _qwen_2_settings(header: Header, text: Any) -> Settings:
    """The converter gives another size as the width of its MLPs, so that comes from their tensors."""
    header.value("vision.feed_forward_length", int, 0)
    for activation in ("gelu", "silu"):
        header.expect(f"use_{activation}", False)
    width, inner = header.size("vision.embedding_length"), max(_tensor_shape(header, "v.blk.0.ffn_up.weight"))
    tower = {"embed_dim": width, "mlp_ratio": inner // width, "hidden_size": text.hidden_size}
    return {"vision_config": _qwens_sizes(header) | tower}


def _qwen_2_5_settings(header: Header, text: Any) -> Settings:
    """Every so many blocks attend to the whole picture, and the others within windows."""
    header.expect("use_gelu", False)
    header.expect("use_silu", True)
    period = header.size("vision.n_wa_pattern")
    tower = {
        "fullatt_block_indexes": list(range(period - 1, _blocks(header), period)),
        "window_size": header.size("vision.window_size", 112),
        "out_hidden_size": text.hidden_size,
        # As in the released models. It matters only to videos, and a file has no key for it.
        "tokens_per_second": 2,
    }
    return {"vision_config": _shared(header) | _qwens_sizes(header) | tower}


def _qwen_3_settings(header: Header, text: Any) -> Settings:
    tower = {
        "out_hidden_size": text.hidden_size,
        "num_position_embeddings": _tensor_shape(header, "v.position_embd.weight")[0],
        "deepstack_visual_indexes": _stacked_blocks(header),
    }
    return {"vision_config": _shared(header) | _qwens_sizes(header) | tower}


def _stacked_blocks(header: Header) -> list[int]:
    """Those whose outputs also go straight into the text model's first layers."""
    return [number for number, is_used in enumerate(header.value("vision.is_deepstack_layers", list, [])) if is_used]


def _has_separate_qkv(header: Header) -> bool:
    return "v.blk.0.attn_q.weight" in header.tensors


def _qwen_source(header: Header, name: str, shape: list[int]) -> Source:
    name = name.removeprefix("model.")
    if name == "visual.patch_embed.proj.weight":
        frames = dict.fromkeys(("v.patch_embd.weight", "v.patch_embd.weight.1"), shape[:2] + shape[3:])
        return Source(frames, lambda *each: torch.stack(each, dim=2), expands=True)
    if merger := re.fullmatch(r"visual\.merger\.(.*)\.(\w+)", name):
        return Source({f"{_QWENS_MERGERS[merger[1]]}.{merger[2]}": shape})
    if (fused := re.fullmatch(r"visual\.blocks\.(\d+)\.attn\.qkv\.(\w+)", name)) and _has_separate_qkv(header):
        return end_to_end({f"v.blk.{fused[1]}.attn_{part}.{fused[2]}": [shape[0] // 3, *shape[1:]] for part in "qkv"})
    if stacked := re.fullmatch(r"visual\.deepstack_merger_list\.(\d+)\.(?:linear_)?(.*)", name):
        return Source({f"v.deepstack.{_stacked_blocks(header)[int(stacked[1])]}.{stacked[2]}": shape})
    return _usual_source(header, name, shape)


def _qwen_processor(kind: str, of_videos: str, header: Header, tokenizer: Any) -> Any:
    """Takes the names of the classes, since importing one that is not needed takes time."""
    patch, merged = header.size("vision.patch_size"), header.size("vision.spatial_merge_size", 2)
    size = {
        name: header.size(f"vision.{key}", tokens * (patch * merged) ** 2, most=2**31 - 1)
        for name, (key, tokens) in _SIZES_OF_QWENS_PICTURES.items()
    }
    images = transformers.Qwen2VLImageProcessor(patch_size=patch, merge_size=merged, size=size, **_colours(header))
    videos = getattr(transformers, of_videos)(patch_size=patch, merge_size=merged, **_colours(header))
    return getattr(transformers, kind)(images, tokenizer, videos, chat_template=tokenizer.chat_template)


def _gemma_3_tokens(header: Header) -> int:
    side = header.size("vision.image_size") // header.size("vision.patch_size")
    return int(side // header.size("vision.projector.scale_factor", 4)) ** 2


def _gemma_3_settings(header: Header, _: Any) -> Settings:
    tower = _shared(header) | {
        "num_hidden_layers": _blocks(header),
        "num_attention_heads": header.size("vision.attention.head_count"),
        "image_size": header.size("vision.image_size"),
        "layer_norm_eps": header.real("vision.attention.layer_norm_epsilon", most=1),
        "vision_use_head": False,
    }
    return {"vision_config": tower, "mm_tokens_per_image": _gemma_3_tokens(header)}


def _gemma_3_source(header: Header, name: str, shape: list[int]) -> Source:
    if name.endswith("mm_input_projection_weight"):
        return Source({"mm.input_projection.weight": shape})
    if name.endswith("mm_soft_emb_norm.weight"):
        return Source({"mm.soft_emb_norm.weight": shape}, change=core.Change.MINUS_ONE)
    return _usual_source(
        header, re.sub(r"^model\.vision_tower(\.vision_model)?", "vision_tower.vision_model", name), shape
    )


def _gemma_3_processor(header: Header, tokenizer: Any) -> Any:
    size = dict.fromkeys(("height", "width"), header.size("vision.image_size"))
    images = transformers.Gemma3ImageProcessor(size=size, **_colours(header))
    return transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, _gemma_3_tokens(header))


def _gemma_4_settings(header: Header, text: Any) -> Settings:
    heads = header.size("vision.attention.head_count")
    tower = _shared(header) | {
        "num_hidden_layers": _blocks(header),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), heads),
        "head_dim": header.size("vision.embedding_length") // heads,
        "rms_norm_eps": header.real("vision.attention.layer_norm_epsilon", most=1),
        "pooling_kernel_size": header.size("vision.projector.scale_factor", 3),
        "position_embedding_size": _tensor_shape(header, "v.position_embd.weight")[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in header.tensors,
        "standardize": "v.std_scale" in header.tensors,
    }
    # The tokens of a picture all see each other, but in the small models, which have an embedding for each layer.
    text.use_bidirectional_attention = None if text.hidden_size_per_layer_input else "vision"
    return {"vision_config": tower}


def _gemma_4_source(header: Header, name: str, shape: list[int]) -> Source:
    if name.endswith("patch_embedder.input_proj.weight"):
        patch = header.size("vision.patch_size")
        planes = {"v.patch_embd.weight": [shape[0], 3, patch, patch]}
        return Source(planes, lambda stored: stored.permute(0, 2, 3, 1).flatten(1), expands=True)
    if name.endswith(("position_embedding_table", "std_bias", "std_scale")):
        return Source({"v.position_embd.weight" if len(shape) > 1 else f"v.{name.rpartition('.')[2]}": shape})
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.").replace(".linear.", ".")
    return _usual_source(header, name, shape)


def _gemma_4_processor(header: Header, tokenizer: Any) -> Any:
    patch, pooled = header.size("vision.patch_size"), header.size("vision.projector.scale_factor", 3)
    images, videos = (
        kind(patch_size=patch, pooling_kernel_size=pooled, do_normalize=True, **_colours(header))
        for kind in (transformers.Gemma4ImageProcessor, transformers.Gemma4VideoProcessor)
    )
    sounds = transformers.Gemma4AudioFeatureExtractor()
    return transformers.Gemma4Processor(sounds, images, tokenizer, videos, tokenizer.chat_template)


@dataclass(frozen=True)
class Tower:
    projector: str
    # By the architecture of the text's file, the model type that has both.
    model_types: dict[str, str]
    # The tokens that mark a picture, by their roles.
    tokens: dict[str, str]
    settings: Callable[[Header, Any], Settings]
    source: Callable[[Header, str, list[int]], Source]
    processor: Callable[[Header, Any], Any]
    # The keys that only its processor reads.
    processor_keys: tuple[str, ...] = ()
    # Settings of the text model that only pictures need.
    text_groups: tuple[SettingGroup, ...] = ()


_QWENS_TOKENS = {
    **{kind: f"<|{kind}_pad|>" for kind in ("image", "video")},
    **{kind: f"<|{kind}|>" for kind in ("vision_start", "vision_end")},
}
_QWENS_LIMITS = tuple(key for key, _ in _SIZES_OF_QWENS_PICTURES.values())
_TOWERS = [
    Tower(
        "qwen2vl_merger",
        {"qwen2vl": "qwen2_vl"},
        *(_QWENS_TOKENS, _qwen_2_settings, _qwen_source),
        functools.partial(_qwen_processor, "Qwen2VLProcessor", "Qwen2VLVideoProcessor"),
        processor_keys=_QWENS_LIMITS,
        text_groups=(rope.SECTIONS,),
    ),
    Tower(
        "qwen2.5vl_merger",
        {"qwen2vl": "qwen2_5_vl"},
        *(_QWENS_TOKENS, _qwen_2_5_settings, _qwen_source),
        functools.partial(_qwen_processor, "Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor"),
        processor_keys=_QWENS_LIMITS,
        text_groups=(rope.SECTIONS,),
    ),
    Tower(
        "qwen3vl_merger",
        {"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
        | {"qwen4exp": "qwen4_exp"},
        *(_QWENS_TOKENS, _qwen_3_settings, _qwen_source),
        functools.partial(_qwen_processor, "Qwen3VLProcessor", "Qwen3VLVideoProcessor"),
        processor_keys=_QWENS_LIMITS,
        text_groups=(rope.INTERLEAVED_SECTIONS,),
    ),
    Tower(
        "gemma3",
        {"gemma3": "gemma3"},
        {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        *(_gemma_3_settings, _gemma_3_source, _gemma_3_processor),
    ),
    Tower(
        "gemma4v",
        {"gemma4": "gemma4"},
        {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>", "video": "<|video|>"}
        | {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"},
        *(_gemma_4_settings, _gemma_4_source, _gemma_4_processor),
    ),
]


def tower_of(file: GgufFile, projector: str | None = None) -> Tower:
    """The kind that a text model's file takes. If it takes several, `projector` chooses."""
    architecture = file.value("general.architecture", str)
    found = [each for each in _TOWERS if architecture in each.model_types]
    if not found:
        supported = ", ".join(dict.fromkeys(name for each in _TOWERS for name in each.model_types))
        raise file.refusal(f"a {architecture} file has no vision tower that is supported; those of {supported} are")
    return next((each for each in found if each.projector == projector), found[-1])


class Sight:
    """A text model's file, with its `mmproj`."""

    def __init__(self, file: GgufFile, mmproj: GgufFile) -> None:
        self.file, self.header = file, Header(mmproj)
        projector = self.header.value("vision.projector_type", str, self.header.value("projector_type", str, "none"))
        self._tower = tower_of(file, projector)
        if projector != self._tower.projector:
            raise mmproj.refusal(f"its projector is {projector}, and {file.path.name} needs {self._tower.projector}")

    def _token_numbers(self) -> dict[str, int]:
        """A converter may have dropped those that have no embedding. They then follow the others."""
        tokens = self.file.value("tokenizer.ggml.tokens", list, [])
        tokens = tokens + [text for text in self._tower.tokens.values() if text not in tokens]
        return {role: tokens.index(text) for role, text in self._tower.tokens.items()}

    def config(self, text: Any) -> Any:
        header = Header(self.file)
        own, model_type = self._tower.settings(self.header, text), self._tower.model_types[header.architecture]
        check_tower_keys(self.header, ("image_mean", "image_std", *self._tower.processor_keys))
        settings = {name: value for name, value in text.to_dict().items() if name != "model_type"}
        # Gemma 4 reads this in place of a picture's tokens.
        settings["pad_token_id"] = self.file.value("tokenizer.ggml.padding_token_id", int, 0)
        for group in self._tower.text_groups:
            settings |= group.read(header, settings)
        config = transformers.AutoConfig.for_model(
            model_type, text_config=settings, tie_word_embeddings=text.tie_word_embeddings, **own
        )
        for role, number in self._token_numbers().items():
            setattr(config, f"{role}_token_id", number)
        return config

    def sources(self, shapes: dict[str, list[int]]) -> dict[str, Source]:
        return {name: self._tower.source(self.header, name, shape) for name, shape in shapes.items()}

    def processor(self, tokenizer: Any) -> Any:
        marks = {f"{role}_token": text for role, text in self._tower.tokens.items()}
        tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in marks.values()])
        options = {
            "chat_template": tokenizer.chat_template,
            "pad_token": tokenizer.eos_token,
            **tokenizer.special_tokens_map,
        }
        marked = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=marks, **options
        )
        return self._tower.processor(self.header, marked)

"""GGUF models with a vision tower."""

import math
from types import SimpleNamespace
from unittest import mock

import gguf
import torch
import torchwick
from torchwick._weights import empty
from torchwick._weights.gguf import towers
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.header import Header

from tests.support.chats import SEEING
from tests.support.families import VISION, vision_model
from tests.support.gguf_models import DELTA
from tests.support.llama_tools import small_tokenizer

QWENS_MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_QWEN_2_TOWER = {"depth": 4, "num_heads": 2, "patch_size": 4}
# As `VISION` has the others. The converter knows the merger's layers only in a tower of three blocks or more.
QWEN_2_VL = {
    "qwen2-vl": (
        "Qwen2VL",
        ("Qwen2VLText", _SECTIONS),
        _QWEN_2_TOWER | {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 3},
        VISION["qwen3-vl"][3],
    ),
    "qwen2.5-vl": (
        "Qwen2_5_VL",
        ("Qwen2_5_VLText", _SECTIONS),
        _QWEN_2_TOWER
        | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "fullatt_block_indexes": [1, 3]},
        VISION["qwen3-vl"][3],
    ),
}
# The settings of the text model, the projector, and the tokens before, in and after a picture.
KINDS = {
    "qwen3.5": (DELTA, "qwen3vl_merger", QWENS_MARKS),
    "qwen3-vl": ({}, "qwen3vl_merger", QWENS_MARKS),
    "qwen2-vl": ({}, "qwen2vl_merger", QWENS_MARKS),
    "qwen2.5-vl": ({}, "qwen2.5vl_merger", QWENS_MARKS),
    "gemma-3": (
        {"query_pre_attn_scalar": 16, "sliding_window": 64},
        "gemma3",
        ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
    ),
    "gemma-4": (
        {"hidden_size_per_layer_input": 0, "sliding_window": 64},
        "gemma4v",
        ["<|image>", "<|image|>", "<image|>"],
    ),
}


def header_of(projector, config):
    tower = config.vision_config
    keys = {
        "embedding_length": getattr(tower, "embed_dim", tower.hidden_size),
        "feed_forward_length": getattr(tower, "intermediate_size", 96),
        "block_count": getattr(tower, "depth", 1),
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "projection_dim": config.text_config.hidden_size,
        "patch_size": tower.patch_size,
        "image_size": 16,
        "image_mean": [0.0 if projector == "gemma4v" else 0.5] * 3,
        "image_std": [1.0 if projector == "gemma4v" else 0.5] * 3,
        "spatial_merge_size": 2,
        "projector.scale_factor": 2,
        "is_deepstack_layers": [bool(getattr(tower, "deepstack_visual_indexes", None))],
    }
    own = {"qwen2vl_merger": {}, "qwen2.5vl_merger": {"clip.use_silu": True, "clip.vision.n_wa_pattern": 2}}
    flags = {"clip.has_vision_encoder": True, "clip.projector_type": projector}
    flags |= own.get(projector, {"clip.use_gelu": True})
    return flags | {f"clip.vision.{key}": value for key, value in keys.items()}


def write_mmproj(path, model, projector, rename=lambda name: name):
    def write(tensors):
        writer = gguf.GGUFWriter(path, "clip")
        for key, value in header_of(projector, model.config).items():
            is_count = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
        for name, values in tensors.items():
            writer.add_tensor(rename(name), values.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    # Qwen2-VL's files have queries, keys and values apart.
    write(
        {f"v.blk.{n}.{'attn_q.weight' if projector.startswith('qwen2') else 'any'}": torch.zeros(1) for n in range(4)}
    )
    header, tower = Header(GgufFile(path)), next(each for each in towers._TOWERS if each.projector == projector)
    tensors = {}
    for name, values in empty.tensors_in(model).items():
        if not any(part in name for part in ("language_model", "lm_head", ".head.")):
            source = tower.source(header, name, list(values.shape))
            order, counts = source.order_in_file()
            pieces = (source.revert or torch.clone)(values.detach()).reshape(len(order), -1)[order.argsort()]
            for (stored, shape), part in zip(source.shapes.items(), pieces.split(counts), strict=True):
                tensors[stored] = part.view(shape)
    del header
    write(tensors)


def two_files(folder, name):
    settings, projector, marks = KINDS[name]
    # llama.cpp tells a tower's two matrices apart by their sizes.
    sizes = {} if name in QWEN_2_VL else {"intermediate_size": 48, "position_embedding_size": 64}
    with mock.patch.dict(VISION, QWEN_2_VL), mock.patch.dict(VISION[name][2], sizes):
        model, tokenizer = vision_model(name, vocab_size=512, **settings), small_tokenizer(marks=marks)
    if name == "gemma-4":
        # Older versions of llama.cpp have the norm after this projection. For this matrix, that is the same.
        torch.nn.init.orthogonal_(model.model.embed_vision.embedding_projection.weight, math.sqrt(2))
    model.config.update(
        {"image_token_id": 2, "vision_start_token_id": 1, "vision_end_token_id": 3, "video_token_id": 4}
    )
    placeholder = {"gemma-3": marks[0], "gemma-4": marks[1]}.get(name, "".join(marks[:3]))
    tokenizer.chat_template = SEEING.replace("PLACEHOLDER", repr(placeholder))
    torchwick.save_gguf(model, folder / "tiny-F32.gguf", tokenizer=tokenizer)
    write_mmproj(folder / "mmproj-tiny-f32.gguf", model, projector)
    return SimpleNamespace(model=model, path=folder / "tiny-F32.gguf", mmproj=folder / "mmproj-tiny-f32.gguf")

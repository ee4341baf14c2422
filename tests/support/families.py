"""Tiny random models of the families that keep more than plain keys, or that see images."""

import torch
import transformers

from tests.support.helpers import tiny_config, tiny_model

DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
ROPE_OF_IMAGES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN_3_5 = DELTA | {"rope_parameters": ROPE_OF_IMAGES | {"partial_rotary_factor": 0.5}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 32}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": WINDOWS["layer_types"] * 2,
    "sliding_window": 5,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 211,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 30.0,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [1.0 + n for n in range(8)],
    "original_max_position_embeddings": 12,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16}

TEXT = {
    "qwen3.5": ("Qwen3_5Text", QWEN_3_5),
    "qwen3.5-moe": ("Qwen3_5MoeText", QWEN_3_5 | SHARED_EXPERT),
    "qwen3-next": ("Qwen3Next", DELTA | SHARED_EXPERT),
    "gpt-oss": ("GptOss", WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}),
    # transformers' default attention leaves out the soft cap.
    "gemma-2": ("Gemma2", WINDOWS | {"attn_logit_softcapping": 0.05, "attn_implementation": "eager"}),
    "gemma-3": ("Gemma3Text", WINDOWS),
    "gemma-4": ("Gemma4Text", GEMMA_4),
    "gemma-4-moe": (
        "Gemma4Text",
        GEMMA_4
        | {"num_hidden_layers": 2, "num_kv_shared_layers": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | WINDOWS
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "lfm2": ("Lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": False}),
    "granite-4": (
        "GraniteMoeHybrid",
        MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 32},
    ),
    "phi-3": (
        "Phi3",
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 12, "max_position_embeddings": 4096},
    ),
    "llama-long-rope": ("Llama", {"rope_parameters": LONG_ROPE | {"factor": 4.0}}),
}


def text_model(name, dtype=torch.float32, **overrides):
    family, settings = TEXT[name]
    # With tied embeddings, a tiny model only repeats its last token.
    return tiny_model(family, dtype, tie_word_embeddings=False, **settings | overrides)


IMAGE, IMAGE_START, IMAGE_END = 208, 209, 210
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
_OTHER_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": 207,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
VISION = {
    "qwen3.5": ("Qwen3_5", TEXT["qwen3.5"], _QWEN_TOWER, _QWEN_TOKENS),
    "qwen3-vl": (
        "Qwen3VL",
        ("Qwen3VLText", {"rope_parameters": ROPE_OF_IMAGES | {"mrope_section": [4, 2, 2]}}),
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        _QWEN_TOKENS,
    ),
    "gemma-3": ("Gemma3", TEXT["gemma-3"], _OTHER_TOWER, {"image_token_index": IMAGE, "mm_tokens_per_image": 4}),
    "gemma-4": (
        "Gemma4",
        ("Gemma4Text", GEMMA_4 | {"use_bidirectional_attention": "vision"}),
        _TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
        | {"pooling_kernel_size": 2, "position_embedding_size": 16},
        {"image_token_id": IMAGE, "video_token_id": 207, "audio_token_id": 206},
    ),
    "mistral-3": (
        "Mistral3",
        ("Mistral", {"sliding_window": None}),
        _OTHER_TOWER | {"model_type": "pixtral", "head_dim": 16},
        {"image_token_index": IMAGE},
    ),
}


def vision_model(name, **overrides):
    family, (text_family, text), tower, tokens = VISION[name]
    text_config = tiny_config(text_family, tie_word_embeddings=False, **text | overrides).to_dict()
    config = getattr(transformers, f"{family}Config")(
        text_config=text_config, vision_config=dict(tower), tie_word_embeddings=False, **tokens
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config.update(pad_token_id=0, eos_token_id=None)
    return model


def image_inputs(name, prompt):
    """What the family's processor gives for a picture of 16 by 16 pixels in each row, which is four tokens."""
    rows, is_image = len(prompt), (prompt == IMAGE).long()
    if name.startswith("qwen"):
        grids = torch.tensor([[1, 4, 4]] * rows)
        return {"pixel_values": torch.randn(16 * rows, 96), "image_grid_thw": grids, "mm_token_type_ids": is_image}
    if name == "gemma-4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(rows, 1, 1)
        return {"pixel_values": torch.rand(rows, 16, 48), "image_position_ids": places, "mm_token_type_ids": is_image}
    others = {"token_type_ids": is_image} if name == "gemma-3" else {"image_sizes": torch.tensor([[16, 16]] * rows)}
    return {"pixel_values": torch.randn(rows, 3, 16, 16), **others}

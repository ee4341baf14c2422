"""Tiny diffusers pipelines with random weights, and with the kinds of text encoder that the real ones have."""

import diffusers
import torch
import transformers

from tests.support.checkpoints_on_disk import byte_tokenizer
from tests.support.helpers import tiny_config

WIDTH, VOCABULARY = 32, 288
HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}


def _tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.model_max_length, tokenizer.pad_token = 16, tokenizer.convert_ids_to_tokens(0)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return tokenizer


def _clip(kind=transformers.CLIPTextModel, width=WIDTH):
    sizes = {"hidden_size": width, "projection_dim": WIDTH, "intermediate_size": 32, "vocab_size": VOCABULARY}
    return kind(
        transformers.CLIPTextConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, bos_token_id=0, eos_token_id=2)
    )


def _t5(family):
    sizes = {"d_model": WIDTH, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2, "vocab_size": VOCABULARY}
    return getattr(transformers, f"{family}EncoderModel")(getattr(transformers, f"{family}Config")(**sizes))


def _qwen3(kind):
    return kind(tiny_config("Qwen3", hidden_size=WIDTH, intermediate_size=32, vocab_size=VOCABULARY))


def _qwen_with_vision(family, **vision):
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    text = {"hidden_size": WIDTH, "intermediate_size": 32, "vocab_size": VOCABULARY, "rope_parameters": rope}
    text |= {
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    vision |= {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": WIDTH}
    config = getattr(transformers, f"{family}Config")(text_config=text | {"head_dim": 16}, vision_config=vision)
    return getattr(transformers, f"{family}ForConditionalGeneration")(config)


def _autoencoder(kind=diffusers.AutoencoderKL, **settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return kind(
        **blocks, block_out_channels=[8, 8], layers_per_block=1, norm_num_groups=2, latent_channels=4, **settings
    )


def _video_autoencoder(kind, **settings):
    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    return kind(**sizes | settings, latents_mean=[0.1] * 4, latents_std=[1.5] * 4)


def _flow():
    return diffusers.FlowMatchEulerDiscreteScheduler()


def sdxl():
    unet = diffusers.UNet2DConditionModel(
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        **{"block_out_channels": [16, 32], "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 2},
        **{"cross_attention_dim": WIDTH, "use_linear_projection": True, "addition_embed_type": "text_time"},
        **{"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": WIDTH + 6 * 4, "sample_size": 8},
    )
    encoders = _clip(width=WIDTH // 2), _clip(transformers.CLIPTextModelWithProjection, WIDTH // 2)
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    return diffusers.StableDiffusionXLPipeline(_autoencoder(), *encoders, _tokenizer(), _tokenizer(), unet, scheduler)


def flux_transformer():
    widths = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH, "axes_dims_rope": [4, 6, 6]}
    return diffusers.FluxTransformer2DModel(in_channels=16, num_layers=1, num_single_layers=2, **HEADS, **widths)


def flux():
    encoders = _clip(), _tokenizer(), _t5("T5"), _tokenizer()
    return diffusers.FluxPipeline(_flow(), _autoencoder(shift_factor=0.1), *encoders, flux_transformer())


def flux2():
    widths = {"joint_attention_dim": 2 * WIDTH, "axes_dims_rope": [4] * 4, "guidance_embeds": False}
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=2, **HEADS, **widths
    )
    autoencoder, encoder = _autoencoder(diffusers.AutoencoderKLFlux2), _qwen3(transformers.Qwen3ForCausalLM)
    return diffusers.Flux2KleinPipeline(_flow(), autoencoder, encoder, _tokenizer(), transformer, is_distilled=True)


def qwen_image():
    widths = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": WIDTH, "axes_dims_rope": [4, 6, 6]}
    transformer = diffusers.QwenImageTransformer2DModel(num_layers=2, **HEADS, **widths)
    autoencoder = _video_autoencoder(diffusers.AutoencoderKLQwenImage)
    return diffusers.QwenImagePipeline(_flow(), autoencoder, _qwen_with_vision("Qwen2_5_VL"), _tokenizer(), transformer)


def qwen_image_21():
    widths = {"in_channels": 4, "out_channels": 4, "context_in_dim": WIDTH, "axes_dims_rope": [4, 6, 6]}
    transformer = diffusers.QwenImage21Transformer2DModel(num_layers=2, **HEADS, **widths)
    autoencoder = _video_autoencoder(diffusers.AutoencoderKLQwenImage21, decoder_base_dim=4, dim_mult=[1] * 5)
    tokenizer = _tokenizer()
    tokenizer.add_tokens(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"], special_tokens=True)
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen3VLVideoProcessor(), tokenizer.chat_template
    )
    encoder = _qwen_with_vision("Qwen3VL", deepstack_visual_indexes=[])
    return diffusers.QwenImage21Pipeline(_flow(), autoencoder, encoder, processor, transformer)


def z_image():
    sizes = {"dim": 32, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": WIDTH}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, **sizes, axes_dims=[4, 6, 6], axes_lens=[64] * 3)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    encoder = _qwen3(transformers.Qwen3Model)
    return diffusers.ZImagePipeline(_flow(), _autoencoder(shift_factor=0.1), encoder, _tokenizer(), transformer)


def wan():
    widths = {"in_channels": 4, "out_channels": 4, "text_dim": WIDTH, "freq_dim": 32, "ffn_dim": 64}
    transformer = diffusers.WanTransformer3DModel(num_layers=2, rope_max_seq_len=16, **HEADS, **widths)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    return diffusers.WanPipeline(
        _tokenizer(), _t5("UMT5"), _video_autoencoder(diffusers.AutoencoderKLWan), scheduler, transformer
    )


SHORT = {"max_sequence_length": 16}
# With the settings of a call.
PIPELINES = {
    "sdxl": (sdxl, {}),
    "flux": (flux, SHORT),
    "flux2": (flux2, SHORT | {"text_encoder_out_layers": (1, 2), "guidance_scale": 1.0}),
    "qwen_image": (qwen_image, {}),
    "qwen_image_21": (qwen_image_21, {}),
    "z_image": (z_image, SHORT),
    "wan": (wan, SHORT | {"num_frames": 5}),
}


def build(name):
    """The same each time."""
    torch.manual_seed(0)
    pipeline = PIPELINES[name][0]()
    pipeline.set_progress_bar_config(disable=True)
    for each in pipeline.components.values():
        if isinstance(each, torch.nn.Module):
            each.eval()
    return pipeline


def draw(pipeline, name, height=32, width=32, steps=3):
    """The noise comes from the CPU, so it is the same on any device."""
    settings = {"height": height, "width": width, "num_inference_steps": steps, "output_type": "pt"}
    return pipeline(
        prompt="a lighthouse", generator=torch.Generator().manual_seed(0), **settings, **PIPELINES[name][1]
    )[0]

"""Models for pictures, speech and vision, in their published shapes. Large ones have only their first few layers.

Each function takes changes to its model's settings. `side` is that of the picture, in pixels.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

NEW_TOKENS = 100
Z_IMAGE_TEXT_WIDTH = 2560


def _first_output(model: Any, **inputs: Any) -> Tensor:
    output = model(**inputs)[0]
    return torch.stack(output) if isinstance(output, list) else output


@dataclass
class Case:
    build: Callable[[], nn.Module]
    # On the CPU. Those in bf16 take the model's dtype.
    inputs: dict[str, Any]
    step: Callable[..., Tensor] = _first_output
    # What is compared with the reference, if not the step's own result.
    checked: Callable[..., Tensor] | None = None


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def _diffusers(name: str, settings: dict[str, Any]) -> Callable[[], nn.Module]:
    import diffusers

    return functools.partial(getattr(diffusers, name), **settings)


def z_image(side: int = 1024, **settings: Any) -> Case:
    def build() -> nn.Module:
        model: Any = _diffusers("ZImageTransformer2DModel", {"n_layers": 8} | settings)()
        nn.init.normal_(model.x_pad_token)
        nn.init.normal_(model.cap_pad_token)
        return model

    latents, text = _noise(16, 1, side // 8, side // 8), _noise(96, Z_IMAGE_TEXT_WIDTH)
    return Case(build, {"x": [latents], "t": torch.tensor([0.5]), "cap_feats": [text]})


def qwen_image(side: int = 1024, **settings: Any) -> Case:
    inputs = {
        "hidden_states": _noise(1, (side // 16) ** 2, 64),
        "encoder_hidden_states": _noise(1, 96, 3584),
        "timestep": torch.tensor([0.5]).bfloat16(),
        "img_shapes": [[(1, side // 16, side // 16)]],
    }
    return Case(_diffusers("QwenImageTransformer2DModel", {"num_layers": 6} | settings), inputs)


def flux(side: int = 1024, **settings: Any) -> Case:
    places = torch.arange(side // 16)
    inputs = {
        "hidden_states": _noise(1, len(places) ** 2, 64),
        "encoder_hidden_states": _noise(1, 512, 4096),
        "pooled_projections": _noise(1, 768),
        "timestep": torch.tensor([0.5]).bfloat16(),
        "img_ids": torch.cartesian_prod(places[:1], places, places).bfloat16(),
        "txt_ids": torch.zeros(512, 3).bfloat16(),
    }
    return Case(_diffusers("FluxTransformer2DModel", {"num_layers": 4, "num_single_layers": 8} | settings), inputs)


def wan(latents: tuple[int, int, int] = (9, 60, 104), **settings: Any) -> Case:
    inputs = {
        "hidden_states": _noise(1, 16, *latents),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": _noise(1, 512, 4096),
    }
    sizes = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 6}
    return Case(_diffusers("WanTransformer3DModel", sizes | settings), inputs)


def sdxl(side: int = 1024, **settings: Any) -> Case:
    sizes = {
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        "block_out_channels": [320, 640, 1280],
        "transformer_layers_per_block": [1, 2, 10],
        "attention_head_dim": [5, 10, 20],
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    }
    inputs = {
        "sample": _noise(2, 4, side // 8, side // 8),
        "timestep": torch.tensor(500.0),
        "encoder_hidden_states": _noise(2, 77, 2048),
        "added_cond_kwargs": {"text_embeds": _noise(2, 1280), "time_ids": _noise(2, 6)},
    }
    return Case(_diffusers("UNet2DConditionModel", sizes | settings), inputs)


def vae_decoder(side: int = 1024, **settings: Any) -> Case:
    """That of FLUX and Z-Image."""
    sizes = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "latent_channels": 16,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
        "scaling_factor": 0.3611,
        "shift_factor": 0.1159,
    }
    inputs = {"z": _noise(1, 16, side // 8, side // 8)}
    return Case(_diffusers("AutoencoderKL", sizes | settings), inputs, lambda model, z: model.decode(z)[0])


def whisper_encoder(**settings: Any) -> Case:
    """large-v3-turbo."""
    sizes = {"d_model": 1280, "num_mel_bins": 128, "vocab_size": 51866, "encoder_layers": 32, "decoder_layers": 4}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_attention_heads": 20, f"{half}_ffn_dim": 5120}
    config = transformers.WhisperConfig(**sizes | settings)
    return Case(
        lambda: transformers.WhisperForConditionalGeneration(config),
        {"sound": _noise(1, config.num_mel_bins, 2 * config.max_source_positions)},
        lambda model, sound: model.get_encoder()(sound)[0],
    )


def whisper(**settings: Any) -> Case:
    def transcribe(model: Any, sound: Tensor, **options: Any) -> Any:
        return model.generate(sound, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **options)

    def last_logits(model: Any, sound: Tensor) -> Tensor:
        """A bias makes every side choose the same tokens."""
        forced = {"sequence_bias": [[[7], 1e4]], "output_logits": True, "return_dict_in_generate": True}
        return transcribe(model, sound, **forced)["logits"][NEW_TOKENS - 1]

    encoder = whisper_encoder(**settings)
    return Case(encoder.build, encoder.inputs, transcribe, last_logits)


def bert(texts: int = 32, length: int = 128, **settings: Any) -> Case:
    config = transformers.BertConfig(**settings)
    tokens = torch.randint(config.vocab_size, (texts, length), generator=torch.Generator().manual_seed(0))
    return Case(lambda: transformers.BertModel(config), {"input_ids": tokens})


def short_text(**settings: Any) -> Case:
    return bert(1, 16, **settings)


def resnet50(pictures: int = 32, side: int = 224) -> Case:
    import torchvision

    batch = _noise(pictures, 3, side, side)

    def build() -> nn.Module:
        """With the statistics of its input, its activations are of the size that a trained model's are."""
        model = torchvision.models.resnet50(norm_layer=functools.partial(nn.BatchNorm2d, momentum=1.0))
        model(batch[:8].to(model.fc.weight))
        return model

    return Case(build, {"batch": batch}, lambda model, batch: model(batch))


CASES: dict[str, Callable[..., Case]] = {
    case.__name__: case
    for case in (
        z_image,
        qwen_image,
        flux,
        wan,
        sdxl,
        vae_decoder,
        whisper_encoder,
        whisper,
        bert,
        short_text,
        resnet50,
    )
}

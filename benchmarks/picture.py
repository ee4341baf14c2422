"""Times a whole picture from a Z-Image-Turbo pipeline with random weights, and reports the GPU's peak memory.

TORCHWICK_MEMORY_LIMIT=8589934592 stands for a card of 8 GiB. The picture is only checked to be finite and not flat;
other_models.py compares its models with CUDA's.
"""

import argparse
import functools
from typing import Any

import accelerate
import diffusers
import tokenizers
import torch
import torchwick
import transformers
from other_models import seconds
from other_shapes import Z_IMAGE_TEXT_WIDTH, vae_decoder, z_image
from torch import nn

STEPS = 9
_ENCODER = {
    "hidden_size": Z_IMAGE_TEXT_WIDTH,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 9728,
}


@functools.cache
def _random_weight(shape: torch.Size) -> torch.Tensor:
    """Layers share these on the host, and get a copy each on the device."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    rows = (torch.randn(min(shape[0], 4099), *shape[1:]) / shape[1:].numel() ** 0.5).bfloat16()
    return rows[torch.arange(shape[0]) % len(rows)]


def _filled(model: nn.Module) -> nn.Module:
    weights = {name: _random_weight(each.shape) for name, each in model.named_parameters()}
    model.load_state_dict(weights, strict=False, assign=True)
    return model.eval()


def _tokenizer() -> Any:
    """It has a token for each word."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<word>": 1}, unk_token="<word>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", chat_template=template)


def random_pipeline() -> Any:
    with accelerate.init_empty_weights():
        encoder = transformers.Qwen3Model(transformers.Qwen3Config(**_ENCODER))
        transformer = z_image(n_layers=30).build()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    autoencoder = vae_decoder().build().bfloat16().eval()
    pipeline = diffusers.ZImagePipeline(scheduler, autoencoder, _filled(encoder), _tokenizer(), _filled(transformer))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline: Any, steps: int = STEPS, side: int = 1024) -> None:
    settings = {"height": side, "width": side, "num_inference_steps": steps, "guidance_scale": 0.0, "output_type": "pt"}
    picture = pipeline("a lighthouse at dusk " * 24, **settings).images.float().cpu()
    if not picture.std() > 0:
        raise ValueError("the picture is flat or not finite")


def report(pipeline: Any) -> str:
    time = seconds(lambda: draw(pipeline), "webgpu")
    return f"{time:.2f} s for {STEPS} steps; {torch.webgpu.max_memory_reserved() / 2**30:.2f} GiB at the peak"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=["q8_0", "q4_k"], default="q8_0")
    pipeline = torchwick.optimize(random_pipeline(), quantize=parser.parse_args().quantize)
    draw(pipeline, steps=2)
    print(report(pipeline))


if __name__ == "__main__":
    main()

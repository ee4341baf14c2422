"""Models in their true shapes, whose random weights are the same on every device and in every dtype."""

import random

import torch
import transformers

SHAPES = {
    "qwen2.5-0.5b": transformers.Qwen2Config(
        hidden_size=896,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        intermediate_size=4864,
        tie_word_embeddings=True,
    ),
    "qwen3-8b": transformers.Qwen3Config(
        hidden_size=4096, num_hidden_layers=36, num_attention_heads=32, num_key_value_heads=8, intermediate_size=12288
    ),
}
_PIECE = 2**24


def random_model(shape: str, dtype: torch.dtype, device: str) -> transformers.PreTrainedModel:
    with torch.device(device), transformers.initialization.no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(SHAPES[shape], dtype=dtype)
    model.tie_weights()
    # Drawing billions of numbers on the CPU takes minutes, so weights are pieces of one pool, from random offsets.
    pool = (0.02 * torch.randn(2 * _PIECE, generator=torch.Generator().manual_seed(0))).bfloat16().to(device)
    offsets = random.Random(0)
    for name, parameter in model.named_parameters():
        for piece in parameter.data.view(-1).split(_PIECE):
            piece.copy_(pool[offsets.randrange(_PIECE) :][: len(piece)])
        if "norm" in name:
            parameter.data.fill_(1)
    model.generation_config.pad_token_id = 0
    return model.eval()


def random_tokens(length: int, batch: int = 1) -> torch.Tensor:
    return torch.randint(1, 100_000, (batch, length), generator=torch.Generator().manual_seed(length))

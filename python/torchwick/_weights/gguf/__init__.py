"""Opens GGUF files as transformers models and tokenizers."""

from torchwick._weights.gguf.sampling import sampling_settings
from torchwick._weights.gguf.sources import open_if_gguf, open_projector
from torchwick._weights.gguf.tokenizer import load_tokenizer
from torchwick._weights.gguf.towers import Sight, tower_of
from torchwick._weights.gguf.weights import has_head, load_head, load_model, locate, plan_loading, usual_dtype

__all__ = [
    "Sight",
    "has_head",
    "load_head",
    "load_model",
    "load_tokenizer",
    "locate",
    "open_if_gguf",
    "open_projector",
    "plan_loading",
    "sampling_settings",
    "tower_of",
    "usual_dtype",
]

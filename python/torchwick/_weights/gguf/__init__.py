"""Opens GGUF files as transformers models and tokenizers."""

from torchwick._weights.gguf.config import sampling_settings
from torchwick._weights.gguf.sources import open_if_gguf
from torchwick._weights.gguf.tokenizer import load_tokenizer
from torchwick._weights.gguf.weights import load_head, load_model

__all__ = ["load_head", "load_model", "load_tokenizer", "open_if_gguf", "sampling_settings"]

"""Opens GGUF files as transformers models and tokenizers."""

from torchwick._gguf.config import sampling_settings
from torchwick._gguf.sources import open_if_gguf
from torchwick._gguf.tokenizer import load_tokenizer
from torchwick._gguf.weights import load_model

__all__ = ["load_model", "load_tokenizer", "open_if_gguf", "sampling_settings"]

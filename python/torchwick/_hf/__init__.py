"""The fast `generate()` for transformers models."""

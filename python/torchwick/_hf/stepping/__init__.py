"""Runs a transformers model's own `forward` as a step, over our state and with our attention."""

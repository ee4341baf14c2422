"""The models that a worker runs: vLLM's own classes, and transformers'."""

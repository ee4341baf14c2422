"""Generation, for transformers and for vLLM alike. It imports neither."""

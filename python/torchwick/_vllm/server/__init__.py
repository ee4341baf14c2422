"""Guards and mends vLLM's HTTP server."""

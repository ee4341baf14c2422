"""The vLLM plugin. vLLM imports this while it is itself half imported, so nothing else is imported here."""

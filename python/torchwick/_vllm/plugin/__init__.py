"""What vLLM learns of the device and of a model before any worker runs, and our changes to its code."""

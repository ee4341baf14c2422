"""The vLLM plugin. vLLM imports this while it is itself half imported, so nothing else is imported here."""

from importlib.metadata import version

# A worker uses vLLM's internals, which change with each release.
VERSION = "0.36"

if (_installed := version("vllm")).split(".")[:2] != VERSION.split("."):
    raise ImportError(f"torchwick needs vLLM {VERSION}, and {_installed} is installed: pip install 'vllm=={VERSION}.0'")

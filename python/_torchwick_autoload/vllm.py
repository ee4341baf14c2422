"""vLLM's entry points. Every vLLM process calls them, so they import torchwick only once it is the platform."""

import logging
import os
from importlib.metadata import entry_points


def _has_other_accelerator() -> bool:
    from vllm.platforms import builtin_platform_plugins

    built_in = any(find() for name, find in builtin_platform_plugins.items() if name != "cpu")
    return built_in or any(plugin.name != "torchwick" for plugin in entry_points(group="vllm.platform_plugins"))


def platform() -> str | None:
    asked = os.environ.get("TORCHWICK_VLLM", "")
    if asked not in ("", "0", "1"):
        raise ValueError(f'TORCHWICK_VLLM is "{asked}"; set it to 0 or 1')
    takes_over = asked == "1" or (asked == "" and not _has_other_accelerator())
    if takes_over and (level := os.environ.get("VLLM_LOGGING_LEVEL")):
        # vLLM applies it only after its imports, which give advice on CUDA.
        logging.getLogger("vllm").setLevel(level.upper())
    return "torchwick._vllm.plugin.platform.WebGpuPlatform" if takes_over else None


def register() -> None:
    from vllm.platforms import current_platform

    if current_platform.device_type == "webgpu":
        from torchwick._vllm.plugin import registration

        registration.register()

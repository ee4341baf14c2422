"""What `import torch` runs. It is a package of its own because importing torchwick always registers the device."""

import importlib
import sys
import warnings
from importlib.metadata import entry_points


def _has_other_accelerator() -> bool:
    import torch

    # device_count, unlike is_available, leaves CUDA usable in a forked child.
    return (
        torch.cuda.device_count() > 0
        or torch.backends.mps.is_available()
        or torch.xpu.is_available()
        or any(plugin.name != "torchwick" for plugin in entry_points(group="torch.backends"))
    )


def autoload() -> None:
    """Registers the device, unless it would displace another as torch's accelerator."""
    try:
        if "torchwick" not in sys.modules and not _has_other_accelerator():
            importlib.import_module("torchwick")
            # Only the program's own import shows that it wants the device: see torchwick/_presence.py.
            del sys.modules["torchwick"]
    except Exception as error:  # Anything raised here would make `import torch` fail.
        warnings.warn(f"the webgpu device is not available: {error}", stacklevel=2)

"""Adds `accelerator="webgpu"` to Lightning's Trainer and Fabric, under both names of each package."""

from typing import Any

import torch

from torchwick import _device
from torchwick._patches.tools import around, patches


class _WebGpuAccelerator:
    """Each package needs a subclass of its own `Accelerator`."""

    setup_device = staticmethod(_device.set_device)
    teardown = staticmethod(_device.empty_cache)
    get_device_stats = staticmethod(_device.memory_stats)
    auto_device_count = staticmethod(_device.device_count)
    is_available = staticmethod(_device.is_available)

    @staticmethod
    def name() -> str:
        return "webgpu"

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """A count, -1 for all, or the devices' numbers."""
        if isinstance(devices, str):
            devices = [int(each) for each in devices.split(",") if each.strip()] if "," in devices else int(devices)
        if isinstance(devices, int):
            devices = list(range(_device.device_count() if devices == -1 else devices))
        return [_device.devices.index_of(number) for number in devices]

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("webgpu", number) for number in devices]


def _teach(module: Any, connector: Any) -> None:
    accelerator = type("WebGpuAccelerator", (_WebGpuAccelerator, module.Accelerator), {"__module__": module.__name__})
    # Strategies that spawn processes pickle it.
    module.WebGpuAccelerator = accelerator
    registry = getattr(module, "AcceleratorRegistry", None)
    (module.ACCELERATOR_REGISTRY if registry is None else registry).register("webgpu", accelerator)

    # For an accelerator that is not on their lists, these choose the CPU, and CUDA's autocast.
    @around(connector, "_choose_strategy")
    def choose_strategy(original: Any, self: Any) -> Any:
        strategy = original(self)
        if isinstance(self.accelerator, accelerator) and isinstance(strategy, module.SingleDeviceStrategy):
            return module.SingleDeviceStrategy(device=self._parallel_devices[0])
        return strategy

    @around(connector, "_check_and_init_precision")
    def choose_precision(original: Any, self: Any) -> Any:
        flags = vars(self)
        precision = flags.get("_precision_flag", flags.get("_precision_input"))
        given = flags.get("_precision_plugin_flag", flags.get("_precision_instance"))
        if isinstance(self.accelerator, accelerator) and given is None and precision in ("16-mixed", "bf16-mixed"):
            return module.MixedPrecision(precision, "webgpu")
        return original(self)


@patches(*(f"{name}.trainer.connectors.accelerator_connector" for name in ("lightning.pytorch", "pytorch_lightning")))
def _add_the_accelerator_to_trainer(module: Any) -> None:
    _teach(module, module._AcceleratorConnector)


@patches("lightning.fabric.connector", "lightning_fabric.connector")
def _add_the_accelerator_to_fabric(module: Any) -> None:
    _teach(module, module._Connector)

"""`torchwick info`."""

import argparse
from importlib.metadata import version

import torch

from torchwick._extension import native


def info(_: argparse.Namespace) -> None:
    print(f"torchwick {version('torchwick')}, torch {torch.__version__}")
    devices = native.device_adapters()
    unnamed = {f"webgpu:{index}": device for index, device in enumerate(devices)}
    for position, adapter in enumerate(native.all_adapters()):
        same = (name for name, each in unnamed.items() if all(each[key] == adapter[key] for key in ("name", "backend")))
        name = next(same, "not in use")
        adapter = unnamed.pop(name, adapter)
        print(f"\nadapter {position} ({name}): {adapter['name']}")
        rows = {
            "kind": f"{adapter['kind']}, through {adapter['backend']}",
            "driver": f"{adapter['vendor']} {adapter['driver']}",
            "largest buffer": f"{adapter['max_buffer_bytes'] / 2**20:,.0f} MiB",
            "largest binding": f"{adapter['max_binding_bytes'] / 2**20:,.0f} MiB",
            "buffers a shader": adapter["max_storage_buffers"],
            "workgroup memory": f"{adapter['max_workgroup_bytes'] // 2**10} KiB",
            "features": ", ".join(adapter["features"]) or "none",
        }
        for label, value in rows.items():
            print(f"  {label:18}{value}")

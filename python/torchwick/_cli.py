"""The `torchwick` command."""

import argparse
import sys
from importlib.metadata import version

import torch

from torchwick._extension import native


def _info(_: argparse.Namespace) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchwick", description="PyTorch on any GPU, through WebGPU.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="list adapters, with their limits and features").set_defaults(run=_info)
    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except RuntimeError as error:
        sys.exit(f"torchwick: {error}")

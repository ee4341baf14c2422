"""`torchwick info`."""

import argparse
from importlib.metadata import version

import torch

from torchwick import _device
from torchwick._extension import core, native


def _memory_of(index: int) -> str:
    try:
        free, total = _device.mem_get_info(index)
    except RuntimeError as error:
        return str(error)
    return f"{total / 2**20:,.0f} MiB, of which {free / 2**20:,.0f} are free"


def _kernels_of(index: int) -> dict[str, str]:
    try:
        kernels = native.describe_kernels(index)
    except RuntimeError as error:
        return {"cannot be opened": str(error)}
    return {
        "memory": _memory_of(index),
        "profile": kernels["profile"],
        "f16 conversion": "the GPU's own" if kernels["exact_halves"] else "safe variant",
        "division and exp": "the GPU's own" if kernels["ieee_math"] else "safe variant",
        "subgroups": f"{kernels['subgroup_size']} threads" if kernels["subgroup_size"] > 1 else "not used",
        "tensor cores": kernels["matrices"] or "not used",
        "8-bit products": "used" if kernels["rounds_activations"] and kernels["profile"] != "software" else "not used",
    }


def description() -> str:
    library, reason = core.library_choice()
    lines = [f"torchwick {version('torchwick')}, torch {torch.__version__}", f"library: {library}, because {reason}"]
    unnamed = dict(enumerate(core.device_adapters()))
    for position, adapter in enumerate(core.all_adapters()):
        same = (n for n, each in unnamed.items() if all(each[key] == adapter[key] for key in ("name", "backend")))
        index = next(same, None)
        if index is not None:
            adapter = unnamed.pop(index)
        lines.append(
            f"\nadapter {position} ({'not in use' if index is None else f'webgpu:{index}'}): {adapter['name']}"
        )
        rows = {
            "kind": f"{adapter['kind']}, through {adapter['backend']}",
            "driver": f"{adapter['vendor']} {adapter['driver']}",
            "largest buffer": f"{adapter['max_buffer_bytes'] / 2**20:,.0f} MiB",
            "largest binding": f"{adapter['max_binding_bytes'] / 2**20:,.0f} MiB",
            "buffers a shader": adapter["max_storage_buffers"],
            "workgroup memory": f"{adapter['max_workgroup_bytes'] // 2**10} KiB",
            "features": ", ".join(adapter["features"]) or "none",
            **({} if index is None else _kernels_of(index)),
        }
        lines += (f"  {label:18}{value}" for label, value in rows.items())
    return "\n".join(lines)


def info(_: argparse.Namespace) -> None:
    print(description())

"""Lets `torch.distributed` take device tensors. gloo knows only host memory, so they go through the CPU."""

import functools
import threading
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torchwick import _presence
from torchwick._patches.tools import around, patches

# The others only read their tensors. Each of these writes its first argument.
_WRITING = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_"),
    *("recv_", "recv_any_source_"),
)
_READING = ("send", "barrier", "monitored_barrier_")

_library = torch.library.Library("c10d", "IMPL")


def _through_the_cpu(name: str, *arguments: Any) -> Any:
    c10d = torch._C._distributed_c10d
    copies = tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments)
    result = getattr(torch.ops.c10d, name)(*copies)
    if name in _READING:
        return result

    gloo_work = c10d.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    outputs = tree_leaves(arguments[0])
    done: torch.futures.Future[Any] = torch.futures.Future()

    def copy_back() -> None:
        try:
            gloo_work.wait()
            for output, copy in zip(outputs, tree_leaves(copies[0]), strict=True):
                output.data.copy_(copy)
        except RuntimeError as error:
            done.set_exception(error)
        else:
            done.set_result(outputs)

    # Two ranks may each start to receive before either sends.
    if name == "recv_":
        threading.Thread(target=copy_back, daemon=True).start()
    else:
        copy_back()
        done.wait()
    # Only gloo's own work knows who sent.
    work = result if name == "recv_any_source_" else c10d._create_work_from_future(done).boxed()
    return (arguments[0], work) if isinstance(result, tuple) else work


@patches("torch.distributed.distributed_c10d")
def _run_collectives_through_the_cpu(_: Any) -> None:
    """torch's own kernels for a plug-in device would hand gloo its addresses."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in (*_WRITING, *_READING):
            _library.impl(name, functools.partial(_through_the_cpu, name), "PrivateUse1")


@patches("torch.distributed.distributed_c10d")
def _choose_gloo_for_the_device(c10d: Any) -> None:
    c10d.Backend.default_device_backend_map["webgpu"] = "gloo"

    @around(c10d.BackendConfig, "__init__")
    def serve_both_or_neither(original: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        original(config, *args, **kwargs)
        backends = config.device_backend_map
        if backends.get("webgpu") == "gloo":
            # Ranks meet under the first device's name.
            config.device_backend_map = {"cpu": backends["webgpu"], **backends}
        elif backends.get("cpu") == "gloo" and _presence.is_named():
            backends.setdefault("webgpu", backends["cpu"])


@patches("torch.distributed.checkpoint.filesystem")
def _save_checkpoints_beside_cuda(filesystem: Any) -> None:
    """This loader takes tensors to the CPU only from one kind of device, and some versions prefer CUDA."""

    @around(filesystem._OverlappingCpuLoader, "__init__")
    def initialize(original: Any, loader: Any, resolve: Any, *args: Any, **kwargs: Any) -> None:
        def on_cpu(item: Any) -> Any:
            tensor = resolve(item)
            return tensor.cpu() if tensor.device.type == "webgpu" else tensor

        original(loader, on_cpu, *args, **kwargs)

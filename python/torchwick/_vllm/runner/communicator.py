"""Collectives, staged through the host and gloo. A plan waits for each."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from torchwick._extension import native


def _through_host(exchange: Callable[[Tensor], Tensor], tensor: Tensor, dim: int, size: int) -> Tensor:
    sizes = list(tensor.shape)
    sizes[dim] = size
    result: Tensor = native.call_on_host(
        lambda given, wanted: wanted.copy_(exchange(given).to(wanted.dtype)), tensor, sizes
    )
    return result


class GlooCommunicator(DeviceCommunicatorBase):
    def _sum(self, tensor: Tensor) -> Tensor:
        total = tensor.float() if tensor.is_floating_point() else tensor
        dist.all_reduce(total, group=self.cpu_group)
        return total

    def all_reduce(self, input_: Tensor) -> Tensor:
        return _through_host(self._sum, input_, 0, len(input_))

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        size = input_.shape[dim] // self.world_size
        return _through_host(lambda own: self._sum(own).narrow(dim, self.rank_in_group * size, size), input_, dim, size)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        def gather(own: Tensor) -> Tensor:
            parts = [own.new_empty(own.shape) for _ in range(self.world_size)]
            dist.all_gather(parts, own.contiguous(), group=self.cpu_group)
            return torch.cat(parts, dim)

        return _through_host(gather, input_, dim, input_.shape[dim] * self.world_size)

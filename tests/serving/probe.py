"""What tests put into vLLM's workers."""

import os

import torch
from torchwick._extension import native
from torchwick._vllm.models.sharding import OwnPart
from torchwick._vllm.runner import cache_size
from torchwick._vllm.runner.worker import Worker


def weigh_and_finish(self, model, finish=OwnPart.finish):
    """Counts the weights that the loader has left, on the GPU or in host memory. A placeholder has no strides."""
    Probe.loaded = sum(each.numel() for each in [*model.parameters(), *self._parts.values()] if any(each.stride()))
    finish(self, model)


OwnPart.finish = weigh_and_finish


class WorkerWithUnequalMemory(Worker):
    def load_model(self, **options):
        cache_size.sequences = lambda *_: 3 + 4 * self.rank
        super().load_model(**options)


class Probe:
    """Reads a rank's counters."""

    loaded = 0

    def probe(self):
        blocks = [module for module in self.get_model().modules() if hasattr(module, "is_sequence_parallel")]
        keys = self._states[0].caches.values()
        return torch.webgpu.stats() | {
            "pid": os.getpid(),
            "memory": torch.webgpu.memory_allocated(),
            "weights": sum(parameter.numel() for parameter in self.get_model().parameters()),
            "loaded": self.loaded,
            "key_format": next((native.block_format(each.tensors[0]) for each in keys), None),
            "sequence_parallel": any(block.is_sequence_parallel for block in blocks),
        }

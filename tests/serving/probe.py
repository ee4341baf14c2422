"""What tests put into vLLM's workers."""

import os

import torch
from torchwick._extension import native
from torchwick._vllm.runner import cache_size
from torchwick._vllm.runner.worker import Worker


class WorkerWithUnequalRoom(Worker):
    def load_model(self, **options):
        cache_size.seats = lambda *_: 3 + 4 * self.rank
        super().load_model(**options)


class Probe:
    """Reads a rank's counters."""

    def probe(self):
        blocks = [module for module in self.get_model().modules() if hasattr(module, "is_sequence_parallel")]
        keys = self._models[0][1]._blocks.values()
        return torch.webgpu.stats() | {
            "pid": os.getpid(),
            "memory": torch.webgpu.memory_allocated(),
            "weights": sum(parameter.numel() for parameter in self.get_model().parameters()),
            "key_format": next((native.block_format(each.tensors[0]) for each in keys), None),
            "sequence_parallel": any(block.is_sequence_parallel for block in blocks),
        }

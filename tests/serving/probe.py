"""A worker extension, through which tests read a rank's counters."""

import os

import torch
from torchwick._extension import native


class Probe:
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

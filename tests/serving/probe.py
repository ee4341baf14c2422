"""A worker extension, through which tests read a rank's counters."""

import os

import torch


class Probe:
    def probe(self):
        blocks = [module for module in self.get_model().modules() if hasattr(module, "is_sequence_parallel")]
        return torch.webgpu.stats() | {
            "pid": os.getpid(),
            "memory": torch.webgpu.memory_allocated(),
            "weights": sum(parameter.numel() for parameter in self.get_model().parameters()),
            "sequence_parallel": any(block.is_sequence_parallel for block in blocks),
        }

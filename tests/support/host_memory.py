"""Finds the weights that lie in host memory."""

from torchwick._extension import native


def in_host(model):
    return {name for name, parameter in model.named_parameters() if native.is_in_host_memory(parameter)}

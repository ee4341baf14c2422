"""PyTorch on any GPU, through WebGPU. Importing this package registers the `webgpu` device."""

from torchwick import _registration

_registration.register()

from torchwick._compiler import webgpu_backend

__all__ = ["webgpu_backend"]

"""The import paths of scripts written for torch-webgpu."""

from torch_webgpu.compiler.webgpu_compiler import webgpu_backend

__all__ = ["webgpu_backend"]

"""Imports what an engine needs, in the fork server that `torchwick serve` starts its engines from."""

import importlib

from vllm.plugins import load_general_plugins

load_general_plugins()
for name in ("vllm.v1.engine.core", "torchwick._vllm.runner.worker"):
    importlib.import_module(name)

"""Imports what an engine needs, in the fork server that `torchwick serve` starts its engines from."""

from importlib import import_module

from _torchwick_startup.garbage import without_collecting

with without_collecting():
    import_module("torchwick._vllm")
    import_module("vllm.plugins").load_general_plugins()
    for name in ("vllm.v1.engine.core", "torchwick._vllm.runner.worker"):
        import_module(name)

"""`torchwick serve`: `vllm serve` on WebGPU, and on loopback unless told otherwise."""

import argparse
import os
import sys


def serve(options: argparse.Namespace) -> None:
    os.environ["TORCHWICK_VLLM"] = "1"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    from vllm.entrypoints.cli.main import main

    # Of two values for a flag, the later counts.
    sys.argv = ["vllm", "serve", options.model, "--host", "127.0.0.1", *options.flags]
    main()

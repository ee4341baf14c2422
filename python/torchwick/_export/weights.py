"""Stores weights end to end, as kernels read them, and cuts that stream into shards."""

from typing import Any

import torch

from torchwick._export.folder import DataFiles

# A page holds a few at once, and hashing and storing each copy it.
SHARD_BYTES = 8 * 2**20
# WebGPU uploads whole words.
_WORD = 4


def write_weights(weights: dict[str, Any], files: DataFiles) -> dict[str, Any]:
    """Returns their part of the manifest. The host holds one shard at a time."""
    table: dict[str, Any] = {}
    shards: list[dict[str, Any]] = []
    pending = bytearray()

    def write_shard() -> None:
        shards.append(files.write(f"weights-{len(shards):04}", ".bin", pending[:SHARD_BYTES]))
        del pending[:SHARD_BYTES]

    for name, memory in weights.items():
        offset = len(shards) * SHARD_BYTES + len(pending)
        table[name] = {"offset": offset, "bytes": len(memory.bytes), "blocks": memory.block_format}
        for piece in memory.bytes.split(SHARD_BYTES):
            words = bytearray(len(piece) + -len(piece) % _WORD)
            torch.frombuffer(words, dtype=torch.uint8)[: len(piece)] = piece.cpu()
            pending += words
            if len(pending) >= SHARD_BYTES:
                write_shard()
    if pending:
        write_shard()
    return {"weights": table, "shards": shards}

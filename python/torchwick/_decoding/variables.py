"""The memory that a session's plans share, and the records that the host gives them.

csrc/generate/inputs.h says what each field holds.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchwick._extension import core

LENGTH, ACCEPTED, TOKENS = core.SEQUENCE_COLUMNS


@dataclass(eq=False)
class Variables:
    """Each is bound as "@" and its name. A session has only those that it uses."""

    # A row for each sequence, and one for padding.
    sequences: Tensor
    # The sampler's stages change them in place.
    logits: Tensor | None = None
    kept_logits: Tensor | None = None
    tallies: Tensor | None = None
    tables: Tensor | None = None
    # A row for each of a batch's tokens, and one for padding: what logits are made from, and what a head reads.
    hidden: Tensor | None = None
    features: Tensor | None = None
    # What a head has left for its own next step.
    draft_features: Tensor | None = None
    # Only where a step past the end of all replies must leave the recurrent state alone.
    end_tokens: Tensor | None = None
    # The records of `timestamps.py`.
    timestamps: Tensor | None = None
    # Rings of (sequences, slots, ...), which hold a chunk of what is embedded of the prompts.
    embedded: dict[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(
        config: core.Config, device: torch.device, logit_rows: int, keeps_logits: bool, penalizes: bool
    ) -> "Variables":
        def made(is_used: bool, dtype: torch.dtype, *sizes: int) -> Any:
            """An upload or a plan writes any number that counts, but indices must be valid from the start."""
            if not is_used:
                return None
            if dtype is torch.int32:
                return torch.zeros(sizes, dtype=dtype, device="cpu").to(device)
            return torch.empty(sizes, dtype=dtype, device=device)

        rows, logits = config.sequences + 1, (torch.float32, logit_rows, config.vocabulary)
        return Variables(
            sequences=made(True, torch.int32, rows, config.sequence_width),
            logits=made(config.samples, *logits),
            kept_logits=made(config.samples and keeps_logits, *logits),
            tallies=made(config.samples and penalizes, torch.int16, rows, config.tally_width),
            tables=made(config.tables > 0, torch.int32, config.tables, rows, config.tables and config.table_width),
        )

    def by_name(self) -> dict[str, Tensor]:
        named = vars(self) | {f"embedded.{name}": tensor for name, tensor in self.embedded.items()}
        return {f"@{name}": tensor for name, tensor in named.items() if isinstance(tensor, Tensor)}


def own_rows(config: core.Config, sequences: Tensor, rows: SimpleNamespace) -> Tensor:
    """Those of a pass's sequences. In lockstep they are all there, in order, which spares a gather."""
    return sequences[: len(rows.sequence)] if config.is_lockstep else sequences[rows.sequence[:, 0]]


def _fields(records: Tensor, names: str) -> SimpleNamespace:
    """The last field of a pass's record has an offset for each axis, which goes first."""
    named = names.split()
    fields = {name: records[..., number] for number, name in enumerate(named)}
    if named[-1] == "offsets":
        fields["offsets"] = records[..., len(named) - 1 :].movedim(-1, 0)
    return SimpleNamespace(**fields)


def _records(words: Tensor, names: str, rows: int, width: int) -> tuple[SimpleNamespace, Tensor]:
    """Each field is (rows, width). Also returns the words that follow."""
    size = rows * width * (len(names.split()) - 1 + core.MOST_AXES)
    return _fields(words[:size].view(rows, width, -1), names), words[size:]


def header_of(words: Tensor) -> tuple[SimpleNamespace, Tensor]:
    size = len(core.HEADER_FIELDS.split())
    return _fields(words[None, :size], core.HEADER_FIELDS), words[size:]


def prefill_tokens(words: Tensor, rows: int, width: int) -> tuple[SimpleNamespace, Tensor]:
    return _records(words, core.PREFILL_FIELDS, rows, width)


def decode_rows(words: Tensor, rows: int) -> SimpleNamespace:
    return _records(words, core.DECODE_FIELDS, rows, 1)[0]


def choice_rows(words: Tensor, rows: int) -> SimpleNamespace:
    """Each field is a column."""
    records, fields, first = words.view(rows, 1, -1), dict[str, Tensor](), 0
    for names, dtype in zip(core.CHOICE_FIELDS, (torch.int64, torch.int32, torch.float32), strict=True):
        end = first + len(names.split()) * dtype.itemsize // 4
        fields |= vars(_fields(records.view(dtype)[..., first * 4 // dtype.itemsize :], names))
        first = end
    return SimpleNamespace(**fields)

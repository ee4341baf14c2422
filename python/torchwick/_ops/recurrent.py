"""The shapes of the fused cells' results. torch knows none for GRU's, and its own for LSTM's needs biases."""

import warnings
from typing import Any

import torch
from torch import Tensor


def _gates(state: Tensor, *counts: int) -> list[Tensor]:
    return [state.new_empty(state.shape[0], count * state.shape[1]) for count in counts]


def _lstm_cell(_from_input: Tensor, _from_hidden: Tensor, cell: Tensor, *_biases: Any) -> Any:
    return tuple(_gates(cell, 1, 1, 4))


def _gru_cell(_from_input: Tensor, _from_hidden: Tensor, hidden: Tensor, *_biases: Any) -> Any:
    return tuple(_gates(hidden, 1, 5))


def _gru_cell_backward(gradient: Tensor, _saved: Tensor, has_bias: bool) -> Any:
    biases = (gradient.new_empty(3 * gradient.shape[1]) if has_bias else None for _ in range(2))
    return *_gates(gradient, 3, 3, 1), *biases


def register() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for shapes in (_lstm_cell, _gru_cell, _gru_cell_backward):
            torch.library.register_fake(f"aten::_thnn_fused{shapes.__name__}", shapes, allow_override=True)

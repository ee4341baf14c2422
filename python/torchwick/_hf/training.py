"""Adds the device to those that transformers' `Trainer` picks from."""

import functools
from typing import Any

import torch
from transformers import TrainingArguments, training_args


@functools.cache
def enable_trainer() -> None:
    choose = vars(TrainingArguments)["_setup_devices"]
    choose_from_fixed_list = choose.func

    def choose_webgpu(arguments: Any) -> Any:
        device = choose_from_fixed_list(arguments)
        if not arguments.use_cpu:
            device = arguments.distributed_state.device = torch.device(
                "webgpu", torch.accelerator.current_device_index()
            )
            arguments._n_gpu = 1
        return device

    choose.func = choose_webgpu
    vars(training_args)["is_torch_bf16_gpu_available"] = lambda: True

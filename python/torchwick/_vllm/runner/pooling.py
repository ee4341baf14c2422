"""Carries out the steps of a model that embeds or scores texts. vLLM's own poolers turn hidden states into results."""

from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from torchwick._extension import native
from torchwick._vllm.plugin import failures
from torchwick._vllm.runner.reader import Reader

# Those for each token need more of the runner.
_TASKS = {"embed", "classify"}


def pooler_of(config: Any, module: Any) -> Any:
    """transformers' models have none."""
    with set_current_vllm_config(config):
        return getattr(module, "pooler", None) or DispatchPooler.for_embedding(config.model_config.pooler_config)


def tasks_of(pooler: Any) -> tuple[str, ...]:
    if not (tasks := pooler.get_supported_tasks() & _TASKS):
        raise ValueError(f"pooling for {', '.join(sorted(pooler.get_supported_tasks()))} is not supported on WebGPU")
    return tuple(sorted(tasks))


class PoolingRunner:
    def __init__(self, reader: Reader, pooler: Any) -> None:
        self._reader, self._pooler = reader, pooler
        self._states: dict[int, Any] = {}
        reader.requests.listeners.append(self._states.pop)

    def execute(self, scheduled: Any) -> Any:
        step, requests = self._reader.take(scheduled, {}), self._reader.requests
        for new in scheduled.scheduled_new_reqs:
            self._pooler.get_pooling_updates(new.pooling_params.task).apply(new.pooling_params)
            self._states[requests.seats[new.req_id]] = PoolingStates()
        if not step.names:
            return None
        self._reader.read(step)

        spans, seats = step.spans, step.spans.seats.tolist()
        lengths, params = requests.known[seats], [requests.details[seat].pooling_params for seat in seats]
        tokens = torch.from_numpy(requests.tokens[seats, : lengths.max()]).long()
        metadata = PoolingMetadata(torch.from_numpy(lengths), None, tokens, params, [*map(self._states.get, seats)])
        hidden = self._reader.forward.hidden[: spans.counts.sum()]
        metadata.build_pooling_cursor(spans.counts, torch.from_numpy(spans.ends), hidden.device)
        pairs = zip(self._pooler(hidden, metadata), step.is_answered & ~step.lacks_picture, strict=True)
        pooled = [each if is_done else None for each, is_done in pairs]
        on_host = iter(native.download_all([each for each in pooled if each is not None]))
        results = [None if each is None else next(on_host).clone() for each in pooled]
        output = failures.Output(step.names, [[] for _ in seats], pooler_output=results)
        failures.mark(output, step.names, step.lacks_picture, failures.PICTURE_TOO_LARGE)
        return output

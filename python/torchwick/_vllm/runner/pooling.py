"""Carries out the steps of a model that embeds or scores texts. vLLM's own poolers turn hidden states into results."""

from typing import Any

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from torchwick._extension import core, native
from torchwick._vllm.plugin import failures
from torchwick._vllm.runner.requests import Requests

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
    def __init__(self, session: core.Session, requests: Requests, hidden: Any, pooler: Any) -> None:
        self._session, self._requests, self._hidden, self._pooler = session, requests, hidden, pooler

    def execute(self, step: Any) -> Any:
        self._requests.update(step)
        for new in step.scheduled_new_reqs:
            self._pooler.get_pooling_updates(new.pooling_params.task).apply(new.pooling_params)
            self._requests.running[new.req_id].kept = PoolingStates()
        if not step.num_scheduled_tokens:
            return None
        batch, work = self._requests.batch_for(step)
        self._session.forward(*work)

        starts, counts, _ = np.array(self._session.spans()).T
        texts = [torch.tensor(each.details.prefill_token_ids) for each in batch]
        lengths, ends = torch.tensor([len(each) for each in texts]), torch.from_numpy(starts + counts)
        tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        params, states = [each.details.pooling_params for each in batch], [each.kept for each in batch]
        metadata, hidden = PoolingMetadata(lengths, None, tokens, params, states), self._hidden[: counts.sum()]
        metadata.build_pooling_cursor(counts, ends, hidden.device)
        pairs = zip(self._pooler(hidden, metadata), ends >= lengths, strict=True)
        pooled = [each if is_done else None for each, is_done in pairs]
        on_host = iter(native.download_all([each for each in pooled if each is not None]))
        results = [None if each is None else next(on_host).clone() for each in pooled]
        output = failures.Output(list(step.num_scheduled_tokens), [[] for _ in batch], pooler_output=results)
        failures.mark(output, self._requests.failures)
        return output

"""These run apart from the other tests, since importing vLLM changes torch's settings."""

import contextlib
import gc
import os

import pytest

# Without the first three, vLLM probes a public address, listens on every interface and reports usage.
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
os.environ.update(TORCHWICK_VLLM="1", TORCHWICK_STRICT="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    def save(model):
        model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
        return str(folder)

    return save


@pytest.fixture(scope="session")
def engine(saved):
    """Starts vLLM in this process, with limits small enough that prompts are cut into chunks.

    It takes a model, or the path or the name of one.
    """
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    @contextlib.contextmanager
    def start(model, **options):
        limits = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 16}
        with contextlib.ExitStack() as stack:
            # A start that is refused leaves its process groups behind too.
            stack.callback(gc.collect)
            stack.callback(cleanup_dist_env_and_memory)
            is_stored = isinstance(model, (str, os.PathLike))
            source, dtype = (str(model), "float32") if is_stored else (saved(model), model.dtype)
            llm = vllm.LLM(source, **{"skip_tokenizer_init": True, "dtype": dtype, **limits, **options})
            stack.callback(llm.llm_engine.engine_core.shutdown)
            yield llm

    return start


@pytest.fixture
def proposals(monkeypatch):
    """Collects each text for which there are drafts, with those drafts."""
    from torchwick._vllm.runner import Runner

    found, take = [], Runner.take_drafts

    def note(runner):
        drafts, requests, latest = take(runner), runner._requests, runner._latest.tokens.flatten().tolist()
        for name in drafts.req_ids:
            if tokens := [each if each >= 0 else latest[-1 - each] for each in runner._proposed[name]]:
                found.append((requests.text(requests.seats[name]).tolist(), tokens))
        return drafts

    monkeypatch.setattr(Runner, "take_drafts", note)
    return found

"""These run apart from the other tests, since importing vLLM changes torch's settings."""

import contextlib
import gc
import os

import pytest

# Without the first three, vLLM probes a public address, listens on every interface and reports usage.
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
os.environ.update(TORCHWICK_VLLM="1", TORCHWICK_STRICT="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist loadgroup`, tests that share an engine or a server stay in one process."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("shared" if "shared_server" in item.fixturenames else item.path.stem))


@pytest.fixture(scope="session")
def hybrid_folder(tmp_path_factory):
    """A tiny Qwen3.5 that sees pictures."""
    from tests.support.chats import saved_with_processor

    return saved_with_processor(tmp_path_factory.mktemp("hybrid"), "qwen3.5")


@pytest.fixture(scope="session")
def shared_server(hybrid_folder):
    """Its cache holds 208 tokens, so that requests are preempted."""
    from tests.serving.requests_to import TINY_LIMITS, serve

    limits = ["--max-num-seqs", 8, "--max-num-batched-tokens", 32, "--num-gpu-blocks-override", 14]
    with serve(str(hybrid_folder), *TINY_LIMITS, *limits, "--reasoning-parser", "") as server:
        yield server.wait()
        server.process.terminate()
        assert server.process.wait(120) == 0, "a server that is told to stop has not failed"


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
    import vllm.plugins
    from torchwick._hf import drafts
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.model_executor.models import registry

    # To keep CUDA closed, vLLM would start a process and import everything again for each class that is new to it.
    patches = pytest.MonkeyPatch()
    patches.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
    # These engines are small, and their steps should take both ways.
    patches.setattr("torchwick._vllm.runner.generation.FEWEST_IN_BACKGROUND", 2)
    # Each engine collects garbage several times, which takes seconds if it goes through all that has been imported.
    vllm.plugins.load_general_plugins()
    gc.freeze()
    for name in ("freeze", "unfreeze"):
        patches.setattr(gc, name, lambda: None)

    @contextlib.contextmanager
    def start(model, adapts=False, **options):
        """Unless it `adapts`, each round has the most drafts, or the machine's speed would decide what is tested."""
        limits = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 16}
        with contextlib.ExitStack() as stack:
            # A start that is refused leaves its process groups behind too.
            stack.callback(gc.collect)
            stack.callback(cleanup_dist_env_and_memory)
            stack.enter_context(contextlib.nullcontext() if adapts else drafts.always_the_most())
            is_stored = isinstance(model, (str, os.PathLike))
            source, dtype = (str(model), "float32") if is_stored else (saved(model), model.dtype)
            llm = vllm.LLM(source, **{"skip_tokenizer_init": True, "dtype": dtype, **limits, **options})
            stack.callback(llm.llm_engine.engine_core.shutdown)
            yield llm

    yield start
    patches.undo()


@pytest.fixture
def proposals(monkeypatch):
    """Collects each text for which there are drafts, with those drafts. Asking for them waits for each step."""
    from torchwick._vllm.runner.generation import Runner

    found, sample = [], Runner.sample

    def note(runner, grammars):
        output = sample(runner, grammars)
        for sequence in (each.sequence for each in runner._batch):
            if drafts := runner._session.drafts(sequence):
                found.append((runner._session.text(sequence), drafts))
        return output

    monkeypatch.setattr(Runner, "sample", note)
    return found

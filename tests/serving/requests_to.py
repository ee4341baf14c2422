"""Prompts, and ways to put them to transformers, an engine and a server."""

import base64
import collections
import contextlib
import copy
import io
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import psutil
import requests
import torch
import torchwick
import vllm

from tests.support.helpers import DEVICE, assert_same, stat


def prompts(*lengths):
    return [random.Random(length).choices(range(1, 211), k=length) for length in lengths]


PROMPTS = prompts(1, 7, 17, 50)


def greedy(model, given, count=10, **options):
    return [
        model.generate(torch.tensor([prompt]), max_new_tokens=count, **options)[0, len(prompt) :].tolist()
        for prompt in given
    ]


def ask(llm, given, **options):
    params = vllm.SamplingParams(**{"temperature": 0, "max_tokens": 10, **options})
    return llm.generate([{"prompt_token_ids": prompt} for prompt in given], params, use_tqdm=False)


def answers(llm, given, **options):
    return [list(choice.token_ids) for result in ask(llm, given, **options) for choice in result.outputs]


def prompt_logprobs(llm, prompt):
    (result,) = ask(llm, [prompt], prompt_logprobs=0, max_tokens=1)
    pairs = zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
    return torch.tensor([each[token].logprob for each, token in pairs])


def expected_logprobs(model, prompt):
    logprobs = model(torch.tensor([prompt])).logits[0, :-1].detach().float().log_softmax(-1)
    return logprobs[range(len(prompt) - 1), prompt[1:]]


def check_against(llm, model, given=PROMPTS):
    """Tokens and log probabilities, from plans that were all made at start-up."""
    torch.webgpu.reset_stats()
    assert answers(llm, given) == greedy(model, given)
    assert_same(prompt_logprobs(llm, given[-1]), expected_logprobs(model, given[-1]), 1e-4)
    assert stat("dispatches") > 0
    assert stat("shaders_compiled") == stat("plans_compiled") == stat("cpu_fallbacks") == 0


def metric(llm, name):
    return next(each.value for each in llm.get_metrics() if each.name == f"vllm:{name}")


@contextlib.contextmanager
def passes_of(llm, kind):
    """Gets how often the plans of a kind ran meanwhile, by their rows and widths."""
    (instance,), counts = llm.collective_rpc(lambda worker: worker._plans.instances[0]), collections.Counter()
    before = collections.Counter(instance.runs())
    yield counts
    for name, count in (collections.Counter(instance.runs()) - before).items():
        if shape := re.match(rf"{kind}-(\d+)x(\d+)-", name):
            counts[int(shape[1]), int(shape[2])] += count


def counted_step(generate):
    """What one more token adds to the counters."""
    counts = []
    for count in (3, 4):
        torch.webgpu.reset_stats()
        generate(count)
        counts.append(torch.webgpu.stats())
    return {key: counts[1][key] - counts[0][key] for key in counts[0]}


def check_step_against_fast_path(engine, model, **options):
    """A served step has one readback, and about the dispatches of one of `generate()`."""
    with engine(model, max_num_batched_tokens=8, **options) as llm:
        served = counted_step(lambda count: ask(llm, PROMPTS[1:2], max_tokens=count))
    fast = torchwick.optimize(copy.deepcopy(model))
    own = counted_step(lambda count: fast.generate(torch.tensor(PROMPTS[1:2], device=DEVICE), max_new_tokens=count))
    assert served["readbacks"] == 1
    assert 0 < served["dispatches"] <= 1.15 * own["dispatches"]


def data_url(picture):
    picture.save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, process, port, log):
        self.process, self.log = process, log
        self.address = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.address}/v1", api_key="none", max_retries=0, timeout=300)
        self.anthropic = anthropic.Anthropic(base_url=self.address, api_key="none", max_retries=0, timeout=300)

    def wait(self):
        for _ in range(1200):
            assert self.process.poll() is None, self.log.read_text()[-6000:]
            with contextlib.suppress(openai.APIConnectionError):
                self.model = self.client.models.list().data[0].id
                return self
            time.sleep(0.5)
        raise TimeoutError(self.log.read_text()[-6000:])

    def complete(self, prompt, count=10, **options):
        options = {"temperature": 0, "extra_body": {"return_token_ids": True}, **options}
        return self.client.completions.create(model=self.model, prompt=prompt, max_tokens=count, **options)

    def chat(self, messages, count=12, **options):
        options = {"temperature": 0, "max_tokens": count, **options}
        options["extra_body"] = {"return_token_ids": True, **options.get("extra_body", {})}
        return self.client.chat.completions.create(model=self.model, messages=messages, **options)

    def answers(self, given, count=10):
        with ThreadPoolExecutor(len(given)) as clients:
            return list(clients.map(lambda prompt: self.complete(prompt, count).choices[0].token_ids, given))

    def ranks(self):
        """What probe.py reports of each."""
        return requests.post(f"{self.address}/collective_rpc", json={"method": "probe"}, timeout=300).json()["results"]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def metric(self, name):
        lines = requests.get(f"{self.address}/metrics", timeout=300).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def outliving(processes, seconds=60):
    """An orphan that has ended stays a zombie where nothing reaps it, as in a container."""

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (alive := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return alive


MAINS = {"torchwick": "_torchwick_startup.command", "vllm": "vllm.entrypoints.cli.main"}


@contextlib.contextmanager
def serve(model, *flags, program="torchwick", start_method="fork"):
    """An engine that is forked saves importing everything twice. Without a `start_method`, the command chooses."""
    port = free_port()
    command = [sys.executable, "-c", f"from {MAINS[program]} import main; main()", "serve", model, *map(str, flags)]
    if "--headless" not in flags:
        command += ["--port", str(port)]
    if program == "vllm":
        command += ["--host", "127.0.0.1"]
    command += ["--worker-extension-cls", "tests.serving.probe.Probe"]
    settings = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    inherited = {name: value for name, value in os.environ.items() if name != "VLLM_WORKER_MULTIPROC_METHOD"}
    settings |= {"VLLM_WORKER_MULTIPROC_METHOD": start_method} if start_method else {}
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen(command, env=inherited | settings, stdout=log, stderr=log, start_new_session=True)
        try:
            yield Server(process, port, Path(log.name))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


TINY_LIMITS = ["--dtype", "float32", "--max-model-len", 128, "--max-num-batched-tokens", 16, "--block-size", 16]
TINY = ["--skip-tokenizer-init", *TINY_LIMITS]

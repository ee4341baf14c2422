"""Prints the processor time that the vLLM runner's thread spends on a decode step. Waiting for the GPU is left out."""

import argparse
import os
import statistics
import tempfile
import time

from models import SHAPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    options = parser.parse_args()
    os.environ.update(TORCHWICK_VLLM="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        config = SHAPES[options.shape]
        config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
        config.save_pretrained(folder)
        llm = vllm.LLM(folder, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True)
    (worker,) = llm.collective_rpc(lambda worker: worker)
    execute, sample, starts, times = worker.execute_model, worker.sample_tokens, [], []
    worker.execute_model = lambda step: starts.append(time.thread_time()) or execute(step)
    worker.sample_tokens = lambda grammars: (sample(grammars), times.append(time.thread_time() - starts[-1]))[0]
    for batch in (1, 32):
        times.clear()
        llm.generate([{"prompt_token_ids": [1]}] * batch, vllm.SamplingParams(temperature=0), use_tqdm=False)
        print(f"batch {batch}: {1000 * statistics.median(times):.2f} ms")


if __name__ == "__main__":
    main()

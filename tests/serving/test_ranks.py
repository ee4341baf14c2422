"""Real processes on loopback, against transformers on the CPU."""

import functools
import os
import signal

import openai
import pytest
import requests
import torch
import torchwick

from tests.serving.requests_to import PROMPTS, TINY, free_port, greedy, outliving, prompts, serve
from tests.support.checkpoints_on_disk import saved_as_gguf
from tests.support.experts import mixture
from tests.support.families import ROPE_OF_IMAGES, text_model
from tests.support.mtp_heads import add_to_checkpoint, checkpoint_tensors, with_head

FEW = [*TINY, "--max-num-seqs", 8]


def check(server, model, ranks):
    before = server.wait().ranks()
    for given in (PROMPTS, prompts(3)):
        assert server.answers(given) == greedy(model, given)
    after = server.ranks()
    assert len({rank["pid"] for rank in after}) == ranks
    for was, now in zip(before, after, strict=True):
        assert now["dispatches"] > was["dispatches"]
        assert (now["shaders_compiled"], now["plans_compiled"]) == (was["shaders_compiled"], was["plans_compiled"])
        assert max(now["weights"], now["loaded"]) < 0.85 * model.num_parameters()
    return after


def test_tensor_parallel_adds_a_shared_expert_once_and_ends_when_a_rank_dies(saved):
    model = mixture("qwen2-sparse-step")
    with serve(saved(model), *FEW, "--tensor-parallel-size", 2, program="vllm") as server:
        ranks, others = check(server, model, 2), server.descendants()
        assert requests.get(f"{server.address}/health", headers={"Host": "rebound.example"}).status_code == 403
        os.kill(ranks[1]["pid"], signal.SIGKILL)
        with pytest.raises((openai.InternalServerError, openai.APIConnectionError)) as caught:
            server.complete(PROMPTS[1])
        assert not isinstance(caught.value, openai.APITimeoutError)
        assert server.process.wait(120) == 1
        assert "died unexpectedly" in server.log.read_text()
        assert not outliving(others)


@pytest.mark.slow
def test_pipeline_parallel_over_two_nodes(saved):
    model = mixture("qwen3", num_hidden_layers=4)
    shared = [saved(model), *FEW, "--pipeline-parallel-size", 2, "--nnodes", 2]
    shared += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    node = functools.partial(serve, *shared, "--node-rank", program="vllm", start_method="spawn")
    with node(1, "--headless") as second, node(0) as server:
        check(server, model, 2)
        others = server.descendants() + second.descendants()
        server.process.kill()
        assert second.process.wait(120) == 1
        assert not outliving(others)


@pytest.mark.slow
def test_several_api_servers_and_their_engines_end_when_the_command_is_killed(saved):
    layout = ["--data-parallel-size", 2, "--data-parallel-rpc-port", free_port()]
    with serve(saved(mixture("qwen3")), *TINY, "--max-num-seqs", 1, *layout) as server:
        others = server.wait().descendants()
        assert len(others) >= 5
        server.process.kill()
        assert not outliving(others)


@pytest.mark.slow
def test_expert_parallel_with_an_odd_number_of_experts(saved):
    model = mixture("qwen3", num_experts=7)
    with serve(saved(model), *FEW, "--tensor-parallel-size", 2, "--enable-expert-parallel") as server:
        check(server, model, 2)


@pytest.mark.slow
def test_four_ranks_turn_sequence_parallel_on(saved):
    model = mixture("qwen3")
    layout = ["--tensor-parallel-size", 2, "--data-parallel-size", 2, "--enable-expert-parallel"]
    with serve(saved(model), *FEW, *layout, "--api-server-count", 1, "--data-parallel-rpc-port", free_port()) as server:
        assert all(rank["sequence_parallel"] for rank in check(server, model, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        ["--tensor-parallel-size", 2, "--enable-expert-parallel"],
        ["--pipeline-parallel-size", 2],
        ["--tensor-parallel-size", 2, "--pipeline-parallel-size", 2],
    ],
    ids=["experts", "pipeline", "both"],
)
def test_a_hybrid(saved, layout):
    kinds = ["linear_attention", "full_attention"] * 2
    model = text_model("qwen3.5-moe", num_hidden_layers=4, layer_types=kinds, num_experts=5, num_key_value_heads=1)
    with serve(saved(model), *TINY, "--max-num-seqs", 3, *layout) as server:
        check(server, model, 4 if layout.count(2) == 2 else 2)
        assert server.answers(PROMPTS[3:]) == greedy(model, PROMPTS[3:])
        assert server.metric("prefix_cache_hits_total") == 32


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_ranks_with_room_for_different_counts_of_recurrent_states(saved, layout):
    model = text_model("qwen3.5", num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2)
    flags = ["--max-num-seqs", 8, "--worker-cls", "tests.serving.probe.WorkerWithUnequalMemory", layout, 2]
    with serve(saved(model), *TINY, *flags) as server:
        given = prompts(2, 3, 4, 5, 6, 7, 8)
        assert [each.token_ids for each in server.wait().complete(given).choices] == greedy(model, given)


@pytest.mark.slow
def test_tensor_parallel_cuts_a_gguf_files_blocks(tmp_path):
    model = text_model("qwen3.5-moe", vocab_size=258, linear_value_head_dim=32)
    path = saved_as_gguf(tmp_path / "model.gguf", model, kind="Q8_0")
    with serve(str(path), *TINY, "--max-num-seqs", 2, "--tensor-parallel-size", 2) as server:
        model.load_state_dict(
            {name: each.cpu() for name, each in torchwick.load(path, torch.float32).state_dict().items()}
        )
        check(server, model, 2)


@pytest.mark.slow
def test_tensor_parallel_with_a_head_and_a_cache_of_8_bits(tmp_path):
    model, head = with_head(
        "qwen3.5-moe", head_dim=32, rope_parameters=ROPE_OF_IMAGES | {"partial_rotary_factor": 0.25}
    )
    model.save_pretrained(tmp_path)
    flags = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}', "--cache-dtype", "q8_0"]
    folder = str(add_to_checkpoint(tmp_path, checkpoint_tensors(head)))
    with serve(folder, *TINY, "--max-num-seqs", 2, "--tensor-parallel-size", 2, *flags) as server:
        check(server, model, 2)
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0
        assert {rank["key_format"] for rank in server.ranks()} == {"Q8_0"}

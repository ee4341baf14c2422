"""Models that are larger than the GPU's memory."""

import copy
import gc
import re
from types import SimpleNamespace

import psutil
import pytest
import torch
import torchwick
from torchwick._weights import quantized

from tests.support.checkpoints_on_disk import saved, saved_as_gguf
from tests.support.children import in_small_buffers
from tests.support.families import EXPERTS, text_model
from tests.support.gguf_files import PROMPT, compare
from tests.support.helpers import DEVICE, assert_same, stat, tiny_model
from tests.support.host_memory import in_host
from tests.support.kernel_choice import gpu_profile
from tests.support.packed import as_fp8, repacked

SIZES = {"vocab_size": 258, "intermediate_size": 96}


def mixture():
    return tiny_model("Qwen3Moe", **SIZES | EXPERTS | {"num_experts": 16, "norm_topk_prob": True})


def loader_of(way, original, folder):
    if way == "optimize":
        return lambda **options: torchwick.optimize(copy.deepcopy(original), **options)
    if way == "move":
        return lambda **options: torchwick.optimize(
            torchwick.optimize(copy.deepcopy(original), quantize="q8_0"), **options
        )
    if way == "gguf":
        source = saved_as_gguf(folder / "a.gguf", original, kind="Q4_0")
    elif way == "fp8":
        source = repacked(folder, original, {"quant_method": "fp8", "weight_block_size": [32, 32]}, as_fp8(32))
    else:
        source = saved(folder, original)
    if way == "pickle":
        (source / "model.safetensors").unlink()
        torch.save(original.state_dict(), source / "pytorch_model.bin")
    quantize = "q8_0" if way == "quantize" else None
    return lambda **options: torchwick.load(source, torch.float32, quantize=quantize, **options)


@pytest.mark.parametrize("way", ["safetensors", "quantize", "pickle", "fp8", "gguf", "optimize", "move"])
@pytest.mark.slow_except("safetensors", "quantize", "gguf", "optimize", "move")
def test_embeddings_and_then_experts_go_to_the_host_and_change_nothing(way, tmp_path, capsys):
    # Earlier tests' models must not be freed while this one counts.
    gc.collect()
    reference, start = mixture(), torch.webgpu.memory_allocated()
    load = loader_of(way, reference, tmp_path)
    whole = load()
    most = (torch.webgpu.memory_allocated() - start) * 6 // 10
    assert not in_host(whole)
    assert "host memory" not in capsys.readouterr().err

    start = torch.webgpu.memory_allocated()
    model = load(max_memory=most)
    assert most // 2 < torch.webgpu.memory_allocated() - start <= most
    assert {name for name in in_host(model) if ".experts." not in name} == {"model.embed_tokens.weight"}
    assert len(re.findall(r"go on the GPU.* of embeddings, .* of experts\n", capsys.readouterr().err)) == 1
    assert_same(list(model.state_dict().values()), [each.cpu() for each in whole.state_dict().values()], 0)
    reference.load_state_dict(model.state_dict())
    compare(model, reference)
    torch.webgpu.reset_stats()
    model.generate(PROMPT.to(DEVICE), max_new_tokens=20)
    assert stat("bytes_uploaded") < 2000
    assert in_host(torchwick.optimize(model)) == in_host(model)


@pytest.mark.parametrize("way", ["safetensors", "optimize"])
def test_every_matrix_may_go_with_turned_experts_and_a_tied_embedding(way, tmp_path):
    reference = text_model("gpt-oss")
    reference.config.tie_word_embeddings = True
    reference.tie_weights()
    model = loader_of(way, reference, tmp_path)(max_memory="1KiB")
    assert in_host(model) == {name for name, each in model.named_parameters() if each.dim() > 1}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    compare(model, reference)


@pytest.mark.usefixtures("gpu_kernels")
def test_a_long_prompt_reads_copies_of_one_host_matrix_at_a_time():
    reference, prompt = mixture(), torch.randint(1, 211, (1, 130))
    expected = reference.generate(prompt, max_new_tokens=3)
    model = torchwick.optimize(copy.deepcopy(reference), max_memory=0)
    assert_same(model.generate(prompt.to(DEVICE), max_new_tokens=3), expected)

    weight, x = torch.randn(2048, 1024), torch.randn(40, 1024)
    far, there = quantized.place(weight, None, torch.float32, in_host=True), x.to(DEVICE)
    torch.webgpu.reset_peak_memory_stats()
    start = torch.webgpu.memory_allocated()
    assert_same(there @ far.T, x @ weight.T, 1e-3)
    is_copied = torch.webgpu.max_memory_allocated() - start >= weight.nbytes
    assert is_copied == (gpu_profile() != "integrated")
    assert torch.webgpu.memory_allocated() == start


def test_a_model_larger_than_the_limit_just_runs_even_in_segments(tmp_path):
    in_small_buffers(
        f"""
        import torch, torchwick
        from tests.support.helpers import assert_same, tiny_model
        model = tiny_model("Qwen3", vocab_size=17000)
        model.save_pretrained({str(tmp_path)!r})
        assert sum(each.nbytes for each in model.parameters()) > 2 * torch.webgpu.mem_get_info()[1]
        prompt = torch.tensor([[16999, 1, 3840, 3839, 9000]])
        expected = model.generate(prompt, max_new_tokens=6)
        for each in (torchwick.load({str(tmp_path)!r}), torchwick.optimize(model)):
            assert_same(each.generate(prompt.to("webgpu"), max_new_tokens=6), expected)
        """,
        TORCHWICK_MEMORY_LIMIT=str(2**22),
    )


def test_too_little_host_memory_and_bad_sizes_are_refused_before_loading(tmp_path, monkeypatch):
    folder = saved(tmp_path, mixture())
    for size in ("lots", "8 GiB of it", -1, 1.5, "-3GiB"):
        with pytest.raises(ValueError, match="max_memory takes"):
            torchwick.load(folder, max_memory=size)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(torch.OutOfMemoryError, match=r"host memory, of which 0\.0 MiB are free"):
        torchwick.load(folder, max_memory=0)
    assert stat("bytes_uploaded") == 0


def test_the_command_line(command, tmp_path):
    arguments = "generate", saved(tmp_path, mixture()), "Hi", "--max-new-tokens", 5
    whole, spilled = command(*arguments), command(*arguments, "--max-memory", "500KB")
    assert spilled.out == whole.out
    assert "into host memory" in spilled.err
    assert re.search(r"memory +[\d,]+ MiB, of which [\d,]+ are free", command("info").out)

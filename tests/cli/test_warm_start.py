"""Starts from the cache of plans, which must give a cold start's tokens without loading the model."""

import os
import shutil
import zipfile

import gguf
import pytest
import torch
import torchwick
from _torchwick_startup import plan_cache
from gguf_files import add_byte_level_tokenizer, random_blocks, write_gguf
from torchwick._cli.loaded import LoadedModel

from tests.support.chats import THINKING, drawn, replies_in, saved_with_processor, speaking_ascii
from tests.support.checkpoints_on_disk import TEMPLATE, byte_tokenizer, saved
from tests.support.families import TEXT, text_model
from tests.support.gguf_models import MODELS, model_named, tokenizer  # noqa: F401 - a fixture.
from tests.support.gptq import GPTQ, gptq, written
from tests.support.helpers import run_python, small_sizes, stat, tiny_model
from tests.support.hub import files_in, hub  # noqa: F401 - a fixture.
from tests.support.llama_tools import needs_llama_cpp, run
from tests.support.mtp_heads import add_to_checkpoint, checkpoint_tensors, with_head
from tests.support.packed import as_fp8, repacked, saved_in_mxfp4
from tests.support.sparse_models import NEWER, sparse_model

SHORT = "--max-new-tokens", 12
MAIN = "from _torchwick_startup.command import main; main()"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWICK_PLAN_CACHE", str(tmp_path / "plans"))
    return tmp_path / "plans"


@pytest.fixture
def start(command, monkeypatch):
    """Runs a command, and checks whether torch has loaded the model."""
    loads, load = [], LoadedModel.load
    monkeypatch.setattr(LoadedModel, "load", lambda model: loads.append(1) or load(model))

    def run(way, *arguments, **options):
        loads.clear()
        output = command(*arguments, **options)
        assert "no quicker" not in output.err
        assert ("cold" if loads else "warm") == way
        return output

    return run


@pytest.fixture
def twice(start):
    def run(*arguments, **options):
        cold, before = start("cold", *arguments, **options), stat("dispatches")
        warm = start("warm", *arguments, **options)
        assert warm.out == cold.out
        assert stat("dispatches") > before
        return warm

    return run


def llama(folder, **options):
    return saved(folder, speaking_ascii(tiny_model("Llama", vocab_size=256, max_position_embeddings=4096)), **options)


def test_a_warm_start_imports_neither_torch_nor_transformers(command, tmp_path, cache):
    arguments = ["generate", str(llama(tmp_path / "a model", max_shard_size="100KB")), "A secret", *map(str, SHORT)]
    cold = command(*arguments)
    warm = run_python(f"import sys; sys.modules.update(torch=None, transformers=None); {MAIN}", *arguments)
    assert (warm.returncode, warm.stdout) == (0, cold.out), warm.stderr
    (entry,) = (each.read_bytes() for each in cache.glob("*.zip"))
    assert b"secret" not in entry
    assert not any(each.read_bytes()[-512:] in entry for each in (tmp_path / "a model").glob("*.safetensors"))


def test_one_cold_start_serves_every_length_and_sampling_flag(command, start, tmp_path, monkeypatch):
    folder = llama(tmp_path / "model")
    start("cold", "generate", folder, "Hi", "--max-new-tokens", 1)
    for length, *flags in [
        (1, "--raw", "--temperature", 0.7, "--top-k", 0),
        (30, "--top-k", 5, "--repetition-penalty", 1.3),
        (100, "--top-k", 100, "--min-p", 0.1),
        (505, "--top-p", 0.8, "--top-k", 0),
        (1100, "--system", "Be kind"),
    ]:
        arguments = "generate", folder, ("Once upon a time " * 70)[:length], *flags, "--seed", 3, *SHORT
        with monkeypatch.context() as patch:
            patch.setenv("TORCHWICK_PLAN_CACHE", "0")
            expected = command(*arguments).out
        assert start("warm", *arguments).out == expected


@NEWER
@pytest.mark.slow
@pytest.mark.parametrize("name", ["flash-next", "glm-5", "kimi-linear"])
def test_chats_with_an_indexer_or_a_latent(twice, command, tmp_path, monkeypatch, name):
    small_sizes(monkeypatch, chunk_tokens=16, few_keys=64)
    model = speaking_ascii(sparse_model(name, vocab_size=256))
    arguments = "chat", saved(tmp_path / "model", model, byte_tokenizer(template=THINKING)), "--max-new-tokens", 70
    ours = twice(*arguments, stdin="One\nTwo\n/clear\nSix").out
    if name == "flash-next":
        monkeypatch.setenv("TORCHWICK_PLAN_CACHE", str(tmp_path / "other plans"))
        monkeypatch.setattr("torchwick._weights.tables.LARGE", 1)
        assert command(*arguments, stdin="One\nTwo\n/clear\nSix").out == ours
    # Each turn then goes through generate(), from the whole text.
    monkeypatch.setenv("TORCHWICK_PLAN_CACHE", "0")
    monkeypatch.setattr("torchwick._hf.conversation.takes_fast_path", lambda _: False)
    monkeypatch.setattr("torchwick._cli.generating.can_keep_cache", lambda _: False)
    assert command(*arguments, stdin="One\nTwo\n/clear\nSix").out == ours


@pytest.mark.parametrize("name", TEXT)
@pytest.mark.slow_except("qwen3.5-moe", "gpt-oss")
def test_chats_of_each_family(twice, tmp_path, monkeypatch, name):
    small_sizes(monkeypatch, chunk_tokens=16, few_keys=64)
    folder = saved(
        tmp_path / "model", speaking_ascii(text_model(name, vocab_size=256)), byte_tokenizer(template=THINKING)
    )
    twice("chat", folder, "--max-new-tokens", 70, stdin="One\nTwo\n/clear\nSix")


# A quantised latent is expanded as it is loaded, so it has no source.
@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("deepseek")])
@pytest.mark.slow_except("llama", "qwen3_5_moe_text")
def test_gguf_files_of_each_architecture(twice, tmp_path, tokenizer, name):
    torchwick.save_gguf(model_named(name), tmp_path / "a.gguf", tokenizer=tokenizer, quantize="q8_0")
    twice("generate", tmp_path / "a.gguf", "The licence", "--raw", *SHORT)


@needs_llama_cpp
def test_a_file_in_shards_with_code_books(twice, tmp_path, tokenizer):
    def pack(writer):
        add_byte_level_tokenizer(writer, tokenizer, "gpt-2")
        shape = writer.tensors[0].pop(name := "blk.0.ffn_down.weight").shape
        writer.add_tensor(name, random_blocks("IQ2_XS", shape, 0.1), raw_dtype=gguf.GGMLQuantizationType.IQ2_XS)

    path = write_gguf(tmp_path / "a.gguf", model_named("llama", intermediate_size=256), adjust=pack)
    run("llama-gguf-split", "--split-max-tensors", 5, path, tmp_path / "b")
    twice("generate", min(tmp_path.glob("b-*.gguf")), "The licence", "--raw", *SHORT)


@pytest.mark.parametrize(("stored", "asked"), [(torch.float32, "float16"), (torch.float16, "bfloat16")])
def test_weights_are_cast_as_torch_casts_them(twice, tmp_path, stored, asked):
    folder = saved(tmp_path / "model", speaking_ascii(tiny_model("Llama", stored, vocab_size=256)))
    twice("generate", folder, "Hi", "--dtype", asked, *SHORT)


@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "gptq", "gptq in 8 bits"])
def test_quantised_safetensors(twice, tmp_path, kind):
    folder = tmp_path / "model"
    if kind == "fp8":
        settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
        repacked(folder, text_model("qwen3.5-moe", vocab_size=256), settings, as_fp8(32))
    elif kind == "mxfp4":
        saved_in_mxfp4(folder)
    else:
        bits, lowest_zero = (4, 1) if kind == "gptq" else (8, None)
        written(folder, GPTQ | {"bits": bits}, gptq(bits, lowest_zero=lowest_zero))
    twice("generate", folder, "Hi", *SHORT)


def test_a_pickled_checkpoint(twice, tmp_path):
    folder = llama(tmp_path / "model")
    torch.save(torchwick.load(folder).cpu().state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    twice("generate", folder, "Hi", *SHORT)


def test_an_8_bit_cache_that_grows_and_weights_in_host_memory(twice, tmp_path, monkeypatch):
    small_sizes(monkeypatch, chunk_tokens=16, few_keys=64)
    model = speaking_ascii(text_model("gemma-3", vocab_size=256, head_dim=32))
    flags = "--cache-dtype", "q8_0", "--max-memory", "200KB", "--max-new-tokens", 70
    warm = twice("chat", saved(tmp_path / "model", model, byte_tokenizer(template=THINKING)), *flags, stdin="One\nTwo")
    assert "into host memory" in warm.err


@pytest.mark.parametrize("kind", ["head", "lookup", "assistant"])
@pytest.mark.slow_except("head")
def test_drafts(twice, start, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("_torchwick_startup._core.MOST_DRAFTS", 3)
    model, head = with_head("qwen3.5", vocab_size=258)
    folder = add_to_checkpoint(saved(tmp_path / "model", speaking_ascii(model)), checkpoint_tensors(head))
    plain = start("cold", "chat", folder, "--draft", "none", "--max-new-tokens", 30, stdin="Hi\nMore")
    flags = {"head": [], "lookup": ["--draft", "lookup"], "assistant": ["--draft", folder]}[kind]
    warm = twice("chat", folder, *flags, "--max-new-tokens", 30, stdin="Hi\nMore")
    assert warm.out == plain.out
    assert "drafts accepted" in warm.err


def test_a_picture_takes_the_long_way_and_keeps_the_conversation(command, start, tmp_path):
    folder, red = saved_with_processor(tmp_path / "model", "qwen3.5"), drawn(tmp_path / "red.png", "red")
    typed = f"One\n/image {red}\nTwo"
    expected = replies_in(command("chat", folder, *SHORT, stdin=typed))
    assert replies_in(start("warm", "chat", folder, *SHORT, stdin="One")) == expected[:1]
    assert replies_in(start("cold", "chat", folder, *SHORT, stdin=typed)) == expected


def test_a_reply_that_outgrows_the_saved_plans_goes_on_and_adds_its_own(command, start, tmp_path, monkeypatch):
    small_sizes(monkeypatch, few_keys=64)
    # Each size of such a cache has plans of its own.
    monkeypatch.setattr("torchwick._decoding.kv_cache._largest_binding", lambda device: 0)
    arguments = "generate", llama(tmp_path / "model"), "Hi", "--max-new-tokens"
    short = start("cold", *arguments, 8).out
    longer = start("cold", *arguments, 90).out
    assert start("warm", *arguments, 90).out == longer
    assert start("warm", *arguments, 8).out == short
    monkeypatch.setenv("TORCHWICK_PLAN_CACHE", "0")
    assert command(*arguments, 90).out == longer


def test_any_change_to_the_model_or_the_settings_is_seen(start, twice, tmp_path, monkeypatch):
    folder = llama(tmp_path / "model")
    arguments = "generate", folder, "Hi", *SHORT
    first = twice(*arguments).out
    # Other weights, in a file of the same size and time.
    weights, before = folder / "model.safetensors", (folder / "model.safetensors").stat()
    other = speaking_ascii(tiny_model("Llama", vocab_size=256))
    other.lm_head.weight.data.neg_()
    other.save_pretrained(tmp_path / "other")
    weights.write_bytes((tmp_path / "other" / "model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert twice(*arguments).out != first
    (folder / "chat_template.jinja").write_text("Well: " + TEMPLATE)
    start("cold", *arguments)
    start("cold", *arguments, "--dtype", "bfloat16")
    monkeypatch.setenv("TORCHWICK_CHECKS", "0")
    start("cold", *arguments)
    monkeypatch.setattr(plan_cache, "_software", lambda: ["another transformers"])
    start("cold", *arguments)


def test_a_damaged_entry_is_made_again(start, twice, tmp_path, cache):
    arguments = "generate", llama(tmp_path / "model"), "Hi", *SHORT
    expected = twice(*arguments).out
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    with zipfile.ZipFile(entry) as archive:
        middles = [each.header_offset + each.file_size // 2 for each in archive.infolist()]
    for damaged in [
        whole[: len(whole) // 2],
        *(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in middles),
    ]:
        entry.write_bytes(damaged)
        assert start("cold", *arguments).out == expected
    start("warm", *arguments)


def test_a_cache_that_cannot_be_written_and_one_that_is_full(start, tmp_path, cache, monkeypatch):
    first, second = (("generate", llama(tmp_path / name), "Hi", *SHORT) for name in "ab")
    cache.write_text("a file is in its way")
    assert start("cold", *first).out == start("cold", *first).out
    cache.unlink()
    start("cold", *first)
    (cache / "notes.txt").write_text("mine")
    monkeypatch.setattr(plan_cache, "MOST_BYTES", next(cache.glob("*.zip")).stat().st_size * 3 // 2)
    start("cold", *second)
    start("warm", *second)
    assert sorted(each.suffix for each in cache.iterdir()) == [".txt", ".zip"]


def test_the_hubs_newer_version_is_taken_and_its_cache_serves_offline(start, twice, tmp_path, hub):
    files = files_in(llama(tmp_path / "model"))
    hub.history["a/b"] = [files]
    first = twice("generate", "a/b", "Hi", *SHORT).out
    hub.history["a/b"].append(files | {"chat_template.jinja": b"Well: " + TEMPLATE.encode()})
    second = twice("generate", "a/b", "Hi", *SHORT).out
    hub.refusal = "RepoNotFound"
    assert first != second == start("warm", "generate", "a/b", "Hi", *SHORT).out
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(SystemExit, match="cannot load"):
        start("cold", "generate", "a/b", "Hi")


def test_weights_that_their_file_does_not_give_are_never_cached(command, tmp_path, cache, monkeypatch):
    load = LoadedModel.load

    def load_and_change(loaded):
        load(loaded)._model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
        return loaded

    monkeypatch.setattr(LoadedModel, "load", load_and_change)
    assert (
        "up_proj.weight is not as its file has it" in command("generate", llama(tmp_path / "model"), "Hi", *SHORT).err
    )
    assert not list(cache.iterdir())

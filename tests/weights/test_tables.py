"""A table of n-grams that is too large for the GPU."""

import copy
import json

import gguf
import psutil
import pytest
import safetensors.torch
import torch
import torchwick
import transformers
from torchwick._weights import tables

from tests.support.checkpoints_on_disk import saved
from tests.support.generation import PADDED, PROMPT, generate
from tests.support.helpers import DEVICE, assert_same
from tests.support.hybrids import compare
from tests.support.sparse_models import NEWER, sparse_model

TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(tables, "LARGE", 1)


@NEWER
@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize("source", ["memory", "file"])
@pytest.mark.slow_except("file")
def test_it_stays_on_the_host_and_the_model_works_as_before(source, tmp_path):
    reference = sparse_model("flash-next")
    folder = saved(tmp_path / "first", reference)
    model = torchwick.load(folder) if source == "file" else torchwick.optimize(copy.deepcopy(reference))
    assert all(part.is_cpu for part in model.get_submodule(TABLE).rows.parts.values())
    compare((reference, model), PADDED[:2])
    assert_same(model(PROMPT.to(DEVICE)).logits, reference(PROMPT).logits, 2e-4)

    again = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "second", model))
    assert_same(*(list(each.state_dict().values()) for each in (again, reference)), 0)
    reference.get_submodule(TABLE).weight.data.neg_()
    model.load_state_dict(reference.state_dict())
    compare((reference, model), PADDED[:2])
    with pytest.raises(ValueError, match="too large for a GPU"):
        torchwick.export(model, tmp_path / "page")
    assert generate(model.to("cpu")).equal(generate(reference))


@NEWER
@pytest.mark.parametrize("block_type", ["Q4_0", "Q5_1"])
@pytest.mark.slow_except("Q4_0")
def test_rows_of_blocks_are_expanded_on_the_device(block_type):
    reference, kind = sparse_model("flash-next"), gguf.GGMLQuantizationType[block_type]
    weight = reference.get_submodule(TABLE).weight.data
    blocks = gguf.quants.quantize(weight.numpy(), kind)
    weight.copy_(torch.from_numpy(gguf.quants.dequantize(blocks, kind)))
    model = copy.deepcopy(reference)
    tables.keep_on_host(model, TABLE, tables.Rows({"weight": torch.from_numpy(blocks)}, block_type))
    compare((reference, torchwick.optimize(model)), PADDED[:2])
    numbers = torch.tensor([3, 0, 3], device=DEVICE)
    assert_same(model.get_submodule(TABLE)(numbers), weight[[3, 0, 3]], 1e-6)


def with_empty_table(folder, rows):
    """Its shards are the holes of a sparse file. Returns their bytes."""
    model = sparse_model("flash-next")
    model.config.ngram_vocab_size_base = rows
    with torch.device("meta"):
        count, width = type(model)(model.config).get_submodule(TABLE).weight.shape
    saved(folder, model)
    others = safetensors.torch.load_file(folder / "model.safetensors")
    others = {name: values.clone() for name, values in others.items() if not name.startswith(TABLE)}
    others[TABLE.replace("ngram_embedding", "ngram_heads_vocab_sizes")][:] = rows
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(others, folder / "others.safetensors", {"format": "pt"})
    size, shard = count * width, {"dtype": "F32", "shape": [count // 4, width]}
    shards = {f"{TABLE}.shard_{n}.weight": shard | {"data_offsets": [n * size, (n + 1) * size]} for n in range(4)}
    header = json.dumps(shards).encode().ljust(4088)
    with (folder / "table.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(4096 + 4 * size)
    files = dict.fromkeys(others, "others.safetensors") | dict.fromkeys(shards, "table.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return 4 * size


@NEWER
@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.slow_except("None")
def test_it_is_read_from_its_file_and_never_copied(quantize, tmp_path):
    size = with_empty_table(tmp_path, rows=2**23)
    before, on_device = psutil.Process().memory_info().rss, torch.webgpu.memory_allocated()
    model = torchwick.load(tmp_path, quantize=quantize)
    assert generate(model, max_new_tokens=3).shape == (1, PROMPT.shape[1] + 3)
    assert torch.webgpu.memory_allocated() - on_device < 2**24
    assert psutil.Process().memory_info().rss - before < size / 4


def test_rows_of_several_parts_and_of_blocks():
    values, numbers = torch.randn(9, 32), torch.tensor([8, 0, 4, 4, 3])
    assert tables.Rows({"a": values[:4], "b": values[4:]})[numbers].equal(values[numbers])
    blocks = torch.from_numpy(gguf.quants.quantize(values.numpy(), gguf.GGMLQuantizationType.Q8_0))
    assert_same(tables.Rows({"blocks": blocks}, "Q8_0")[numbers], values[numbers], 0.02)
    with pytest.raises(IndexError, match="9 rows"):
        tables.Rows({"a": values})[numbers + 1]

"""Exported plain modules, and what the runtime does for every export: files, variants, buffers and errors."""

import dataclasses
import json
import shutil

import pytest
import torch
import torchwick
import transformers
from torch import nn
from torchwick._export import scripts, variants, weights

from tests.support.exports import IMPATIENT, Error, make_old, manifest_of, needs_chromium, sites  # noqa: F401
from tests.support.helpers import assert_same, tiny_model

pytestmark = needs_chromium

_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    model = transformers.ResNetForImageClassification(config)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.running_mean.normal_(std=0.2)
    return model, lambda: (torch.randn(2, 3, 32, 32),)


def bert():
    def inputs():
        return torch.randint(0, 99, (2, 9)), (torch.arange(9) < torch.randint(2, 9, (2, 1))).long()

    return transformers.BertModel(transformers.BertConfig(vocab_size=99, **_ENCODER)), inputs


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=4, **_ENCODER)
    return transformers.ViTForImageClassification(config), lambda: (torch.randn(1, 3, 16, 16),)


@pytest.mark.parametrize(
    ("make", "variant"),
    [
        *[(resnet, "software"), (bert, "core")],
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(resnet, "core"), (bert, "subgroups-4"), (vit, "subgroups-4")]
        ),
    ],
)
def test_a_module_gives_the_cpus_outputs_for_other_inputs(sites, make, variant):
    model, new_inputs = make()
    tab = sites.loaded(sites.export(model, example_inputs=new_inputs()), variant)
    assert model.training and model.device.type == "cpu"
    inputs = new_inputs()
    expected, actual = model.eval()(*inputs), tab.run(*inputs)
    assert list(actual) == list(expected)
    assert_same(list(actual.values()), [each.detach() for each in expected.values()])
    assert tab.seen("dispatches") > 5


@pytest.mark.slow
def test_a_quantised_module_that_is_on_the_device(sites):
    model = torchwick.optimize(tiny_model("Llama", use_cache=False), quantize="q8_0")
    tokens = torch.randint(1, 211, (1, 5))
    folder = sites.export(model, example_inputs=(tokens.flip(1).to("webgpu"),))
    assert "Q8_0" in {weight["blocks"] for weight in manifest_of(folder)["weights"].values()}
    assert_same(sites.loaded(folder).run(tokens)["logits"], model.cpu()(tokens).logits.detach())


class Mixed(nn.Module):
    def forward(self, halves, is_kept, counts):
        scaled = halves * torch.tensor([1.0, 2.0, 3.0], dtype=halves.dtype).to(halves.device)
        return scaled.where(is_kept, 0), {"odd": counts % 2 == 1, "nothing": None, "sum": counts.sum()}


def test_other_dtypes_nested_outputs_and_a_tensor_made_in_forward(sites):
    inputs = torch.tensor([0.5, 1, 2]).half(), torch.tensor([True, False, True]), torch.arange(5, dtype=torch.int32)
    outputs = sites.loaded(sites.export(Mixed(), example_inputs=inputs)).run(*inputs)
    assert {name: each.tolist() for name, each in outputs.items()} == {
        "0": [0.5, 0, 6],
        "1.odd": [False, True, False, True, False],
        "1.sum": 10,
    }


class Lookup(nn.Module):
    """Its table is tied, as a language model's is."""

    def __init__(self, rows):
        super().__init__()
        self.table = nn.Embedding(rows, 64)

    def forward(self, rows):
        return self.table(rows) @ self.table.weight.T


def test_weights_are_split_to_fit_the_buffer_limit(sites, monkeypatch):
    small = dataclasses.replace(variants.VARIANTS[0], binding_bytes=2**20, buffer_bytes=2**21)
    monkeypatch.setattr(variants, "VARIANTS", [small])
    monkeypatch.setattr(weights, "SHARD_BYTES", 700_000)
    model, rows = Lookup(20_000), torch.tensor([0, 9_000, 19_999])
    folder = sites.export(model, example_inputs=(rows,))
    assert len(manifest_of(folder)["shards"]) == 8
    tab = sites.loaded(folder)
    assert_same(tab.run(rows)["0"], model(rows).detach(), 1e-4)
    sizes = tab.seen("buffers.filter(({ label }) => label === 'table.weight').map(({ size }) => size)")
    assert len(sizes) > 2 and max(sizes) <= 2**21


def test_a_long_dispatch_runs_in_slices(sites):
    model, inputs = nn.Linear(1024, 1024), torch.randn(96, 1024)
    folder = sites.export(model, example_inputs=(inputs,))
    program = json.loads((folder / manifest_of(folder)["variants"][0]["program"]["path"]).read_text())
    tab = sites.loaded(folder)
    for each in (inputs, -inputs):
        assert_same(tab.run(each)["0"], model(each).detach(), 1e-4)
    assert tab.seen("dispatches") > 2 * len(program["plans"]["forward"])


@pytest.fixture(scope="module")
def lookup(sites):
    model = Lookup(8)
    return model, sites.export(model, example_inputs=(torch.tensor([1]),))


def check_lookup(tab, model):
    assert_same(tab.run(torch.tensor([5]))["0"], model(torch.tensor([5])).detach())


def test_a_probe_catches_an_adapter_that_overstates_its_subgroups(sites, lookup):
    model, folder = lookup
    tab = sites.open("overstated")
    assert tab.load(folder) == "subgroups-4"
    assert any("subgroups-32-probe" in path for path in sites.server.requests)
    check_lookup(tab, model)


def test_it_runs_in_a_worker_and_calls_take_turns(sites, lookup):
    model, folder = lookup
    (sites.root / "worker.js").write_text(f"""
        import {{ load }} from "./{folder.name}/torchwick.js";
        const [progress, row] = [[], new BigInt64Array(1)];
        const model = await load("./{folder.name}/", {{ onProgress: (each) => progress.push(each) }});
        const outputs = await Promise.all([2n, 7n].map((number) => model.run([row.fill(number)])));
        postMessage([outputs.map(([output]) => [...output]), progress.at(-1)]);
    """)
    outputs, progress = sites.open().page.evaluate("""() => new Promise((resolve, reject) => {
      const worker = new Worker("worker.js", { type: "module" });
      [worker.onmessage, worker.onerror] = [({ data }) => resolve(data), reject];
    })""")
    assert_same(torch.tensor(outputs), model(torch.tensor([2, 7])).detach())
    assert progress["loaded"] == progress["total"] > model.table.weight.nbytes


def test_bad_inputs_are_refused_and_the_next_call_works(sites, lookup):
    model, folder = lookup
    tab = sites.loaded(folder)
    for call in ("run([new Float32Array(1)])", "run([new BigInt64Array(2)])", "run([])", "run()"):
        with pytest.raises(Error, match=r"run\(\) takes \[BigInt64Array\(1\)\]"):
            tab.page.evaluate(f"model.{call}")
    with pytest.raises(Error, match="not a text model"):
        tab.tokens([1], 1)
    with pytest.raises(Error, match="An index is out of range"):
        tab.run(torch.tensor([8]))
    check_lookup(tab, model)
    tab.page.evaluate("model.destroy()")
    with pytest.raises(Error, match="has been destroyed"):
        tab.run(torch.tensor([1]))


def test_a_lost_device_is_reported_and_loading_again_mends_it(sites, lookup):
    tab = sites.loaded(lookup[1])
    tab.page.evaluate("seen.devices.at(-1).destroy()")
    with pytest.raises(Error, match=r"The connection to the GPU was lost\. Load the model again\."):
        tab.run(torch.tensor([1]))
    tab.load(lookup[1])
    check_lookup(tab, lookup[0])


def _downloads_of_a_visit(sites, folder, model):
    sites.server.requests.clear()
    check_lookup(sites.loaded(folder, "subgroups-4"), model)
    return [path for path in sites.server.requests if "/data/" in path]


def test_a_second_visit_downloads_nothing_and_a_new_export_replaces_the_old(sites, lookup):
    model, folder = lookup[0], sites.copy_of(lookup[1])
    assert len(_downloads_of_a_visit(sites, folder, model)) == 3
    assert _downloads_of_a_visit(sites, folder, model) == []

    tab = sites.open()
    in_cache = f"(async (act) => act(await caches.open('torchwick {sites.server.url}{folder.name}/')))"
    damage = "async (cache) => { for (const key of await cache.keys()) await cache.put(key, new Response('x')); }"
    tab.page.evaluate(f"{in_cache}({damage})")
    assert len(_downloads_of_a_visit(sites, folder, model)) == 3

    newer = Lookup(8)
    newer.table.weight.data += 1
    folder.rename(sites.new_folder())
    sites.export(newer, example_inputs=(torch.tensor([1]),)).rename(folder)
    assert len(_downloads_of_a_visit(sites, folder, newer)) == 1
    assert tab.page.evaluate(f"{in_cache}(async (cache) => (await cache.keys()).length)") == 3


def test_a_returning_visitor_runs_the_runtime_of_a_new_export(sites, lookup, tmp_path, monkeypatch):
    model, folder = lookup[0], sites.copy_of(lookup[1])
    make_old(folder)
    sites.loaded(folder)
    web = shutil.copytree(scripts.web_folder(), tmp_path / "web", ignore=shutil.ignore_patterns("node_modules"))
    for name in ("torchwick.js", "runtime/gpu.js"):
        with (web / name).open("a") as file:
            file.write(f"(globalThis.newer ??= []).push('{name}');")
    monkeypatch.setattr(scripts, "web_folder", lambda: web)
    shutil.rmtree(folder)
    torchwick.export(model, folder, example_inputs=(torch.tensor([1]),))
    sites.server.requests.clear()
    tab = sites.loaded(folder)
    # The old entry did come from the cache.
    assert f"/{folder.name}/torchwick.js" not in sites.server.requests
    assert tab.page.evaluate("newer") == ["runtime/gpu.js", "torchwick.js"]
    check_lookup(tab, model)


def test_a_missing_damaged_or_cut_shard_is_named_and_never_kept(sites, lookup):
    folder, tab = sites.copy_of(lookup[1]), sites.open()
    path = manifest_of(folder)["shards"][0]["path"]
    whole = (folder / path).read_bytes()
    for name, states_length in [(path, True), (path, False), ("model.json", True)]:
        sites.answer_in_part(folder, name, "hang up", states_length)
        with pytest.raises(Error, match=f"The connection was lost while downloading {name}"):
            tab.load(folder)
        sites.server.answers.clear()
    for content in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:100], whole + b"more"):
        (folder / path).write_bytes(content)
        with pytest.raises(Error, match=f"{path} is damaged"):
            tab.load(folder)
    (folder / path).unlink()
    with pytest.raises(Error, match=f"{path} could not be downloaded: status 404"):
        tab.load(folder)
    (folder / path).write_bytes(whole)
    tab.load(folder)
    check_lookup(tab, lookup[0])


@pytest.mark.parametrize("then", ["silent", "silent from the start"])
def test_a_download_that_goes_silent_is_given_up(sites, lookup, then):
    folder, tab = sites.copy_of(lookup[1]), sites.open(script=IMPATIENT)
    path = manifest_of(folder)["shards"][0]["path"]
    sites.answer_in_part(folder, path, then)
    with tab.page.expect_request(f"**/{path}"):
        tab.page.evaluate(
            """async (name) => {
              (await import(`./${name}/torchwick.js`)).load(name).catch(({ message }) => (window.failure = message));
            }""",
            folder.name,
        )
    failure = tab.page.wait_for_function("() => impatience() && window.failure", polling=100).json_value()
    assert failure == f"The download of {path} stalled: nothing has come for 20 seconds."
    sites.server.answers.clear()
    tab.load(folder)


def test_it_loads_when_the_storage_is_full(sites, lookup):
    tab = sites.open(script="Cache.prototype.put = () => Promise.reject(new DOMException('', 'QuotaExceededError'));")
    tab.load(sites.copy_of(lookup[1]))
    check_lookup(tab, lookup[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "exporter": "Torchwick 9.0"}, "runtime for format 2.*reads up to 1.*Torchwick 9.0"),
        ({"format": "other"}, "model.json is damaged"),
        ({"variants": []}, "limits are too low"),
    ],
)
def test_a_manifest_that_cannot_be_used_says_why(sites, lookup, change, message):
    folder = sites.copy_of(lookup[1])
    (folder / "model.json").write_text(json.dumps(manifest_of(folder) | change))
    with pytest.raises(Error, match=message):
        sites.open().load(folder)

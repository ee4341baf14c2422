"""Libraries that go by fixed lists of devices."""

import dataclasses
import importlib

import pytest
import safetensors
import safetensors.torch
import torch
import torchwick
import transformers

from tests.support.checkpoints_on_disk import byte_tokenizer, saved
from tests.support.helpers import DEVICE, assert_same, sample, stat, tiny_model

without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="the first GPU is then CUDA's")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), tiny_model("Llama", vocab_size=288))


def test_safetensors_reads_onto_the_device(tmp_path):
    tensors, file = {"a": sample(4, 3), "b": sample(5, dtype=torch.bfloat16)}, tmp_path / "a.safetensors"
    safetensors.torch.save_file({name: each.to(DEVICE) for name, each in tensors.items()}, file, {"note": "kept"})
    loaded = safetensors.torch.load_file(file, device=DEVICE)
    assert {each.device.type for each in loaded.values()} == {DEVICE}
    assert_same([loaded["a"], loaded["b"]], list(tensors.values()), 0)
    with safetensors.safe_open(file, framework="pt", device="webgpu:0") as opened:
        assert opened.get_slice("a")[1:3].is_webgpu and opened.get_slice("a").get_shape() == [4, 3]
        assert opened.metadata() == {"note": "kept"}
    assert isinstance(safetensors.safe_open(file, "pt"), safetensors.safe_open)


def places(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="auto", **options)
    prompt = torch.tensor([[5, 9, 2]])
    assert_same(model(prompt.to(model.device)).logits, tiny_model("Llama", vocab_size=288)(prompt).logits, 1e-4)
    return {parameter.device.type for parameter in model.parameters()}


@without_cuda
@pytest.mark.parametrize(("kind", "place"), [("discrete", DEVICE), ("software", "cpu")])
def test_an_automatic_device_map_takes_only_a_real_gpu(folder, monkeypatch, kind, place):
    properties = dataclasses.replace(torch.webgpu.get_device_properties(), kind=kind)
    monkeypatch.setattr(torch.webgpu, "get_device_properties", lambda _: properties)
    assert places(folder) == {place}


def test_max_memory_may_name_the_device(folder):
    assert places(folder, max_memory={DEVICE: "1GiB"}) == {DEVICE}
    assert places(folder, max_memory={"webgpu:0": 250_000, "cpu": "1GiB"}) == {DEVICE, "meta"}


def test_a_pipeline_keeps_its_model_on_the_fast_path(folder):
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = transformers.pipeline("text-generation", str(folder), device="cpu")("hi", **options)
    model = torchwick.load(folder)
    assert transformers.pipeline("text-generation", model, tokenizer=byte_tokenizer())("hi", **options) == expected
    assert model.device.type == DEVICE
    assert (
        transformers.pipeline("text-generation", model, tokenizer=byte_tokenizer(), device="cpu").model.device.type
        == "cpu"
    )


def test_lm_eval_scores_on_the_device(folder):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    requests = [Instance("loglikelihood", {}, ("The sky is", " blue"), 0)]
    ((expected, _),) = HFLM(str(folder), device="cpu", prefix_token_id=0).loglikelihood(requests)
    assert stat("dispatches") == 0
    ((actual, _),) = HFLM(str(folder), device=DEVICE, prefix_token_id=0).loglikelihood(requests)
    assert actual == pytest.approx(expected, abs=1e-3)
    assert stat("dispatches") > 0


@pytest.mark.parametrize(
    ("package", "precision", "dtype"),
    [("lightning.pytorch", "32-true", torch.float32), ("pytorch_lightning", "bf16-mixed", torch.bfloat16)],
)
def test_lightning_trains_on_the_device(package, precision, dtype):
    pytest.importorskip("lightning")
    lightning, outputs = importlib.import_module(package), set()

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(4, 2)

        def training_step(self, batch):
            output = self.layer(batch)
            outputs.add((output.device.type, output.dtype))
            return output.square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    data, weights = torch.utils.data.DataLoader(sample(6, 4), 2), []
    for accelerator in ("cpu", DEVICE):
        lightning.Trainer(accelerator=accelerator, precision=precision, max_epochs=1, barebones=True).fit(
            model := Model(), data
        )
        weights.append(model.layer.weight.detach())
    assert outputs == {("cpu", dtype), (DEVICE, dtype)}
    assert_same(*weights, 1e-2)


def test_fabric_uses_the_device():
    fabric = pytest.importorskip("lightning").Fabric(accelerator=DEVICE, precision="16-mixed")
    with fabric.autocast():
        x = fabric.to_device(torch.ones(2, 2))
        assert ((x @ x).device.type, (x @ x).dtype) == (DEVICE, torch.float16)


@without_cuda
@pytest.mark.parametrize(("kind", "place"), [("discrete", DEVICE), ("software", "cpu")])
def test_libraries_choose_a_real_gpu_by_default(folder, monkeypatch, kind, place):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    properties = dataclasses.replace(torch.webgpu.get_device_properties(), kind=kind)
    monkeypatch.setattr(torch.webgpu, "get_device_properties", lambda _: properties)
    assert transformers.pipeline("text-generation", str(folder)).device.type == place
    assert transformers.pipeline("text-generation", str(folder), device="cpu").device.type == "cpu"
    assert sentence_transformers.SentenceTransformer(str(folder)).device.type == place

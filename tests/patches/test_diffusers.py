"""Pipelines after `optimize`, against the same ones on the CPU."""

import gguf
import pytest
import torch
import torchwick
from torchwick._extension import native
from torchwick._weights import fitting

diffusers = pytest.importorskip("diffusers")

from tests.support.helpers import DEVICE, assert_same, moved, sample  # noqa: E402
from tests.support.host_memory import in_host  # noqa: E402
from tests.support.pipelines import PIPELINES, WIDTH, build, draw, flux_transformer  # noqa: E402


def block_types(model):
    return {native.block_format(each) for each in model.parameters()} - {None}


def take_weights(pipeline, source):
    for name, model in source.components.items():
        if isinstance(model, torch.nn.Module):
            getattr(pipeline, name).load_state_dict({key: each.cpu() for key, each in model.state_dict().items()})
    return pipeline


@pytest.mark.slow_except("qwen_image")
@pytest.mark.parametrize("name", PIPELINES)
def test_pictures_equal_the_cpus_at_two_sizes(name):
    pipeline, reference = torchwick.optimize(build(name)), build(name)
    for height in (32, 64):
        assert_same(draw(pipeline, name, height), draw(reference, name, height), 1e-4)


def test_a_quantised_pipeline_sends_its_text_encoder_to_host_memory_first(capsys):
    name = "z_image"
    parts = [
        each
        for each in torchwick.optimize(build(name), quantize="q8_0").components.values()
        if hasattr(each, "modules")
    ]
    whole = sum(sum(fitting.sizes_of(each, {}).values()) for each in parts)
    pipeline = torchwick.optimize(build(name), quantize="q8_0", max_memory=whole - 52_000)
    assert "of encoders" in capsys.readouterr().err
    assert block_types(pipeline.transformer) == block_types(pipeline.text_encoder) == {"Q8_0"}
    assert in_host(pipeline.text_encoder) and not in_host(pipeline.vae) and not block_types(pipeline.vae)
    assert_same(draw(pipeline, name), draw(take_weights(build(name), pipeline), name), 1e-4)


def step(transformer):
    torch.manual_seed(1)
    inputs = {
        "hidden_states": sample(1, 6, 16),
        "encoder_hidden_states": sample(1, 3, WIDTH),
        "timestep": torch.ones(1),
    }
    inputs |= {"pooled_projections": sample(1, WIDTH), "img_ids": sample(6, 3).round(), "txt_ids": torch.zeros(3, 3)}
    with torch.no_grad():
        return transformer(**moved(inputs, transformer.device)).sample


def test_a_lora_that_is_loaded_later_is_scaled_and_unloaded(tmp_path):
    peft = pytest.importorskip("peft")
    trained = build("flux").transformer
    trained.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    diffusers.FluxPipeline.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(trained))
    pipeline = torchwick.optimize(build("flux"), quantize="q8_0")
    both = pipeline, take_weights(build("flux"), pipeline)
    plain = step(pipeline.transformer).cpu()
    for each in both:
        each.load_lora_weights(tmp_path, adapter_name="style")
    for scale in (1.0, 0.5):
        for each in both:
            each.set_adapters("style", scale)
        assert_same(*(step(each.transformer) for each in both), 1e-4)
    assert not torch.allclose(step(pipeline.transformer).cpu(), plain, atol=1e-3)
    pipeline.unload_lora_weights()
    assert_same(step(pipeline.transformer), plain)


def test_a_transformer_from_a_gguf_file_keeps_its_blocks(tmp_path):
    (source := flux_transformer()).save_config(tmp_path)
    writer, kinds = gguf.GGUFWriter(tmp_path / "flux.gguf", "flux"), gguf.GGMLQuantizationType
    for name, weight in source.state_dict().items():
        kind = kinds.F32 if weight.dim() < 2 else kinds.BF16 if weight.shape[1] % 32 else kinds.Q5_1
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def load():
        options = {"config": str(tmp_path), "quantization_config": diffusers.GGUFQuantizationConfig(torch.float32)}
        return type(source).from_single_file(str(tmp_path / "flux.gguf"), **options)

    with pytest.raises(ValueError, match="already quantised"):
        torchwick.optimize(load(), quantize="q8_0")
    transformer = torchwick.optimize(load())
    assert block_types(transformer) == {"Q5_1"}
    # diffusers decodes blocks in f16.
    assert_same(step(transformer), step(load()), 3e-3)


@pytest.mark.parametrize(("dtype", "kept"), [(torch.float8_e4m3fn, {"FP8/32"}), (torch.float8_e5m2, set())])
def test_fp8_weights_are_no_longer_cast_in_each_step(dtype, kept):
    transformer, reference = (build("flux").transformer for _ in range(2))
    for each in (transformer, reference):
        each.enable_layerwise_casting(dtype, torch.float32)
    assert_same(step(torchwick.optimize(transformer)), step(reference), 1e-4)
    assert block_types(transformer) == kept


def test_an_offloaded_pipeline_is_refused():
    pipeline = build("flux")
    pipeline.enable_model_cpu_offload(device=DEVICE)
    with pytest.raises(ValueError, match="max_memory in place of offloading"):
        torchwick.optimize(pipeline)

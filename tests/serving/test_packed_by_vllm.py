"""AWQ and GPTQ checkpoints, whose words vLLM's own functions pack. They are here because they import vLLM."""

import json

import pytest
import torchwick
import vllm

from tests.serving.packers import packer, rounded
from tests.support.gguf_files import compare
from tests.support.helpers import assert_same, tiny_model
from tests.support.packed import WIDE, formats_of, repacked


@pytest.mark.parametrize(("method", "group"), [("awq", 128), ("gptq", 64)])
def test_weights_keep_their_values(method, group, tmp_path):
    reference = tiny_model("Qwen2", **WIDE)
    settings = {"quant_method": method, "bits": 4, "group_size": group}
    model = torchwick.load(repacked(tmp_path, reference, settings, packer(method, group)))
    for name, weight in reference.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = rounded(weight.detach(), group)[0].contiguous()
    assert formats_of(model) == {"INT4/128" if group == 128 else "INT4/32"}
    assert_same(list(model.state_dict().values()), list(reference.state_dict().values()), 1e-6)
    compare(model, reference)


def test_inputs_that_are_grouped_out_of_order_are_refused(tmp_path):
    def pack(weight):
        parts = packer("gptq", 64)(weight)
        return parts | {"g_idx": parts["g_idx"].flip(0)}

    with pytest.raises(OSError, match="desc_act"):
        torchwick.load(repacked(tmp_path, tiny_model("Qwen2", **WIDE), {"quant_method": "gptq", "bits": 4}, pack))


@pytest.mark.parametrize("quantization", [None, "q8_0"])
def test_vllms_own_classes_take_no_quantised_checkpoint(quantization, engine, tmp_path):
    """Only Torchwick's loader checks their settings."""
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
    folder = repacked(tmp_path, tiny_model("Qwen2", **WIDE), settings, packer("gptq", 64))
    with pytest.raises(ValueError, match="gptq"):
        vllm.EngineArgs(model=str(folder), model_impl="vllm", quantization=quantization).create_engine_config()


def test_settings_that_lie_beside_the_config_reach_our_loader(tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64}
    folder = repacked(tmp_path, tiny_model("Qwen2", **WIDE), settings, packer("gptq", 64))
    config = json.loads((folder / "config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    arguments = vllm.EngineArgs(model=str(folder), skip_tokenizer_init=True)
    assert arguments.create_engine_config().additional_config["source"]["name"] == str(folder)

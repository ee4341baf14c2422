"""Runs `llama-bench`, from the PATH and built with Vulkan, on a GGUF file of random weights in a model's true shape."""

import json
import statistics
import subprocess
from pathlib import Path

import numpy as np
import torch
import transformers
from models import SHAPES
from works import DEEP, NEW_TOKENS, PREFILL, Figures


def _write_gguf(shape: str, dtype: torch.dtype, path: Path) -> None:
    import gguf

    config = SHAPES[shape]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    head = model.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    noise = (0.02 * np.random.default_rng(0).standard_normal(2**22)).astype("f4" if dtype == torch.float32 else "f2")
    pool = np.resize(noise, max(parameter.numel() for parameter in model.parameters()))
    for name, parameter in model.named_parameters():
        values = pool[: parameter.numel()].reshape(parameter.shape)
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), values if values.ndim > 1 else values.astype("f4")
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(shape: str, dtype: torch.dtype, folder: Path) -> Figures:
    """A 16-bit model is f16 here."""
    path = folder / "model.gguf"
    _write_gguf(shape, dtype, path)
    sizes = ["-p", str(PREFILL), "-n", str(NEW_TOKENS), "-d", f"0,{DEEP}"]
    command = ["llama-bench", "-m", path, "-fa", "1", "-ngl", "99", "-r", "9", "-o", "json", *sizes]
    rates = {}
    for run in json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout):
        if "Vulkan" not in run["backends"] or not run["gpu_info"]:
            raise RuntimeError(f"llama-bench ran on {run['backends']}, without a Vulkan GPU")
        rates[run["n_gen"] > 0, run["n_depth"]] = statistics.median(run["samples_ts"])
    return {"decode, tok/s": rates[True, 0], "prefill, tok/s": rates[False, 0], "deep decode, tok/s": rates[True, DEEP]}

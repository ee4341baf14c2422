"""Tiny models with MTP heads. A head is transformers' own `MtpLayer`, on the CPU, and is stored as its makers do."""

import copy

import safetensors.torch
import torch
from gguf_files import stored_tensors
from transformers.modeling_layers import MtpLayer

from tests.support.families import text_model

_QWEN_NAMES = {
    "mtp_block": "mtp.layers.0",
    "post_norm": "mtp.norm",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
}


def predictable(model):
    """Its next token now follows mostly from its last one, so that an untrained head can guess some."""
    model.get_input_embeddings().weight.data *= 25
    return model


def head_for(model):
    """It mostly passes the embedding on, and all its weights matter."""
    decoder, config = model.get_decoder(), copy.deepcopy(model.config.get_text_config())
    config = config.get_mtp_config() if getattr(config, "num_mtp_layers", None) else config
    config.layer_types = ["full_attention"]
    head = MtpLayer(config, type(decoder.layers[-1]), type(decoder.norm), 0).requires_grad_(False)
    torch.manual_seed(1)
    for parameter in head.parameters():
        parameter.copy_(0.1 * torch.randn_like(parameter) + (parameter if parameter.dim() == 1 else 0))
    head.post_norm.weight.copy_(decoder.norm.weight)
    head.eh_proj.weight[:, : config.hidden_size] = 3 * torch.eye(config.hidden_size)
    head.eh_proj.weight[:, config.hidden_size :] *= 8 / config.hidden_size**0.5
    return head.eval()


def with_head(name, **overrides):
    model = predictable(text_model(name, **overrides))
    return model, head_for(model)


@torch.no_grad()
def drafts_after(model, head, text, count):
    """The greedy drafts that follow a text, whose last token the model has not read."""
    decoder = model.get_decoder()
    tokens, hidden = text[:, 1:], decoder(text[:, :-1])[0]
    for _ in range(count):
        embeddings, positions = decoder.embed_tokens(tokens), torch.arange(tokens.shape[1])[None]
        each_axis = positions.expand(3, -1, -1) if hasattr(decoder.rotary_emb, "mrope_section") else positions
        last = head(embeddings, hidden, decoder.rotary_emb(embeddings, each_axis), None, positions, None)[:, -1:]
        tokens, hidden = torch.cat([tokens, model.lm_head(last).argmax(-1)], 1), torch.cat([hidden, last], 1)
    return tokens[0, -count:].tolist()


def checkpoint_tensors(head, names=_QWEN_NAMES, splits_experts=False):
    tensors = {}
    for name, values in head.state_dict().items():
        module, _, rest = name.partition(".")
        path, _, last = f"{names[module]}.{rest}".rpartition(".")
        if not splits_experts or not path.endswith(".experts"):
            tensors[f"{path}.{last}"] = values
            continue
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for number, expert in enumerate(values):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{path}.{number}.{part}.weight"] = matrix.clone()
    return tensors


def add_to_checkpoint(folder, tensors):
    file = folder / "model.safetensors"
    whole = {name: values.clone() for name, values in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(whole | tensors, file, {"format": "pt"})
    return folder


def add_to_gguf(writer, model, head):
    config, number = copy.deepcopy(model.config), model.config.num_hidden_layers
    config.num_hidden_layers += 1
    writer.add_block_count(number + 1)
    writer.add_nextn_predict_layers(1)
    for name, values in head.state_dict().items():
        if name.startswith("mtp_block."):
            stored = stored_tensors(config, name.replace("mtp_block", f"model.layers.{number}"), values.numpy())
        else:
            shifted = values + 1 if "norm" in name else values
            stored = [(f"blk.{number}.nextn.{name.replace('post', 'shared_head')}", shifted.numpy())]
        for stored_name, stored_values in stored:
            writer.add_tensor(stored_name, stored_values.copy())

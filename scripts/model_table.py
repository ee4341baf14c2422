"""Generates with a tiny random model of each of transformers' language models, and writes docs/models.md."""

import argparse
import copy
import multiprocessing
import os
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ["TORCHWICK_STRICT"] = "1"

import torch
import torchwick
import transformers
from tiny_configs import shrunk
from torchwick._weights.pretrained import loader_for
from transformers.models.auto import modeling_auto

PROMPT = torch.tensor([[0, 0, 0, 5, 17, 101, 42, 9, 63], [8, 3, 77, 21, 200, 6, 54, 11, 90]])
_MOST_PARAMETERS = 50_000_000
_FAST, _SLOW, _FAILING, _UNTRIED = "Fast", "Slow", "Failing", "Not tried"
_MEANINGS = {
    _FAST: "These take the fast `generate()`.",
    _SLOW: "These give the CPU's tokens through transformers' own loop, with a warning that has this reason.",
    _FAILING: "These raise an error, need a CPU fallback, or give other tokens than the CPU's.",
    _UNTRIED: "Their default configs could not be shrunk to a model that generates on the CPU.",
}


def _generate(model: Any) -> list[list[int]]:
    prompt = PROMPT.to(model.device)
    options = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    return list(model.generate(input_ids=prompt, attention_mask=(prompt != 0).long(), **options).tolist())


def _reference(kind: str) -> Any:
    config = shrunk(transformers.AutoConfig.for_model(kind))
    loader = loader_for(config, vision=False)
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    with torch.device("meta"):
        if (size := loader.from_config(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"{size} parameters")
    torch.manual_seed(0)
    # Only this attention has soft caps on the CPU.
    model = loader.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:150]}"


def try_model(kind: str) -> tuple[str, str]:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    try:
        reference = _reference(kind)
        model = copy.deepcopy(reference)
        expected = _generate(reference)
    except Exception as error:
        return _UNTRIED, _first_line(error)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torchwick.SlowLoopWarning)
        try:
            if _generate(torchwick.optimize(model)) != expected:
                return _FAILING, "other tokens"
        except Exception as error:
            return _FAILING, _first_line(error)
    reasons = [
        str(each.message).partition("loop: ")[2] for each in caught if each.category is torchwick.SlowLoopWarning
    ]
    return (_SLOW, reasons[0]) if reasons else (_FAST, "")


def _page(results: dict[str, tuple[str, str]]) -> str:
    lines = [
        "# Models",
        "",
        f"`make models` writes this page. It tries each causal, encoder-decoder and vision-language model of "
        f"transformers {transformers.__version__}, by its `model_type`: a tiny one with random f32 weights, on a "
        "padded batch of text, against the CPU's greedy tokens. A real checkpoint may turn on a feature that "
        "the default config lacks.",
    ]
    for outcome, meaning in _MEANINGS.items():
        by_reason = defaultdict(list)
        for kind, (own, reason) in results.items():
            if own == outcome:
                by_reason[reason if outcome in (_SLOW, _FAILING) else ""].append(f"`{kind}`")
        lines += ["", f"## {outcome}: {sum(map(len, by_reason.values()))}", "", meaning, ""]
        if "" in by_reason:
            lines.append(", ".join(by_reason[""]))
        elif by_reason:
            lines += ["| reason | models |", "| --- | --- |"]
            lines += [f"| {why.replace('|', '/')} | {', '.join(kinds)} |" for why, kinds in sorted(by_reason.items())]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="try only these, and write no page")
    chosen = parser.parse_args().kinds
    mappings = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    kinds, results = chosen or sorted(mappings | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES), {}
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 12), multiprocessing.get_context("spawn")) as pool:
        for kind, result in zip(kinds, pool.map(try_model, kinds), strict=True):
            print(kind, *result, sep="\t", flush=True)
            results[kind] = result
    if not chosen:
        Path(__file__).parents[1].joinpath("docs", "models.md").write_text(_page(results))


if __name__ == "__main__":
    main()

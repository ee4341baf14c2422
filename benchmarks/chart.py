"""Draws decode and prefill rates from the JSON lines of `compare.py --json` or `torchwick bench --json`."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt

COLOURS = {
    "torchwick": "#d9590d",
    "torchwick without tensor cores": "#f2a65a",
    "llama.cpp CUDA": "#47525e",
    "llama.cpp Vulkan": "#a9b2bc",
}
TITLES = {"decode": "Decode, tokens a second", "prefill": "Prefill, tokens a second"}


def bars_of(record: dict) -> Iterator[tuple[str, str, str, float | None]]:
    """Each bar's panel, model, series and rate."""
    for panel in TITLES:
        if f"{panel}_tokens_per_second" in record:
            yield panel, f"{record['model']} {record['dtype']}", "torchwick", record[f"{panel}_tokens_per_second"]
        elif record.get("figure") == f"{panel}, tok/s":
            model = f"{record['shape']} {record['dtype']}"
            series = "torchwick" if record["library"] == "dawn" else "torchwick without tensor cores"
            yield panel, model, series, record["torchwick"]
            yield from ((panel, model, name, rate) for name, rate in record["peers"].items() if name in COLOURS)


def draw(axes: Any, models: list[str], rates: dict[str, dict[str, float]]) -> None:
    series = [name for name in COLOURS if rates[name]]
    height = 0.84 / max(len(series), 1)
    for side, name in enumerate(series):
        rows = [models.index(model) + height * (side - (len(series) - 1) / 2) for model in rates[name]]
        bars = axes.barh(rows, list(rates[name].values()), 0.93 * height, color=COLOURS[name], label=name)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
    axes.set(xticks=[], xmargin=0.16)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def save(figure: Any, path: str) -> None:
    """The same figures give the same file."""
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torchwick"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=argparse.FileType())
    parser.add_argument("picture")
    options = parser.parse_args()

    bars = [bar for line in options.figures for bar in bars_of(json.loads(line)) if bar[-1]]
    models = list(dict.fromkeys(model for _, model, _, _ in bars))
    rates = {panel: defaultdict(dict) for panel in TITLES}
    for panel, model, series, rate in bars:
        rates[panel][series][model] = rate

    figure, panels = plt.subplots(1, 2, sharey=True, figsize=(9, 0.9 + 0.65 * len(models)), layout="constrained")
    for axes, (panel, title) in zip(panels, TITLES.items(), strict=True):
        draw(axes, models, rates[panel])
        axes.set_title(title)
    panels[0].set_yticks(range(len(models)), models)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=len(COLOURS))
    save(figure, options.picture)


if __name__ == "__main__":
    main()

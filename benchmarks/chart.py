"""Draws decode rates from the JSON lines of `compare.py --json` or `torchwick bench --json`."""

import argparse
import json

import matplotlib.pyplot as plt

COLOURS = {"torchwick": "#d9590d", "llama.cpp Vulkan": "#8a94a0"}


def bars_of(record: dict) -> tuple[str, list[float]] | None:
    if "decode_tokens_per_second" in record:
        return f"{record['model']} {record['dtype']}", [record["decode_tokens_per_second"]]
    suffix = {"decode, tok/s": "", "deep decode, tok/s": "\n8,192 tokens deep"}.get(record["figure"])
    rates = [rate for rate in (record["torchwick"], record["peer"]) if rate]
    return None if suffix is None else (f"{record['shape']} {record['dtype']}{suffix}", rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=argparse.FileType())
    parser.add_argument("picture")
    parser.add_argument("--title", default="Decode, tokens a second")
    options = parser.parse_args()

    groups = dict(filter(None, (bars_of(json.loads(line)) for line in options.figures)))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "torchwick", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7.5, 0.9 + 0.55 * len(groups)), layout="constrained")
    for side, (name, colour) in enumerate(COLOURS.items()):
        bars = {row + 0.4 * side: rates[side] for row, rates in enumerate(groups.values()) if len(rates) > side}
        if bars:
            axes.bar_label(
                axes.barh(list(bars), list(bars.values()), 0.38, color=colour, label=name), fmt="{:,.0f}", padding=3
            )
    axes.set_yticks([row + 0.2 for row in range(len(groups))], list(groups))
    axes.set(title=options.title, xticks=[], xmargin=0.08)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()

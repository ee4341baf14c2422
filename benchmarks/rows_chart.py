"""Draws the rate against the rows of a step, from the JSON lines of `compare.py --works few_rows --json`."""

import argparse
import json
import re
from collections import defaultdict

import matplotlib.pyplot as plt
from chart import COLOURS, save


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=argparse.FileType())
    parser.add_argument("picture")
    options = parser.parse_args()

    rates: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for record in map(json.loads, options.figures):
        if batch := re.fullmatch(r"batch of (\d+), ms", record.get("figure", "")):
            for name, milliseconds in ({"torchwick": record["torchwick"]} | record["peers"]).items():
                rates[f"{record['shape']} {record['dtype']}"][name][int(batch[1])] = 1000 * int(batch[1]) / milliseconds

    figure, panels = plt.subplots(1, len(rates), sharey=True, squeeze=False, figsize=(9, 3.2), layout="constrained")
    for axes, (model, sides) in zip(panels[0], rates.items(), strict=True):
        for name, by_rows in sides.items():
            axes.loglog(*zip(*sorted(by_rows.items()), strict=True), marker=".", color=COLOURS[name], label=name)
        axes.set(title=model, xlabel="rows in a step")
        axes.set_xticks([1, 4, 16, 64, 256], ["1", "4", "16", "64", "256"])
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel("tokens a second, in all")
    panels[0, 0].legend(frameon=False, loc="lower right")
    save(figure, options.picture)


if __name__ == "__main__":
    main()

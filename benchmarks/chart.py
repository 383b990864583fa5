"""Draws the README's chart from a CSV: python -m benchmarks.chart CSV SVG"""

import csv
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

# Each bar's label, then the section and the start of the names of its cases.
_BARS = {
    "SiLU": ("families", "silu"),
    "PReLU": ("families", "prelu"),
    "threshold": ("families", "threshold"),
    "affine grid": ("families", "affine_grid"),
    "binary cross-entropy": ("families", "bce"),
    "packing and unpacking formats": ("packing", ""),
    "fused operators": ("fused", ""),
    "Llama step, float32": ("training", "llama step float32"),
    "ResNet-18 step, float32": ("training", "resnet18 step float32"),
    "decoding, batch 1": ("decoding", "llama 135M batch 1 "),
    "decoding, batch 16": ("decoding", "llama 135M batch 16 "),
    "the calls of language models": ("model-calls", ""),
    "operators on 4x4 tensors": ("overhead", ""),
}
_PEERS = {"aten": ("against eager PyTorch", "#1f6feb"), "inductor": ("against Inductor", "#9ec5fe")}


def _ratios(rows: list[dict[str, str]]) -> dict[tuple[str, str], float]:
    """The geometric mean for each bar and peer."""
    times: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for row in (row for row in rows if row["seconds"]):
        who = "aten" if row["contender"] == "cpu" else row["contender"]
        times[row["section"], row["case"]][who] = float(row["seconds"])
    ratios = defaultdict(list)
    for label, (wanted, start) in _BARS.items():
        for (section, case), seconds in times.items():
            if section == wanted and case.startswith(start):
                for peer in _PEERS.keys() & seconds.keys():
                    ratios[label, peer].append(seconds[peer] / seconds["npu"])
    return {key: statistics.geometric_mean(values) for key, values in ratios.items()}


def draw(table: Path, picture: Path) -> None:
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    ratios, figure = _ratios(rows), Figure(figsize=(8, 4.6), layout="constrained")
    if not ratios:
        raise SystemExit(f"{table} has none of the sections that the chart shows.")
    axes = figure.subplots()
    processors = (row["case"] for row in rows if row["section"] == "processor")
    figure.suptitle(next(processors, ""), size=9, parse_math=False)
    for shift, (peer, (legend, colour)) in zip((-0.2, 0.2), _PEERS.items(), strict=True):
        bars = {
            place + shift * ((label, "inductor") in ratios): ratios[label, peer]
            for place, label in enumerate(_BARS)
            if (label, peer) in ratios
        }
        lengths = [ratio - 1 for ratio in bars.values()]
        drawn = axes.barh(list(bars), lengths, 0.4, left=1, color=colour, label=legend)
        axes.bar_label(drawn, [f"{ratio:#.3g}x" for ratio in bars.values()], padding=3, size=8)
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(range(len(_BARS)), _BARS)
    axes.set(
        xlim=(0.5, 70), xlabel="speed of npu beside the same CPU (geometric mean of the cases)"
    )
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))

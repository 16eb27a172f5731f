#!/usr/bin/env python3
"""Draws docs/compile_time.svg from the rows for prefill in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
LAYERS = (8, 32, 80)
COLOURS = {
    "`torch.compile`": "#777777",
    "The backend": "#c77700",
    "`compile()` on each layer": "#009e73",
    "`refold.compile`": "#0060c0",
}


def seconds(page: str, method: str) -> list[float]:
    row = re.findall(rf"^\| {re.escape(method)} \|(.*)", page, re.MULTILINE)[0]
    return [float(cell.split()[0]) for cell in row.split("|")[: len(LAYERS)]]


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "refold", "font.size": 11})
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for method, colour in COLOURS.items():
        label = method.replace("`", "").replace("The backend", 'torch.compile(backend="refold")')
        axes.plot(LAYERS, seconds(page, method), "o-", color=colour, label=label)
    axes.set(xlabel="Layers of a narrow Llama", ylabel="CPU seconds to compile", xticks=LAYERS)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "compile_time.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

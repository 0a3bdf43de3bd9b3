"""Draw the `rules` suite: `python -m bench.chart RESULTS.jsonl OUT.png`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from bench.suites import RULES


def main(results: Path, out: Path) -> None:
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    ratios = {
        (r["model"], r["name"]): r["ratio"] for r in rows if r["suite"] == "rules" and "ratio" in r
    }
    models = list(dict.fromkeys(model for model, _ in ratios))
    figure = Figure((3 + 3 * len(models), 4.6), layout="constrained")
    panels = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)[0]
    for axes, model in zip(panels, models, strict=True):
        for shift, label, prefix in ((-0.2, "opake_compile", ""), (0.2, "Opake", "opake ")):
            values = [ratios[model, prefix + name] for name in RULES]
            bars = axes.barh([at + shift for at in range(len(RULES))], values, 0.4, label=label)
            axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
        axes.axvline(1, color="black", linewidth=0.7, zorder=0)
        axes.set(title=model, xscale="log", xlim=(0.3, 200))
        axes.xaxis.set_major_formatter("{x:g}")
    panels[0].set_yticks(range(len(RULES)), list(RULES))
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.supxlabel("step time over that of torch's fused AdamW (less is better)")
    figure.savefig(out, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what --out wrote")
    parser.add_argument("out", type=Path)
    main(**vars(parser.parse_args()))

"""Draws the results that `python -m benchmarks` wrote: how many times as fast as JAX each runs."""

import argparse
import json
import pathlib
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import gain

STYLE = {"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9}  # Text, and stable ids.


def draw(results: dict[str, Any]) -> Figure:
    cases = sorted(results["cases"], key=lambda case: gain(case, "auto"))
    figure = Figure(figsize=(8, 1.3 + 0.24 * len(cases)), layout="constrained")
    axes = figure.subplots()
    axes.use_sticky_edges = False
    ours = [gain(case, "auto") for case in cases]
    names = [case["name"] for case in cases]
    axes.barh(names, [x - 1 for x in ours], 0.7, left=1, color="#5c9ded", label="jax_cudnn_ops")
    for row, x in enumerate(ours):
        axes.text(1.01, row, f"{x:#.3g}", va="center", transform=axes.get_yaxis_transform())
    if torch := {
        case["name"]: gain(case, "torch") for case in cases if "torch" in case["contenders"]
    }:
        axes.scatter(list(torch.values()), list(torch), 16, "#d9480f", marker="D", label="PyTorch")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel(f"Times as fast as Flax, Optax or plain JAX, on one {results['device']}")
    axes.set_ylim(-0.7, len(cases) - 0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=pathlib.Path)
    parser.add_argument("image", type=pathlib.Path, help="an .svg or .png file to write")
    args = parser.parse_args()
    try:
        with matplotlib.rc_context(STYLE):
            figure = draw(json.loads(args.results.read_text()))
            figure.savefig(args.image, metadata={"Date": None, "Creator": None})
    except (KeyError, OSError, TypeError, ValueError) as error:
        parser.error(f"cannot draw {args.results}: {error!r}")


if __name__ == "__main__":
    main()

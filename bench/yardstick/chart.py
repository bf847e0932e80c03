"""Draws kiln's speed-up at large sizes, for each device, from the --json files of `run.py`."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import report


def speed_ups(results: report.Record) -> dict[str, float]:
    metric = "device_s" if results["machine"]["gpu"] else "wall_s"
    groups = defaultdict(list)
    for case in results["cases"]:
        if case["size"] == "large":
            groups[case["workload"]].append(case)
    rows = {name: report.speed_row(cases, metric, None) for name, cases in groups.items()}
    return {name: x for name, row in rows.items() if isinstance(x := row["kiln speed-up"], float)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()

    devices: dict[str, dict[str, float]] = defaultdict(dict)
    for path in args.runs:
        results = json.loads(path.read_text())
        devices[results["machine"]["gpu"] or "Host"] |= speed_ups(results)
    names = list({name: None for ratios in devices.values() for name in ratios})

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 1 + 0.25 * len(names)), layout="constrained")
    height = 0.8 / len(devices)
    for i, (device, ratios) in enumerate(devices.items()):
        places = [names.index(name) - 0.4 + (i + 0.5) * height for name in ratios]
        axes.barh(places, [x - 1 for x in ratios.values()], height, left=1, label=device)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 4, 8, 16, 32]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_yticks(range(len(names)), names)
    axes.set(
        ylim=(len(names) - 0.5, -0.5), xlabel="Best peer's time / kiln's. Left of 1 is a loss."
    )
    axes.grid(axis="x", alpha=0.3)
    axes.legend()
    figure.savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    main()

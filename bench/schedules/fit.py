"""Fits the cost model's weights to measured times, and reports how well it then chooses.

schedules_bench count ... < times.jsonl | python bench/schedules/fit.py [--write HEADER]
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

Floats = NDArray[np.float64]
OVERLAP = 3  # kOverlap.
NOMINAL_PULL = 0.3  # Towards weights of 1, where the times say little.


class Times:
    """The trials that still have counts, by case."""

    def __init__(self, trials: list[dict[str, Any]], resources: list[int]) -> None:
        # Of a trial that was timed several times, the quickest is the least disturbed.
        slowest_first = sorted(trials, key=lambda trial: -trial["microseconds"])
        least = {(t["case"], *t["schedules"]): t for t in slowest_first if "launches" in t}
        self.trials = list(least.values())
        self.names, self.case = np.unique([t["case"] for t in self.trials], return_inverse=True)
        self.measured = np.array([trial["microseconds"] for trial in self.trials])
        self.counts = np.array([each for trial in self.trials for each in trial["launches"]])
        self.owner = np.repeat(
            np.arange(len(self.trials)), [len(t["launches"]) for t in self.trials]
        )
        self.compile_time = np.bincount(self.owner, 0.5 + self.counts[:, 1])
        self.resource = np.eye(max(resources) + 1)[resources]
        self.best = np.full(len(self.names), np.inf)
        np.minimum.at(self.best, self.case, self.measured)

    def estimate(self, weights: Floats) -> Floats:
        times = (self.counts * weights) @ self.resource
        each = times[:, 0] + np.linalg.norm(times[:, 1:], OVERLAP, axis=1)
        return np.bincount(self.owner, each).astype(np.float64)

    def chosen(self, weights: Floats) -> list[int]:
        estimates = self.estimate(weights) * self.compile_time**0.043  # As Weigh() ranks them.
        members = (np.flatnonzero(self.case == case) for case in range(len(self.names)))
        return [int(each[estimates[each].argmin()]) for each in members]


def fit(times: Times) -> Floats:
    """What matters is the order within a case, and most of all near its top."""
    slowdown = times.measured / times.best[times.case]

    def residuals(logs: Floats, care: Floats) -> Floats:
        errors = np.log(times.estimate(np.exp(logs)) / times.measured)
        level = np.bincount(times.case, errors * care) / np.bincount(times.case, care)
        return np.concatenate(
            [(errors - level[times.case]) * care, 0.5 * level, NOMINAL_PULL * logs]
        )

    logs = np.zeros(times.counts.shape[1])
    for turn in range(4):
        estimates = times.estimate(np.exp(logs))
        lowest = np.full(len(times.names), np.inf)
        np.minimum.at(lowest, times.case, estimates)
        # A slow schedule matters only if the model takes it for a fast one.
        care = 1 / (np.minimum(slowdown, estimates / lowest[times.case]) if turn else slowdown) ** 2
        logs = least_squares(
            residuals, logs, args=(care,), loss="soft_l1", f_scale=0.1, max_nfev=25
        ).x
    return np.asarray(np.exp(logs))


def report(title: str, times: Times, weights: Floats, others: dict[str, float], worst: int) -> None:
    chosen = times.chosen(weights)
    regret = times.measured[chosen] / times.best
    error = np.abs(np.log(times.estimate(weights)[chosen] / times.measured[chosen]))
    print(
        f"{title}: {len(chosen)} cases; the choice is within 10% of the best in "
        f"{np.mean(regret <= 1.1):.0%}, {np.exp(np.log(regret).mean()):.3f} times it on average; "
        f"the median estimate is off by {np.expm1(np.median(error)):.0%}"
    )
    gains = defaultdict(list)
    for name, trial in zip(times.names, chosen, strict=True):
        if name in others:
            for group in (name.split("-")[0], "all"):
                gains[group].append(np.log(others[name] / times.measured[trial]))
    if gains:
        print(
            "  over the other build:", *(f"{k} {np.exp(np.mean(v)):.2f}" for k, v in gains.items())
        )
    for case in np.argsort(-regret)[:worst]:
        best = np.flatnonzero((times.case == case) & (times.measured == times.best[case]))[0]
        print(f"  {regret[case]:.2f} {times.names[case]}")
        for trial in (chosen[case], best):
            schedules = "; ".join(times.trials[trial]["schedules"])
            print(f"    {times.measured[trial]:9.1f} us  {schedules}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="the header that holds the weights")
    parser.add_argument("--column", type=int, default=0, help="which of each count's weights")
    parser.add_argument("--judge", action="store_true", help="report on today's weights only")
    parser.add_argument("--worst", type=int, default=0, help="list so many of the worst choices")
    options = parser.parse_args()
    header, *trials = map(json.loads, sys.stdin)
    names, resources, values = zip(*header, strict=True)
    others = {t["case"]: t["microseconds"] for t in trials if t["schedules"] is None}
    for trial in trials:
        if trial.get("disagrees"):
            print("wrong result:", trial["case"], trial["schedules"])

    everything, weights = Times(trials, list(resources)), np.array(values)
    report("today", everything, weights, others, options.worst * options.judge)
    if options.judge:
        return
    held_out = set(everything.names[::4])
    some, rest = (
        Times([t for t in trials if (t["case"] in held_out) == held], list(resources))
        for held in (False, True)
    )
    report("fitted, on other cases", rest, fit(some), others, 0)
    weights = fit(everything)
    report("fitted to all", everything, weights, others, options.worst)
    print(*(f"{name}={weight:.3g}" for name, weight in zip(names, weights, strict=True)))
    if options.write:
        text = options.write.read_text()
        for name, weight in zip(names, weights, strict=True):
            before = rf"X\({name}, +\w+, +(?:[^,]+, ){{{options.column}}}"
            text = re.sub(rf"({before})[^,)]+", rf"\g<1>{weight:.3g}", text)
        options.write.write_text(text)


if __name__ == "__main__":
    main()

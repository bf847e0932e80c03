"""Draws computations at random shapes, and times kiln beside eager mode and Inductor.

A fixed list of workloads gets tuned to. Here each seed gives new shapes, so the figures show what
the compiler does on shapes that nobody looked at. Times are wall time on the host, and busy time on
a GPU. KILN_RECORD=FOLDER saves the graphs. The exit status is 1 if kiln failed on a case.
"""

import argparse
import dataclasses
import json
import math
import os
import random
import re
import sys
import time
from pathlib import Path

import summary
from cases import ADDED, EVERYDAY, Record, Settings, family_of, names_of, of_peers
from pool import Failure, Pool

_ENVIRONMENT = {
    # Otherwise each worker starts a pool of its own, which imports PyTorch again.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # With symbolic extents, a hit would bring kernels that were tuned to another case's sizes.
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    # Workers are killed at the end, and Python then warns that it has cleaned up after them.
    "PYTHONWARNINGS": "ignore:resource_tracker",
}
_FEWEST_ELEMENTS = 4096  # Some families draw rows of half as many.


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--seed", type=int, default=0)
    add("--count", type=int, default=96, help="cases of the everyday families")
    add("--added", type=int, help="cases of the added ones (default: half as many of each)")
    add("--only", nargs="+", choices=EVERYDAY + ADDED, metavar="FAMILY", help="skip the others")
    add("--case", nargs="+", metavar="NAME", help="run just these, such as 1/17 or 1/+3")
    add("--symbolic", action="store_true", help="compile with every extent symbolic")
    add("--elements", type=int, help="the least size of a case (default: 2^22, or 2^25 on a GPU)")
    add("--jobs", type=int, default=1, help="processes that compile side by side")
    add("--seconds", type=float, default=math.inf, help="report what is done by then")
    add("--timeout", type=float, default=60, help="seconds to compile one form of one case")
    add("--json", type=Path, metavar="FILE", help="write the results here, as they come")
    add("--peers", type=Path, metavar="FILE", help="reuse the peers' times from this --json file")
    add("--report", type=Path, metavar="FILE", help="run nothing; print this --json file")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be positive")
    if options.elements is not None and options.elements < _FEWEST_ELEMENTS:
        parser.error(f"--elements must be at least {_FEWEST_ELEMENTS}")
    if not all(re.fullmatch(r"-?\d+/\+?\d+", name) for name in options.case or ()):
        parser.error("a case is named SEED/NUMBER, or SEED/+NUMBER in the added families")
    if options.added is None:
        options.added = options.count // (2 * len(EVERYDAY)) * len(ADDED)
    return options


def chosen_names(options: argparse.Namespace) -> list[str]:
    """Shuffled, so that a run that is cut short is still a fair sample."""
    names = dict.fromkeys(options.case or names_of(options.seed, options.count, options.added))
    kept = [name for name in names if not options.only or family_of(name) in options.only]
    return random.Random(0).sample(kept, len(kept))


class EarlierPeers:
    """The peers' times in an earlier run, by case."""

    def __init__(self, path: Path | None, settings: Settings) -> None:
        self.records: dict[str, Record] = {}
        if path is None:
            return
        results = json.loads(path.read_text())
        if Settings(**results["settings"]) != settings:
            sys.exit(f"{path} was run with other settings: {results['settings']}")
        self._path, self._machine = path, results["machine"]
        self.records = {x["case"]: x for x in results["cases"] if of_peers(x["seconds"])}

    def complete(self, record: Record, machine: Record) -> None:
        if (earlier := self.records.get(record["case"])) is None or "what" not in record:
            return
        if machine != self._machine:
            sys.exit(f"{self._path} is from another machine: {self._machine}, not {machine}")
        if earlier["what"] != record["what"]:
            sys.exit(f"in {self._path}, {record['case']} is another case: {earlier['what']}")
        record["seconds"] |= of_peers(earlier["seconds"])
        record["errors"] |= of_peers(earlier["errors"])
        record["peers_from"] = str(self._path)


def save(results: Record, path: Path) -> None:
    """A run that is killed leaves a whole file."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def run(options: argparse.Namespace) -> Record:
    start, names = time.time(), chosen_names(options)
    settings = Settings(options.device, options.elements, options.symbolic)
    peers = EarlierPeers(options.peers, settings)
    os.environ.update(_ENVIRONMENT | os.environ)
    pool = Pool(settings, options.jobs, options.timeout, start + options.seconds)
    records: dict[str, Record] = {}

    def results() -> Record:
        return {
            "settings": dataclasses.asdict(settings),
            "machine": pool.machine,
            "bandwidth": pool.bandwidth,
            "seconds": time.time() - start,
            "cases": list(records.values()),
            "not_run": [name for name in names if name not in records],
        }

    for name, outcome in pool.run(names, without_peers=peers.records):
        if isinstance(outcome, Failure):
            outcome = {"seconds": {}, "errors": {"all forms": str(outcome)}}
        record = records[name] = {"case": name, "family": family_of(name), **outcome}
        peers.complete(record, pool.machine)
        record |= summary.figures(record, pool.bandwidth)
        if options.json:
            save(results(), options.json)
    return results()


def main() -> int:
    options = parse_options()
    results = json.loads(options.report.read_text()) if options.report else run(options)
    print(summary.render(results), flush=True)
    failed = any(
        "speedup" not in x or x["errors"] != of_peers(x["errors"]) for x in results["cases"]
    )
    return int(failed or not results["cases"])


if __name__ == "__main__":
    sys.exit(main())

"""Compares kiln with the reference on random graphs, and prints each failure cut down.

python -m tests.reference --target host --seeds 0:500 --jobs 2
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from .cases import Case, random_case
from .judge import Judge
from .shrink import shrink
from .steps import FIRST_STEPS, STEPS

SKIPPED = 4  # As CTest is told.


def _seeds(text: str) -> range | list[int]:
    if ":" in text:
        return range(*map(int, text.split(":")))
    return [int(seed) for seed in text.split(",")]


def _save(case: Case, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "graph.json").write_text(case.graph_text())
    for name, tensor in case.inputs.items():
        stored = tensor.stored()
        # A .npy file holds bf16 and fp8 as their bits.
        is_native = stored.dtype.type.__module__ == "numpy"
        np.save(folder / name, stored if is_native else stored.view(f"u{stored.itemsize}"))


def _judge_seeds(seeds, options: argparse.Namespace) -> tuple[int, int, list[int]]:
    """How many seeds passed, how many the simulator could not run, and which failed."""
    deadline, passed, skipped, failed = time.monotonic() + options.seconds, 0, 0, []
    with closing(Judge(options.target)) as judge:
        for seed in seeds:
            if time.monotonic() > deadline:
                break
            case = random_case(seed, FIRST_STEPS if options.first_steps else STEPS)
            judge.schedule_seed = seed if options.draw_schedules else None
            failure = judge.check(case)
            if failure is None:
                passed += 1
                continue
            if failure.kind == "Unsupported":
                skipped += 1
                continue
            failed.append(seed)
            graph = ""
            if len(failed) <= options.shrink:
                case, failure = shrink(case, failure, judge.check)
                graph = f"\n{case.describe()}\n"
            print(f"seed {seed}: {failure.kind}: {failure.detail}{graph}", flush=True)
            if options.keep:
                _save(case, options.keep / str(seed))
    return passed, skipped, failed


def _has_gpu() -> bool:
    import kiln

    try:
        kiln.to_gpu(np.zeros(1))
    except kiln.UnavailableError:
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--target", default="host", help="host, host:x86-64-v3, cuda, simulated:sm_90"
    )
    parser.add_argument("--seeds", type=_seeds, default=range(100), help="FIRST:END, or A,B,C")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no later seed")
    parser.add_argument("--shrink", type=int, default=5, help="failures that each job cuts down")
    parser.add_argument("--keep", type=Path, help="a folder for failures, as files for `kiln run`")
    parser.add_argument("--draw-schedules", action="store_true", help="overrule the cost model")
    parser.add_argument("--first-steps", action="store_true", help="as past failures were drawn")
    options = parser.parse_args()

    shares = [options.seeds[job :: options.jobs] for job in range(options.jobs)]
    with ProcessPoolExecutor(options.jobs) as pool:
        if options.target.startswith("cuda") and not pool.submit(_has_gpu).result():
            print("skipped: there is no GPU")
            return SKIPPED
        results = list(pool.map(_judge_seeds, shares, [options] * options.jobs))
    passed, skipped = (sum(result[i] for result in results) for i in (0, 1))
    failed = sorted(seed for *_, seeds in results for seed in seeds)
    print(f"{passed} passed, {skipped} skipped, {len(failed)} failed", ",".join(map(str, failed)))
    return 1 if failed else SKIPPED if skipped and not passed else 0


if __name__ == "__main__":
    sys.exit(main())

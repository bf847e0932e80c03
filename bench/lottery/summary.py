"""Turns a run's results into Markdown tables. A speed-up is the best peer's time over kiln's."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from cases import ADDED, EVERYDAY, KILN, KILN_FIXED, KILN_UNHINTED, Record, of_peers

sys.path.append(str(Path(__file__).parent.parent / "yardstick"))
from report import Cell, table

_LOSS = 0.9  # A speed-up under this is a loss, and not noise.


def figures(record: Record, bandwidth: float | None) -> Record:
    """What a case's times come to. The ceiling is to move each input and output once."""
    seconds, peers = record["seconds"], of_peers(record["seconds"])
    if KILN not in seconds or not peers:
        return {}
    peer = min(peers, key=peers.__getitem__)
    fixed = seconds.get(KILN_FIXED)
    return {
        "peer": peer,
        "speedup": peers[peer] / seconds[KILN],
        "ceiling": record["bytes"] / bandwidth / seconds[KILN] if bandwidth else None,
        "over_fixed": seconds[KILN] / fixed if fixed else None,
        "unhinted": seconds[KILN_UNHINTED] / fixed if fixed and KILN_UNHINTED in seconds else None,
    }


def _percent(share: float | None) -> Cell:
    return None if share is None else f"{share:.0%}"


def _geomean(values: Sequence[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None


def _case_row(record: Record) -> dict[str, Cell]:
    return {
        "speed-up": record["speedup"],
        "of ceiling": _percent(record["ceiling"]),
        "kiln, µs": 1e6 * record["seconds"][KILN],
        "time over fixed": record["over_fixed"],
        "without hints": record["unhinted"],
        "best peer": record["peer"],
        "case": f"{record['case']} {record['family']} {record['what']}",
        "in ATen": ", ".join(record["in_aten"]) or None,
    }


def _group_row(title: str, records: Sequence[Record]) -> dict[str, Cell]:
    speedups, ceilings, over_fixed, unhinted = (
        [record[key] for record in records if record.get(key)]
        for key in ("speedup", "ceiling", "over_fixed", "unhinted")
    )
    losses = sum(x < _LOSS for x in speedups) / len(speedups) if speedups else None
    failed = len(records) - len(speedups)
    return {
        "family": title,
        "cases": str(len(records)),
        "failed": str(failed) if failed else None,
        "geomean": _geomean(speedups),
        f"under {_LOSS}": _percent(losses),
        "worst": min(speedups, default=None),
        "of ceiling": _percent(_geomean(ceilings)),
        "time over fixed: geomean": _geomean(over_fixed),
        "time over fixed: worst": max(over_fixed, default=None),
        "without hints: geomean": _geomean(unhinted),
        "without hints: worst": max(unhinted, default=None),
    }


def _parts(results: Record) -> Iterator[str]:
    records = results["cases"]
    timed = sorted((x for x in records if "speedup" in x), key=lambda x: -x["speedup"])
    if timed:
        yield table("Cases", [_case_row(record) for record in timed], geomean=False)
    if errors := [(x, *error) for x in records for error in x["errors"].items()]:
        yield "\n".join(f"- {x['case']} {x['family']}, {form}: {why}" for x, form, why in errors)
    for title, families in (("Everyday families", EVERYDAY), ("Added families", ADDED)):
        groups = {family: [x for x in records if x["family"] == family] for family in families}
        groups["**all**"] = [x for x in records if x["family"] in families]
        if rows := [_group_row(name, members) for name, members in groups.items() if members]:
            yield table(title, rows, geomean=False)

    machine = ", ".join(f"{key}: {value}" for key, value in results["machine"].items())
    notes = [f"{len(records)} cases in {results['seconds']:.0f} s ({machine})."]
    if results["settings"]["symbolic"]:
        notes.append("kiln and Inductor compiled with symbolic extents.")
    if reused := sum("peers_from" in record for record in records):
        notes.append(f"For {reused} cases the peers' times are from an earlier run.")
    if weakened := sum(bool(of_peers(x["errors"])) for x in timed):
        notes.append(f"In {weakened} cases a peer's form failed, which may flatter kiln.")
    if results["not_run"]:
        notes.append(f"{len(results['not_run'])} cases were not run.")
    yield " ".join(notes)


def render(results: Record) -> str:
    return "\n\n".join(_parts(results))

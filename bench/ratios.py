"""Sets each workload's two timings side by side."""

from collections.abc import Iterable
from typing import Any

Row = dict[str, Any]


def pair_up(timings: Iterable[Row]) -> list[Row]:
    """One row for each workload. `ratio` is our median over the peer's, or None unless both sides passed."""
    workloads: dict[str, Row] = {}
    for timing in timings:
        name = timing["workload"]
        row = workloads.setdefault(name, {"workload": name, "ours": None, "peer": None, "ratio": None})
        row[timing["side"]] = {key: value for key, value in timing.items() if key not in ("workload", "side")}
        if all(side and side["passed"] for side in (row["ours"], row["peer"])):
            row["ratio"] = row["ours"]["seconds"]["median"] / row["peer"]["seconds"]["median"]
    return list(workloads.values())


def table(rows: list[Row]) -> list[str]:
    width = max(len(row["workload"]) for row in rows)
    lines = [f"{'median':<{width}} {'ours, ms':>11} {'peer, ms':>11} {'ours/peer':>10}"]
    for row in rows:
        ratio = "-" if row["ratio"] is None else f"{row['ratio']:.3g}"
        line = f"{row['workload']:<{width}} {_median(row['ours']):>11} {_median(row['peer']):>11} {ratio:>10}"
        if row["ours"] and "cpu_bound" in row["ours"]:
            line += f"   processor time {row['ours']['cpu_ratio']:.2f}x, bound {row['ours']['cpu_bound']}x"
        lines.append(line)
    return lines


def _median(side: Row | None) -> str:
    if side is None:
        return "-"
    return f"{side['seconds']['median'] * 1e3:.3f}" if side["passed"] else "FAILED"

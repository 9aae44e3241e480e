"""Turns the newest result of each device in bench/results into the tables and plots of docs/performance.md."""

import hashlib
import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from bench import tables
from bench.pages import rewrite
from bench.stage import ROOT
from tritonops.diagnostics.benchmark import plots as timing_plots
from tritonops.diagnostics.benchmark import results
from tritonops.diagnostics.benchmark.results import Result

RESULTS, PAGE = ROOT / "bench/results", ROOT / "docs/performance.md"


def newest_of_each_device(folder: Path) -> list[Result]:
    """GPUs first. A run that measured nothing replaces none."""
    loaded = sorted(map(results.load, folder.glob("*.json")), key=lambda result: result["date"])
    newest = {tables.slug(result): result for result in loaded if result["benchmarks"]}
    return sorted(newest.values(), key=lambda result: (tables.on_cpu(result), tables.slug(result)))


def panels(result: Result) -> timing_plots.Panels:
    found: timing_plots.Panels = {}
    for row in result["benchmarks"]:
        if row["sweep"] and row["passed"]:
            lines = found.setdefault((f"{row['op']}, {row['direction']}", row["sweep"]["unit"]), {})
            for name, cost in (tables.our_name(result), row["ours"]), *((p["name"], p["cost"]) for p in row["peers"]):
                if cost:
                    lines.setdefault(name, []).append((row["sweep"]["size"], *timing_plots.quartiles(cost)))
    return found


def digest(result: Result) -> str:
    """Of what the plot shows. It is stored in the image, whose pixels vary with matplotlib's version."""
    return hashlib.sha256(json.dumps([tables.title(result), list(panels(result).items())]).encode()).hexdigest()


def plot_name(result: Result) -> str:
    return f"plots/sweeps-{tables.slug(result)}.png"


def updated_text(page: Path, shown: list[Result]) -> str:
    parts = ["No GPU has been measured."] if all(map(tables.on_cpu, shown)) else []
    for result in shown:
        parts.append(tables.section(result, brief=tables.on_cpu(result)))
        parts.append(f"Every workload is in [the result file](../bench/results/{tables.file_name(result)}).")
        if panels(result):
            parts.append(f"![Size sweeps. {tables.title(result)}]({plot_name(result)})")
    return rewrite(page, "make figures", parts)


def write(folder: Path, page: Path) -> None:
    shown = newest_of_each_device(folder)
    text = updated_text(page, shown)
    drawn = {page.parent / plot_name(result): result for result in shown if panels(result)}
    for path, result in drawn.items():
        path.parent.mkdir(exist_ok=True)
        figure = timing_plots.sweeps(tables.title(result), panels(result), "CPU" if tables.on_cpu(result) else "GPU")
        figure.savefig(path, dpi=90, metadata={"Description": digest(result)})
        plt.close(figure)
    for stale in set(page.parent.glob("plots/sweeps-*.png")) - set(drawn):
        stale.unlink()
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    try:
        write(RESULTS, PAGE)
    except ValueError as error:
        sys.exit(str(error))

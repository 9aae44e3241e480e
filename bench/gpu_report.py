"""Runs the tests and the benchmarks on the GPU within a time limit, and writes one result file."""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from bench import ratios
from bench.stage import ROOT, run_stage
from tritonops.testing import machine

FORMAT_VERSION = 1
TESTS_SHARE = 0.7  # of the time limit, so that slow tests can't starve the benchmarks


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu_report", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--tests", type=shlex.split, default="tests", help="pytest arguments that select the tests")
    parser.add_argument("--benchmarks", type=shlex.split, default="bench", help="the same for the benchmarks")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16), help="test processes")
    parser.add_argument("--time-limit", type=float, default=540, help="seconds for both stages together")
    parser.add_argument("--output-dir", type=Path, default=ROOT / "bench/results", help="where the result file goes")
    parser.add_argument("--cpu", action="store_true", help="run without a GPU; use it with a narrow selection")
    return parser.parse_args(argv)


def stage_environment(on_cpu: bool) -> dict[str, str]:
    """The caller's, less whatever would keep the kernels off the GPU or alter pytest; tritonops is this checkout's."""
    dropped = ("TRITON_INTERPRET", "TRITONOPS_BACKEND", "PYTEST_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    paths = [str(ROOT), str(ROOT / "reference"), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})


def commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):  # no git, or a copy without history
        return None


def write(report: dict[str, Any], path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(path)


def main(argv: list[str] | None = None) -> int:
    start, now, options = time.monotonic(), datetime.now(timezone.utc), parse(argv)
    device = torch.device("cpu") if options.cpu else machine.best_device()
    if device.type == "cpu" and not options.cpu:
        print(f"No GPU is visible to torch {torch.__version__}. Try `make test` and `make bench`.", file=sys.stderr)
        return 2

    parallel = [f"--numprocesses={options.workers}", "--dist=worksteal", "-p", "no:benchmark"]
    stages = {
        "tests": ([*parallel, "--ignore=tests/test_targets.py"], options.tests, TESTS_SHARE),
        "benchmarks": (["--benchmark-quiet"], options.benchmarks, 1),
    }
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "date": now.isoformat(timespec="seconds"),
        "commit": commit(),
        **machine.describe(device),
        "passed": False,
        "stages": {},
        "benchmarks": [],
    }
    device_slug = "-".join(re.findall(r"[a-z0-9]+", report["device"]["name"].lower()))
    path = options.output_dir / f"{device_slug}-{now:%Y%m%d-%H%M%S}.json"
    options.output_dir.mkdir(parents=True, exist_ok=True)
    write(report, path)

    for name, (arguments, selection, share) in stages.items():
        seconds = start + share * options.time_limit - time.monotonic()
        stage = run_stage([*arguments, *selection], seconds, stage_environment(options.cpu))
        report["benchmarks"] += ratios.pair_up(stage.pop("timings"))
        report["stages"][name] = {"selection": selection, **stage}
        report["passed"] = [done["status"] for done in report["stages"].values()] == ["passed"] * len(stages)
        write(report, path)
        if stage["status"] == "interrupted":
            break

    print()
    for name, stage in report["stages"].items():
        counts = ", ".join(f"{count} {outcome}" for outcome, count in stage["counts"].items())
        print(f"{name}: {stage['status']} after {stage['seconds']} s ({counts})")
    print(f"result: {path}")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # end as on Ctrl-C: stop the stage, keep its results
    sys.exit(main())

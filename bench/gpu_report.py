"""Runs the tests and the benchmarks on the GPU within a time limit, and writes one result file."""

import argparse
import os
import shlex
import sys
import time
from pathlib import Path

import torch

from bench.report import Report, end_on_sigterm_as_on_ctrl_c
from bench.stage import ROOT
from tritonops.testing import machine

TESTS_SHARE = 0.7  # of the time limit, so that slow tests can't starve the benchmarks
TIMING_SECONDS = 180  # kept for the benchmarks themselves: peers are compiled only in the time beyond it
# Neither needs a GPU. The second would find the docs out of step with an earlier report's file.
IGNORED = ("tests/test_targets.py", "tests/test_bench_results.py")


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


def main(argv: list[str] | None = None) -> int:
    start, options = time.monotonic(), parse(argv)
    device = torch.device("cpu") if options.cpu else machine.best_device()
    if device.type == "cpu" and not options.cpu:
        print(f"No GPU is visible to torch {torch.__version__}. Try `make test` and `make bench`.", file=sys.stderr)
        return 2

    def seconds_left(share: float) -> float:
        return start + share * options.time_limit - time.monotonic()

    report = Report(device, options.output_dir, stage_count=2)
    parallel = [f"--numprocesses={options.workers}", "--dist=worksteal", *(f"--ignore={path}" for path in IGNORED)]
    if report.run("tests", parallel, options.tests, seconds_left(TESTS_SHARE)) != "interrupted":
        compiling = 0 if options.cpu else max(seconds_left(1) - TIMING_SECONDS, 0)
        report.run("benchmarks", [f"--compile-seconds={compiling:.0f}"], options.benchmarks, seconds_left(1))
    return report.finish()


if __name__ == "__main__":
    end_on_sigterm_as_on_ctrl_c()
    sys.exit(main())

"""Runs the tests and the benchmarks on the GPU within a time limit, and writes one result file.

A first pass checks and times every operator once, so that a run that is cut short has still covered them all.
A stage that fails or times out doesn't stop the next, and the file is saved every 2 s. The stages are:

  first tests       every sample of the case table, in parallel, until 30% of the time limit
  first benchmarks  each operator's first forward and backward workload, beside its eager peers
  tests             the suite, less two files that need no GPU, until 75% of the time limit
  benchmarks        every workload, steps and sweeps last; peers are compiled only in the time beyond 240 s

It installs nothing and needs no network. `make gpu-report` uses python3, or PYTHON=..., which needs torch, triton,
torchvision, numpy, tqdm, pillow, matplotlib, scikit-image, hypothesis, pytest and pytest-xdist. Tests that need any
other package are skipped without it. It keeps TRITONOPS_TUNING, and ignores TRITON_INTERPRET and TRITONOPS_BACKEND.

Each worker takes GPU memory of its own. Tests that allocate gigabytes run one at a time, and not on a card under 15 GB.

The exit status is 0 if all stages pass, and 1 if one fails, times out or is interrupted. Without a GPU it is 2, and
nothing is written.
"""

import argparse
import os
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from bench.report import Report, end_on_sigterm_as_on_ctrl_c
from bench.stage import ROOT
from tritonops.diagnostics import machine

# The shares of the time limit by which the tests end, so that a slow or hanging one can't starve the timings after it.
FIRST_TESTS_SHARE, TESTS_SHARE = 0.3, 0.75
FIRST_PASS = ("-m", "first_pass")
TIMING_SECONDS = 240  # kept for the benchmarks themselves: peers are compiled only in the time beyond it
# Neither needs a GPU. The second would find the docs out of step with an earlier report's file.
IGNORED = ("tests/contract/test_targets.py", "tests/project/test_bench_results.py")


class _Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Keeps the description's paragraphs, and shows the defaults."""


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report", description=__doc__, formatter_class=_Help)
    parser.add_argument("--tests", type=shlex.split, default="tests", help="pytest arguments that select the tests")
    parser.add_argument("--benchmarks", type=shlex.split, default="bench", help="the same for the benchmarks")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16), help="test processes")
    parser.add_argument("--time-limit", type=float, default=540, help="seconds for all stages together")
    parser.add_argument("--output-dir", type=Path, default=ROOT / "bench/results", help="where the result file goes")
    parser.add_argument("--cpu", action="store_true", help="run without a GPU; use it with a narrow selection")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    start, options = time.monotonic(), parse(argv)
    device = torch.device("cpu") if options.cpu else machine.best_device()
    if device.type == "cpu" and not options.cpu:
        print(f"No GPU is visible to torch {torch.__version__}. Try `make test` and `make bench`.", file=sys.stderr)
        return 2

    def left(share: float) -> float:
        return start + share * options.time_limit - time.monotonic()

    def stages() -> Iterator[str]:
        """Runs each, and yields its status. A narrow selection may have nothing in the first pass."""
        tests, benchmarks = options.tests, options.benchmarks
        parallel = [f"--numprocesses={options.workers}", "--dist=worksteal", *(f"--ignore={path}" for path in IGNORED)]
        yield report.run("first tests", [*parallel, *FIRST_PASS], tests, left(FIRST_TESTS_SHARE), may_be_empty=True)
        eager = ["--compile-seconds=0", *FIRST_PASS]
        yield report.run("first benchmarks", eager, benchmarks, left(1), may_be_empty=True)
        yield report.run("tests", parallel, tests, left(TESTS_SHARE))
        compiling = 0 if options.cpu else max(left(1) - TIMING_SECONDS, 0)
        yield report.run("benchmarks", [f"--compile-seconds={compiling:.0f}"], benchmarks, left(1))

    report = Report(device, options.output_dir, stage_count=4)
    for status in stages():
        if status == "interrupted":
            break
    return report.finish()


if __name__ == "__main__":
    end_on_sigterm_as_on_ctrl_c()
    sys.exit(main())

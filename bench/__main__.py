"""Runs the benchmarks and writes one result file. Other arguments go to pytest, such as `-k nms` or
`--benchmark-compare`.

Each workload is a group of pytest-benchmark, with a test for each contender and a GPU's figures in `extra_info`. A
test's name is its operator, pass, model, size and contender, so `-k "roi_align and backward and ours"` selects.

  --seconds          how long each contender's rounds go on, in place of --benchmark-max-time; default: 0.1
  --compile-seconds  how long the whole run may spend compiling peers; default: 600 on a GPU, 0 on a CPU
  --slow             on a CPU, add the largest workloads, steps and sweep sizes, which a GPU always runs

The file is named <device>-<UTC date and time>.json. `--output-dir bench/results` publishes it for `make figures`.
"""

import argparse
import sys
from pathlib import Path

from bench.report import Report, end_on_sigterm_as_on_ctrl_c
from bench.stage import ROOT
from tritonops.diagnostics import machine


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--output-dir", type=Path, default=ROOT / "build", help="where the result file goes")
    for option in "--seconds", "--compile-seconds":
        # pytest would take a value that stands apart for a path, and then never read the file that adds the option.
        parser.add_argument(
            option, action="append", dest="joined", default=[], type=f"{option}={{}}".format, metavar="S"
        )
    options, selection = parser.parse_known_args(argv)
    report = Report(machine.best_device(), options.output_dir, stage_count=1)
    defaults = ["--override-ini=testpaths=bench", "--benchmark-columns=median,iqr,rounds", "--benchmark-name=short"]
    report.run("benchmarks", defaults, [*selection, *options.joined])
    return report.finish()


if __name__ == "__main__":
    end_on_sigterm_as_on_ctrl_c()
    sys.exit(main())

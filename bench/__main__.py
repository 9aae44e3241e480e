"""Runs the benchmarks and writes one result file. Other arguments go to pytest, such as `-k nms` or
`--benchmark-compare`."""

import argparse
import sys
from pathlib import Path

from bench.report import Report, end_on_sigterm_as_on_ctrl_c
from bench.stage import ROOT
from tritonops.diagnostics import machine


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__, allow_abbrev=False)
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

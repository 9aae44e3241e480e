"""`python -m tritonops check`: its options, and its report as text."""

import argparse
import json
import os
import sys
from typing import Any

from tqdm import tqdm

from tritonops.diagnostics import machine, names, rendering
from tritonops.diagnostics.check.primitives import PRIMITIVES
from tritonops.diagnostics.check.report import ENTRIES, Row, check
from tritonops.diagnostics.runner import AGREES, CANNOT_TELL, DIFFERS, find_runner


def add_to(commands: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "check",
        help="run the case table on this machine's device",
        description="Compares each kernel with its reference, forward and backward, in float32 and once in each half "
        "type. First come a few of torch's own operators and a trivial Triton kernel: if one of those is wrong, our "
        "kernels aren't run. On a GPU the first run also compiles the kernels. Progress goes to stderr, and "
        "CUDA_VISIBLE_DEVICES chooses the GPU.",
    )
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help="such as nms; default: all")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--jobs", type=int, default=min(_cores(), 4), help="processes; default: %(default)s")
    return parser


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    operators = names.chosen(parser, options.operators, ENTRIES)
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {options.jobs}")
    runner = find_runner()
    where = f"Kernels run on: {runner.description if runner else 'nothing'}"
    where += ", because torch finds no GPU" if runner and machine.best_device().type == "cpu" else ""
    print(where, file=sys.stderr, flush=True)
    with tqdm(total=len(PRIMITIVES) + len(operators), unit="row", leave=False, mininterval=0) as bar:

        def progress(row: Row) -> None:
            bar.set_postfix_str(f"{row['name']}: {'ok' if row['passed'] else 'FAILED'}", refresh=False)
            bar.update()

        report = check(runner, operators, options.jobs, progress)
    print(json.dumps(report, indent=1) if options.json else _as_text(report, where))
    rows = report["primitives"] + report["operators"]
    return AGREES if report["passed"] else CANNOT_TELL if all(row["passed"] for row in rows) else DIFFERS


def _as_text(report: dict[str, Any], where: str) -> str:
    rows = report["primitives"] + report["operators"]
    table = [["", "result", "cases", "launches", "seconds"]] + [
        [
            row["name"],
            "ok" if row["passed"] else "FAILED",
            *(str(row[key] or "") for key in ("cases", "launches", "seconds")),
        ]
        for row in rows
    ]
    failures = [f"{row['name']} [{fault['case']}]: {fault['message']}" for row in rows for fault in row["failures"]]
    header = "\n".join([machine.summary(report), where, *report["notes"]])
    parts = [header, rendering.as_text(table), "\n".join(failures), report["verdict"]]
    return "\n\n".join(filter(None, parts))

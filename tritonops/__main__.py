"""Checks tritonops' kernels against its reference on this machine."""

import argparse
import atexit
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

from tritonops.testing import check, machine, mismatch_file, tables, verification
from tritonops.testing.runner import NO_TRITON, find_runner
from tritonops.testing.tensors import tensors_in

AGREES, DIFFERS, CANNOT_TELL = 0, 1, 2


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tritonops", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser("check", help="run the case table on this machine's device")
    checking.add_argument("operators", nargs="*", metavar="OPERATOR", help="such as nms; default: all")
    checking.add_argument("--json", action="store_true", help="print the report as JSON")
    checking.add_argument("--jobs", type=int, default=min(_cores(), 4), help="processes; default: %(default)s")
    replaying = commands.add_parser("replay", help="run a call that verify() saved again")
    replaying.add_argument("file", type=Path, metavar="FILE")
    options = parser.parse_args(arguments)
    if options.command == "replay":
        return _replay(options.file)
    if unknown := [name for name in options.operators if name not in check.ENTRIES]:
        checking.error(f"OPERATOR must be one of {', '.join(check.ENTRIES)}; got {unknown[0]!r}")
    if options.jobs < 1:
        checking.error(f"--jobs must be at least 1, got {options.jobs}")
    return _check(list(dict.fromkeys(options.operators or check.ENTRIES)), options.jobs, options.json)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _check(names: list[str], jobs: int, as_json: bool) -> int:
    runner, done = find_runner(), itertools.count(1)
    where = f"Kernels run on: {runner.description if runner else 'nothing'}"
    where += ", because torch finds no GPU" if runner and machine.best_device().type == "cpu" else ""
    print(where, file=sys.stderr, flush=True)

    def progress(row: check.Row) -> None:
        total = len(check.PRIMITIVES) + len(names)
        sys.stderr.write(f"[{next(done):2}/{total}] {row['name']}: {'ok' if row['passed'] else 'FAILED'}\n")

    report = check.check(runner, names, jobs, progress)
    print(json.dumps(report, indent=1) if as_json else _as_text(report, where))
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
    parts = [f"{machine.summary(report)}\n{where}", tables.as_text(table), "\n".join(failures), report["verdict"]]
    return "\n\n".join(filter(None, parts))


def _replay(path: Path) -> int:
    try:
        saved = mismatch_file.load(path)
    except (OSError, ValueError) as error:
        return _give_up(str(error))
    print(f"Saved on {machine.summary(saved.machine)}\n{saved.message}\n", flush=True)
    call, runner = saved.call, find_runner()
    try:  # first, because a kernel trusts its arguments
        expected = tensors_in(call.on_reference())
    except Exception as error:
        return _give_up(f"{path} is damaged: its arguments don't fit {call.name} ({type(error).__name__}: {error})")
    if drift := saved.reference and call.disagreement(expected, saved.reference):
        print(f"The reference here differs from the saved one: {drift}")
    if runner is None:
        return _give_up(f"the kernel can't run here: {NO_TRITON}")
    try:
        actual = tensors_in(runner.launch(call, saved.deterministic))
    except Exception as error:
        print(f"Here, on {runner.description}, the kernel FAILS: {type(error).__name__}: {error}")
        return DIFFERS
    if problem := call.disagreement(actual, expected):
        print(f"Here, on {runner.description}, the kernel DIFFERS from the reference: {problem}")
        return DIFFERS
    print(f"Here, on {runner.description}, the kernel agrees with the reference.")
    return AGREES


def _give_up(reason: str) -> int:
    print(f"error: {reason}", file=sys.stderr)
    return CANNOT_TELL


if __name__ == "__main__":
    atexit.unregister(verification.print_counts)  # TRITONOPS_VERIFY has no part in these commands
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

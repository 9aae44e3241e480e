"""Checks and times tritonops' kernels on this machine, and runs scripts under its patches."""

import argparse
import atexit
import json
import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tritonops import __version__
from tritonops.compat._engine.parts import DECLARED_IN
from tritonops.compat._engine.report import describe
from tritonops.compat._run import start
from tritonops.diagnostics import check, machine, names, rendering, verification
from tritonops.diagnostics.benchmark import command as bench_command
from tritonops.diagnostics.replay import AGREES, CANNOT_TELL, DIFFERS, replay
from tritonops.diagnostics.runner import find_runner


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tritonops", description=__doc__)
    parser.add_argument("--version", action="version", version=f"tritonops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser("check", help="run the case table on this machine's device")
    checking.add_argument("operators", nargs="*", metavar="OPERATOR", help="such as nms; default: all")
    checking.add_argument("--json", action="store_true", help="print the report as JSON")
    checking.add_argument("--jobs", type=int, default=min(_cores(), 4), help="processes; default: %(default)s")
    replaying = commands.add_parser("replay", help="run a call that verify() saved again")
    replaying.add_argument("file", type=Path, metavar="FILE")
    patches = commands.add_parser("patches", help="list the parts of the installed libraries that the patches know")
    patches.add_argument("libraries", nargs="*", metavar="LIBRARY", help="such as torchvision; default: all")
    benching = bench_command.add_to(commands)
    running = commands.add_parser("run", help="run a script, patching each library when it is imported")
    running.add_argument(
        "--patch", action="append", choices=DECLARED_IN, metavar="NAME",
        help=f"one of {', '.join(DECLARED_IN)}; may be repeated; default: all",
    )  # fmt: skip
    running.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module, as in python -m")
    running.add_argument("script", metavar="SCRIPT")
    running.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT")
    parser.add_argument("--local-rank", help=argparse.SUPPRESS)  # torch.distributed.launch puts it first
    options = parser.parse_args(arguments)
    if options.command == "run":
        rank = [] if options.local_rank is None else [f"--local-rank={options.local_rank}"]
        given = sys.argv[1:] if arguments is None else arguments
        # argparse drops a "--" that follows the script.
        dashes = ["--"] * (given[: len(given) - len(options.arguments)][-1] == "--")
        program = [*["-m"] * options.is_module, options.script, *rank, *dashes, *options.arguments]
        running.error(start(program, options.patch))
    if options.command == "bench":
        return bench_command.run(benching, options)
    if options.command == "patches":
        if unknown := [name for name in options.libraries if name not in DECLARED_IN]:
            patches.error(f"LIBRARY must be one of {', '.join(DECLARED_IN)}; got {unknown[0]!r}")
        print("\n\n".join(map(describe, options.libraries or DECLARED_IN)))
        return 0
    if options.command == "replay":
        return replay(options.file)
    operators = names.chosen(checking, options.operators, check.ENTRIES)
    if options.jobs < 1:
        checking.error(f"--jobs must be at least 1, got {options.jobs}")
    return _check(operators, options.jobs, options.json)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _check(operators: list[str], jobs: int, as_json: bool) -> int:
    runner = find_runner()
    where = f"Kernels run on: {runner.description if runner else 'nothing'}"
    where += ", because torch finds no GPU" if runner and machine.best_device().type == "cpu" else ""
    print(where, file=sys.stderr, flush=True)
    with tqdm(total=len(check.PRIMITIVES) + len(operators), unit="row", leave=False, mininterval=0) as bar:

        def progress(row: check.Row) -> None:
            bar.set_postfix_str(f"{row['name']}: {'ok' if row['passed'] else 'FAILED'}", refresh=False)
            bar.update()

        report = check.check(runner, operators, jobs, progress)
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
    header = "\n".join([machine.summary(report), where, *report["notes"]])
    parts = [header, rendering.as_text(table), "\n".join(failures), report["verdict"]]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    atexit.unregister(verification.print_counts)  # TRITONOPS_VERIFY has no part in these commands
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

"""Checks and times tritonops' kernels on this machine, and runs scripts under its patches."""

import argparse
import atexit
import sys
from pathlib import Path

from tritonops import __version__
from tritonops.diagnostics.benchmark import command as bench_command
from tritonops.diagnostics.check import command as check_command
from tritonops.diagnostics.verify import verification
from tritonops.diagnostics.verify.replay import replay
from tritonops.patches import _run
from tritonops.patches._engine.report import describe
from tritonops.patches._libraries import LIBRARIES


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if _run.is_asked_for(arguments):
        _run.start(arguments)
    parser = argparse.ArgumentParser(prog="python -m tritonops", description=__doc__)
    parser.add_argument("--version", action="version", version=f"tritonops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = check_command.add_to(commands)
    replaying = commands.add_parser("replay", help="run a call that verify() saved again")
    replaying.add_argument("file", type=Path, metavar="FILE")
    patches = commands.add_parser("patches", help="say what the patches would replace in the installed libraries")
    patches.add_argument("libraries", nargs="*", metavar="LIBRARY", help="such as torchvision; default: all")
    benching = bench_command.add_to(commands)
    commands.add_parser("run", help=_run.HELP)
    options = parser.parse_args(arguments)
    if options.command == "bench":
        return bench_command.run(benching, options)
    if options.command == "patches":
        if unknown := [name for name in options.libraries if name not in LIBRARIES]:
            patches.error(f"LIBRARY must be one of {', '.join(LIBRARIES)}; got {unknown[0]!r}")
        print("\n\n".join(map(describe, options.libraries or LIBRARIES)))
        return 0
    if options.command == "replay":
        return replay(options.file)
    return check_command.run(checking, options)


if __name__ == "__main__":
    atexit.unregister(verification.print_counts)  # TRITONOPS_VERIFY has no part in these commands
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

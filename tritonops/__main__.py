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
from tritonops.patches._engine.parts import DECLARED_IN
from tritonops.patches._engine.report import describe
from tritonops.patches._run import start


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tritonops", description=__doc__)
    parser.add_argument("--version", action="version", version=f"tritonops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = check_command.add_to(commands)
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
    return check_command.run(checking, options)


if __name__ == "__main__":
    atexit.unregister(verification.print_counts)  # TRITONOPS_VERIFY has no part in these commands
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

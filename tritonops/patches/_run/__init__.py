"""`python -m tritonops run`: Python starts afresh on the script, with `startup/sitecustomize.py` on its path.

So the script runs exactly as it would alone, and the processes that it starts are patched too. Nothing here needs
torch, so the script doesn't wait for that twice.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tritonops.patches._libraries import CLAIMS, EXTENSIONS, LIBRARIES, Selection

STARTUP = Path(__file__).with_name("startup")
PATCHES = LIBRARIES | {EXTENSIONS.name: EXTENSIONS}
HELP = "run a script, patching each library when it is imported"


def is_asked_for(arguments: Sequence[str]) -> bool:
    """torch.distributed.launch puts a rank first."""
    return [argument for argument in arguments[:2] if not argument.startswith("--local-rank=")][:1] == ["run"]


def start(arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with Python on the script, or exits with the reason why it can't."""
    parser, place = _parser(), arguments.index("run")
    rank, given = arguments[:place], arguments[place + 1 :]
    options = parser.parse_args(given)
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("the patches reach the script through PYTHONPATH and site, which Python's -E, -I and -S turn off")
    for name in options.patch or ():
        if name in LIBRARIES and importlib.util.find_spec(name) is None:
            parser.error(f"--patch {name} needs {name} to be installed")
    try:
        settings = _settings(options)
    except ValueError as error:
        parser.error(str(error))
    # argparse drops a "--" that follows the script.
    dashes = ["--"] * (given[: len(given) - len(options.arguments)][-1] == "--")
    program = [*["-m"] * options.is_module, options.script, *rank, *dashes, *options.arguments]
    command = [sys.executable, *_python_options(), *program]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
        "TRITONOPS_RUN": json.dumps(settings),
    }
    if sys.platform == "win32":  # its `exec` would return to the shell at once, and split arguments at spaces
        signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too, and decides
        sys.exit(subprocess.call(command, env=variables))
    os.execve(sys.executable, command, variables)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tritonops run", description=HELP)
    parser.add_argument(
        "--patch", action="append", choices=PATCHES, metavar="NAME",
        help=f"one of {', '.join(PATCHES)}; may be repeated; default: all",
    )  # fmt: skip
    for name, verb in ("only", "replace only"), ("skip", "don't replace"):
        parser.add_argument(
            f"--{name}", action="extend", type=lambda text: text.split(","), metavar="PARTS",
            help=f"{verb} these parts, such as nms,assigner; may be repeated",
        )  # fmt: skip
    ending = parser.add_mutually_exclusive_group()
    ending.add_argument("--quiet", action="store_true", help="leave out the last line, which says what was served")
    ending.add_argument("--verbose", action="store_true", help="also say why each part was left alone")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module, as in python -m")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT")
    return parser


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    """What `startup/` reads."""
    libraries = [PATCHES[name] for name in options.patch or PATCHES]
    kinds = [kind for library in libraries for kind in library.kinds]
    selection = Selection.checked(kinds, options.only, options.skip, "--")
    return {
        "prefix": sys.prefix,
        "patches": {
            library.name: {"sections": library.sections, "guided": library.guided, "package": library.package}
            for library in libraries
            if library is not EXTENSIONS
        },
        "claims": {
            name: word
            for name, (extension, word) in CLAIMS.items()
            if EXTENSIONS in libraries and selection.has(extension)
        },
        "selection": selection._asdict(),
        "quiet": options.quiet,
        "verbose": options.verbose,
        "outcomes": str(Path(tempfile.gettempdir(), f"tritonops-run-{uuid.uuid4().hex}.jsonl")),
    }


def _python_options() -> list[str]:
    """What stood before `-m tritonops`, such as torchrun's `-u`."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    joined = (module if module.startswith("-") else options.pop()).partition("m")[0]  # as in `-um`
    return options + [joined] * (joined != "-")

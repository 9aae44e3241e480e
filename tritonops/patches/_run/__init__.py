"""`python -m tritonops run`: Python starts afresh on the script, with `startup/sitecustomize.py` on its path.

So the script runs exactly as it would alone, and the processes that it starts are patched too.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tritonops.patches._engine.parts import DECLARED_IN

STARTUP = Path(__file__).with_name("startup")
# These test MMCV's version first thing, so the patch must come before them.
_BUILT_ON = {"mmdet": "mmcv", "mmdet3d": "mmcv", "mmrotate": "mmcv"}


def start(program: Sequence[str], names: Sequence[str] | None) -> str:
    """Replaces this process with Python on `program`. It returns only to say why it can't."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        return "the patches reach the script through PYTHONPATH and site, which Python's -E, -I and -S turn off"
    for name in names or ():
        if importlib.util.find_spec(name) is None:
            return f"--patch {name} needs {name} to be installed"
    triggers = {name: name for name in DECLARED_IN} | _BUILT_ON
    wanted = {package: name for package, name in triggers.items() if name in (names or DECLARED_IN)}
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
        "TRITONOPS_RUN": json.dumps({"prefix": sys.prefix, "patches": wanted}),
    }
    command = [sys.executable, *_python_options(), *program]
    if sys.platform == "win32":  # its `exec` would return to the shell at once, and split arguments at spaces
        signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too, and decides
        sys.exit(subprocess.call(command, env=os.environ | variables))
    os.execve(sys.executable, command, os.environ | variables)


def _python_options() -> list[str]:
    """What stood before `-m tritonops`, such as torchrun's `-u`."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    if sys.orig_argv[-len(sys.argv)] == "tritonops":
        last = options.pop().removesuffix("m")
        options += [last] * (last != "-")
    return options

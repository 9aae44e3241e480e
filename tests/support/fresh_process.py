"""Runs Python as a user's shell would, whichever runner this test process has set up for itself."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def environment(**variables):
    dropped = ("TRITON_INTERPRET", "TRITONOPS_", "PYTEST_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return inherited | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "reference")])} | variables


def run_python(*arguments, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=300)

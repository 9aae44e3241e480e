"""python -m tools.ptxsim (-m MODULE | SCRIPT) [ARGS...]: runs a program with the simulator installed."""

import os
import runpy
import sys

from . import install

if len(sys.argv) < 2:
    sys.exit(__doc__)
install(int(os.environ.get("PTXSIM_ARCH", "90")))
if sys.argv[1] == "-m":
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv = sys.argv[1:]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")

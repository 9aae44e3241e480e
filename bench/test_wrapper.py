"""The wrapper's host time above an empty `custom_op`."""

import json
import os
import subprocess
import sys
from collections.abc import Callable

from bench.stage import ROOT
from bench.wrapper import over_the_bound
from tritonops.diagnostics import machine


def test_wrapper_overhead(record_property: Callable[[str, object], None]) -> None:
    # In a process of its own, because Triton reads its mode at import.
    environment = os.environ | ({"TRITON_INTERPRET": "1"} if machine.best_device().type == "cpu" else {})
    command = [sys.executable, "-m", "bench.wrapper"]
    wrapper = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()[-1])
    record_property("wrapper", wrapper)
    assert not over_the_bound(wrapper)

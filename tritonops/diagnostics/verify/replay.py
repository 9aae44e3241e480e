"""`python -m tritonops replay`: runs a call that `verify` saved again, on this machine."""

import sys
from pathlib import Path

from tritonops._core.tensors import tensors_in
from tritonops.diagnostics import machine
from tritonops.diagnostics.runner import AGREES, CANNOT_TELL, DIFFERS, NO_TRITON, find_runner
from tritonops.diagnostics.verify import mismatch_file


def replay(path: Path) -> int:
    """Prints what became of the call, and returns the exit status."""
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

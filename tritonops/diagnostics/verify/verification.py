"""`verify`: checks kernel calls against the reference as they happen."""

import atexit
import contextlib
import os
import random
import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from tritonops._core import wrapper
from tritonops._core.checks import check_choice, checked_float
from tritonops._core.tensors import moved, tensors_in
from tritonops.diagnostics import machine
from tritonops.diagnostics.calls import Call
from tritonops.diagnostics.precision import on_kernel_at_full_precision
from tritonops.diagnostics.verify import mismatch_file

Tensors = list[torch.Tensor]
DIRECTORY = "tritonops-mismatches"
_random = random.Random()  # its own, so that a seeded run draws the same numbers with and without `verify`
_NOTHING_RAN = "no kernel ran, so nothing was verified: CPU tensors go to the reference (tritonops.compare runs both)"


class MismatchError(AssertionError):
    """A kernel's answer differs from the reference's. `path` is the saved call, or None if it couldn't be written."""

    path: Path | None = None


class Verification:
    """What `verify` has seen so far.

    Attributes:
        calls: how often each operator's kernel ran.
        checked: how many of those calls were compared with the reference.
        mismatches: how many of those differed.
        files: the saved calls.
    """

    def __init__(self, rate: float, on_mismatch: str, directory: Path) -> None:
        self.calls: Counter[str] = Counter()
        self.checked: Counter[str] = Counter()
        self.mismatches: Counter[str] = Counter()
        self.files: list[Path] = []
        self._rate, self._raises, self._directory = rate, on_mismatch == "raise", directory.absolute()

    def __repr__(self) -> str:
        return (
            f"tritonops.verify: {self.checked.total():,} of {self.calls.total():,} kernel calls checked, "
            f"{self.mismatches.total():,} differed from the reference"
        )

    def _intercept(self, operator: wrapper.Operator[..., Any], args: list[Any]) -> Any:
        name, device = operator.name, wrapper.device_of(args)
        self.calls[name] += 1
        sampled = _random.random() < self._rate or (self._rate > 0 and not self.checked[name])
        if not sampled or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return operator.on_kernel(args)
        wrapper.require_triton(device.type)
        call = Call.of(operator, args).copy()  # taken first, in case the kernel tramples them
        try:
            result = on_kernel_at_full_precision(operator, args)
            actual = moved(tensors_in(result), "cpu")
        except Exception as error:
            if not isinstance(error, torch.OutOfMemoryError):
                message = f"{name} on {device} failed with {type(error).__name__}"
                warnings.warn(self._saved(call, [], [], message, device)[0], RuntimeWarning, stacklevel=1)
            raise
        expected = tensors_in(call.on_reference())
        self.checked[name] += 1
        if problem := call.disagreement(actual, expected):
            self._report(call, actual, expected, f"{name} on {device} differs from the reference: {problem}", device)
        if stray := call.stray_roi():
            warnings.warn(f"{name}: {stray}", RuntimeWarning, stacklevel=1)
        return result

    def _report(self, call: Call, actual: Tensors, expected: Tensors, message: str, device: torch.device) -> None:
        self.mismatches[call.name] += 1
        path = None
        if self._raises or self.mismatches[call.name] == 1:  # a run that goes on would otherwise fill the disk
            message, path = self._saved(call, actual, expected, message, device)
        if self._raises:
            failure = MismatchError(message)
            failure.path = path
            raise failure
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _saved(
        self, call: Call, actual: Tensors, expected: Tensors, message: str, device: torch.device
    ) -> tuple[str, Path | None]:
        """Writes the file. Returns `message` with a line on how that went, and the path."""
        modes = machine.describe(device), torch.are_deterministic_algorithms_enabled()
        try:
            path = mismatch_file.save(mismatch_file.Mismatch(call, actual, expected, message, *modes), self._directory)
        except OSError as error:
            return f"{message}\nThe call could not be saved: {error}", None
        self.files.append(path)
        return f"{message}\nRun it again with: python -m tritonops replay {shlex.quote(str(path))}", path


@contextlib.contextmanager
def verify(
    rate: float = 1.0,
    *,
    on_mismatch: Literal["raise", "warn"] = "raise",
    directory: str | os.PathLike[str] = DIRECTORY,
) -> Iterator[Verification]:
    """Inside the block each kernel call, forward or backward, also runs on the reference and is compared on the host.

    It covers every thread and compiled code. The caller gets the kernel's result. A mismatch is saved for
    `python -m tritonops replay`. `TRITONOPS_VERIFY=1`, or a rate, does the same for a whole program.

    Of nested blocks the innermost decides. Calls that a CUDA graph captures aren't checked, and a block in which no
    kernel ran warns. If a kernel raises, its call is saved too, and the error passes on. Sampling doesn't touch your
    random generators, and outside a block a call pays only for one test of an empty list.

    It is stricter than the contract in two ways. A gradient is judged on the scale of its upstream gradient instead of
    1, so a fault shows however small the loss is. Half types may differ only by one rounding of each value, plus
    float32's tolerance. If the upstream gradient isn't finite, as when a loss scale overflows, NaN and the infinities
    count as one value.

    A checked call multiplies matrices in full precision even if you allow TF32, so that it judges the kernel and not
    that setting. So do `check`, `compare` and `replay`.

    Args:
        rate: the share of calls to check, in [0, 1]. Unless it is 0, each operator's first call is checked.
        on_mismatch: `"raise"` a `MismatchError`, or `"warn"` and go on, saving only each operator's first mismatch.
        directory: where mismatches are saved. It is created when needed.

    Yields:
        Counts of the calls so far: `calls`, `checked` and `mismatches` by operator, and the saved `files`.
    """
    rate = checked_float("rate", rate, 0, 1)
    check_choice("on_mismatch", on_mismatch, ("raise", "warn"))
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory must be a path, got {type(directory).__name__}")
    verification = Verification(rate, on_mismatch, Path(directory))
    with wrapper.intercepted(verification._intercept):
        yield verification
    if rate and not verification.calls:
        warnings.warn(f"tritonops.verify: {_NOTHING_RAN}", RuntimeWarning, stacklevel=3)


def verify_from_environment() -> None:
    """Verifies the rest of the program if `TRITONOPS_VERIFY` says so, and reports when it ends."""
    text = os.environ.get("TRITONOPS_VERIFY") or "0"
    try:
        rate = checked_float("TRITONOPS_VERIFY", float(text), 0, 1)
    except ValueError:
        raise ValueError(f"TRITONOPS_VERIFY must be 1, 0 or a sampling rate between them, got {text!r}") from None
    if not rate:
        return
    on_mismatch = os.environ.get("TRITONOPS_VERIFY_ON_MISMATCH") or "raise"
    check_choice("TRITONOPS_VERIFY_ON_MISMATCH", on_mismatch, ("raise", "warn"))
    verification = Verification(rate, on_mismatch, Path(os.environ.get("TRITONOPS_VERIFY_DIRECTORY") or DIRECTORY))
    wrapper.interceptors.append(verification._intercept)
    atexit.register(print_counts, verification)


def print_counts(verification: Verification) -> None:
    print(verification if verification.calls else f"tritonops.verify: {_NOTHING_RAN}", file=sys.stderr)

"""The host's share of a call: Python, torch's dispatcher and Triton's launch path, timed for real.

The call runs once in the simulator and is then replayed with launches and torch's bulk work taken out, each
replaced by what it costs the host on a GPU. Times are scaled to one nominal CPU, so machines compare.
"""

import contextlib
import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from . import driver
from .report import Profile, profile

LAUNCH_HOST_US = 4.0  # the driver's share of one launch
SEVERAL_LAUNCHES = {"sort": 8, "argsort": 8, "topk": 6, "cumsum": 2, "nonzero": 3, "masked_select": 4}
YARDSTICK_US = 25.0  # what `_yardstick` takes on the nominal CPU, a server core of 2024
# Python's spellings of the same calls.
OPERATORS = {name: f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {"copy_": "__setitem__"}
ROUNDS, SMALL, INDICES = 200, 4096, 16384


@dataclass(frozen=True)
class Timeline:
    work: Profile
    host_us: float  # until the call returns, were the device infinitely fast
    issued_us: list[float]  # when each launch leaves the host

    @property
    def latency_us(self) -> float:
        """From the call to its result, on an idle device."""
        kernels = [launch.model_us for launch in self.work.launches]
        done = 0.0
        for issued, duration in zip(self.issued_us, kernels, strict=True):
            done = max(done, issued) + duration
        done += self.work.model_us - sum(kernels)
        after_sync = self.host_us - self.issued_us[-1] if self.work.syncs and kernels else 0
        return max(done + after_sync, self.host_us)


def timeline(function: Callable[[], Any]) -> tuple[Any, Timeline]:
    """The result of `function`, and its timeline. It must do the same work on every call."""
    with profile() as work:
        result = function()
    tape = _Tape(work)
    with tape.installed():
        function()
        rounds = _quickest(lambda: tape.replay(function))
    *issued, total = (statistics.median(column) for column in zip(*rounds, strict=False))
    return result, Timeline(work, total, issued)


def host_us(function: Callable[[], Any]) -> float:
    """The time of a plain CPU call, on the nominal CPU."""

    def once() -> list[tuple[float, float]]:
        start = time.perf_counter()
        function()
        return [(time.perf_counter() - start, 0.0)]

    return statistics.median(times[0] for times in _quickest(once))


def launches_of(work: Profile) -> int:
    return len(work.launches) + sum(SEVERAL_LAUNCHES.get(name, 1) * n for name, n in work.torch_ops.items())


class _Tape:
    """Records what the host reads back from launches and torch calls, so that a replay needn't run them."""

    def __init__(self, work: Profile) -> None:
        self.names = set(work.torch_ops) - {"item", "is_nonzero"}
        self.names |= {OPERATORS[name] for name in self.names & OPERATORS.keys()}
        self.steps: list[Any] = []
        self.playing: Iterator[Any] | None = None

    def replay(self, function: Callable[[], Any]) -> list[tuple[float, float]]:
        """For each launch and for the end: seconds measured so far, and microseconds charged so far."""
        self.playing, self.marks, self.charged = iter(self.steps), list[tuple[float, float]](), 0.0
        self.origin = time.perf_counter()
        function()
        return [*self.marks, (time.perf_counter() - self.origin, self.charged)]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        _keep_freed_memory()
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(driver.Launcher, "__call__", self._launch(driver.Launcher.__call__)))
            for owner in torch, torch.Tensor:
                for name in self.names:
                    if callable(real := getattr(owner, name, None)):
                        stack.enter_context(mock.patch.object(owner, name, self._torch_call(name, real)))
            yield

    def _launch(self, real: Callable[..., None]) -> Callable[..., None]:
        def launch(*args: Any) -> None:
            entered = time.perf_counter()
            if self.playing is None:
                real(*args)
                self.steps.append([ctypes.string_at(t.data_ptr(), t.nbytes) for t in _small_integers(args)])
                return
            saved = next(self.playing)
            if saved:
                for t, data in zip(_small_integers(args), saved, strict=True):
                    ctypes.memmove(t.data_ptr(), data, len(data))
            self.charged += LAUNCH_HOST_US
            self.marks.append((entered - self.origin, self.charged))
            self.origin += time.perf_counter() - entered

        return launch

    def _torch_call(self, name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.playing is None:
                self.steps.append(real(*args, **kwargs))
                return self.steps[-1]
            self.charged += 1 + LAUNCH_HOST_US * SEVERAL_LAUNCHES.get(name, 1)
            return next(self.playing)

        return call


def _small_integers(values: Any) -> Iterator[torch.Tensor]:
    """The counts and flags that the host may read after a launch, and the indices that torch may follow."""
    for value in values:
        if isinstance(value, tuple):
            yield from _small_integers(value)
        elif isinstance(value, torch.Tensor) and not value.is_floating_point() and value.is_contiguous():
            most = INDICES if value.dtype == torch.int64 else SMALL
            if 0 < value.numel() <= most:
                yield value


def _quickest(once: Callable[[], list[tuple[float, float]]]) -> list[list[float]]:
    """The quickest quarter of many rounds, in nominal microseconds."""
    rounds, yardsticks = [], []
    for _ in range(ROUNDS):
        once()  # warms the caches that the yardstick cooled
        rounds.append(once())
        _yardstick()
        yardsticks.append(_yardstick())
    scale = YARDSTICK_US / statistics.median(sorted(yardsticks)[: ROUNDS // 4])
    rounds.sort(key=lambda marks: marks[-1][0])
    return [[seconds * scale + charged for seconds, charged in marks] for marks in rounds[: ROUNDS // 4]]


_ONE = torch.ones(4, 4)


def _yardstick() -> float:
    start = time.perf_counter()
    for _ in range(8):
        made = _ONE.new_empty(_ONE.shape)[0]
        sum(isinstance(size, int) for size in (*made.shape, *made.stride(), made.data_ptr()))
    return time.perf_counter() - start


def _keep_freed_memory() -> None:
    """Like torch's CUDA allocator, malloc then serves a large block without a system call."""
    mallopt, mmap_max, trim_threshold = ctypes.CDLL(None).mallopt, -4, -1
    mallopt(mmap_max, 0)
    mallopt(trim_threshold, 2**31 - 1)

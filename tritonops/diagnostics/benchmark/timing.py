"""The one way to time a call: its latency and, on a GPU, host time, device time, memory, launches and syncs.

One untimed round sets the number of rounds. On a GPU it is repeated for `WARM_UP_SECONDS`, to raise the clocks.
"""

import contextlib
import functools
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypedDict

import numpy as np
import torch
from torch import Tensor

from tritonops._cases.evaluation import seeded_upstream
from tritonops._core.routing import GPU_TYPES
from tritonops.diagnostics.hooks import INTERPRETED_RUN, hooked

SECONDS = 0.1  # of timed rounds
WARM_UP_SECONDS = 0.05  # an idle GPU has lowered its clocks
MIN_ROUNDS, PATIENCE_SECONDS = 3, 0.7  # slow calls get fewer rounds, so that a run on the CPU stays short

Call = Callable[[], Any]
Repeat = Callable[[Call, int], Any]


class Seconds(TypedDict):
    min: float
    q1: float
    median: float
    q3: float
    max: float


class _Optional(TypedDict, total=False):
    """Result files may lack these."""

    device_seconds: float | None
    launches: int | None


class Cost(_Optional):
    """All but the first two are None on a CPU."""

    rounds: int
    seconds: Seconds
    host_seconds: float | None
    peak_bytes: int | None
    syncs: int | None


class InterpreterError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("Triton's interpreter is never timed: unset TRITON_INTERPRET")


def in_a_loop(call: Call, rounds: int) -> None:
    for _ in range(rounds):
        call()


def cost(call: Call, device: torch.device, seconds: float = SECONDS, repeat: Repeat = in_a_loop) -> Cost:
    """Of a `call` that has run before, so that nothing compiles. `repeat` runs the rounds, for about `seconds`."""
    module, on_gpu = torch.get_device_module(device), device.type in GPU_TYPES
    with module.device(device) if on_gpu else contextlib.nullcontext():  # Triton works on the current device
        host, latency = _rounds(call, module.synchronize, seconds, WARM_UP_SECONDS * on_gpu, repeat)
        low, q1, median, q3, high = np.quantile(latency, [0, 0.25, 0.5, 0.75, 1]).tolist()
        return {
            "rounds": len(latency),
            "seconds": {"min": low, "q1": q1, "median": median, "q3": q3, "max": high},
            "host_seconds": float(np.median(host)) if on_gpu else None,
            "device_seconds": _device_seconds(call, seconds) if on_gpu else None,
            "peak_bytes": _peak_bytes(call, module) if on_gpu else None,
            "launches": launches(call) if on_gpu else None,
            "syncs": _syncs(call, module) if device.type == "cuda" else None,
        }


def latency(call: Call, device: torch.device, seconds: float) -> float:
    """The median alone, of a call on the current GPU."""
    synchronize = torch.get_device_module(device).synchronize
    return float(np.median(_rounds(call, synchronize, seconds, WARM_UP_SECONDS, in_a_loop)[1]))


def backward_pass(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
    """Through a graph that is kept, so that the forward pass isn't timed with it."""
    upstream = [seeded_upstream(output) for output in outputs]
    return functools.partial(torch.autograd.grad, outputs, inputs, upstream, retain_graph=True, allow_unused=True)


@contextlib.contextmanager
def refusing_the_interpreter() -> Iterator[None]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise InterpreterError

    with hooked(INTERPRETED_RUN, lambda _: refuse) as watched:
        if not watched and (triton := sys.modules.get("triton")) and triton.knobs.runtime.interpret:
            refuse()
        yield


def _rounds(
    call: Call, synchronize: Call, seconds: float, warm_up: float, repeat: Repeat
) -> tuple[list[float], list[float]]:
    """For each round, the time until the call returned; and the time until the device was idle."""
    host, latency = list[float](), list[float]()

    def one_round() -> None:
        start = time.perf_counter()
        call()
        returned = time.perf_counter()
        synchronize()
        latency.append(time.perf_counter() - start)
        host.append(returned - start)

    synchronize()
    with refusing_the_interpreter():
        warm = time.perf_counter() + warm_up
        while not latency or time.perf_counter() < warm:
            one_round()
        untimed, each = len(latency), float(np.median(latency))
        repeat(one_round, max(math.ceil(seconds / each), min(MIN_ROUNDS, round(PATIENCE_SECONDS / each)), 1))
    return host[untimed:], latency[untimed:]


def _device_seconds(call: Call, seconds: float) -> float:
    from triton.testing import do_bench

    # It counts in milliseconds. The GPU is warm already, and events need fewer rounds than the wall clock.
    return float(do_bench(call, warmup=0, rep=1e3 * seconds / 4, return_mode="median")) / 1e3


def _peak_bytes(call: Call, module: Any) -> int:
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    call()
    return module.max_memory_allocated() - before


def launches(call: Call) -> int | None:
    """Of compiled Triton kernels, ours or anyone's. None if Triton has no hook for that."""
    seen: list[Any] = []
    with hooked("triton.knobs:runtime.launch_enter_hook", lambda _: seen.append) as watched:
        call()
    return len(seen) if watched else None


def _syncs(call: Call, module: Any) -> int:
    before = module.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        module.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            module.set_sync_debug_mode(before)
    return sum("called a synchronizing" in str(warning.message) for warning in seen)

"""What one call costs: latency, host time, device memory, Triton launches and host syncs."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.results import Cost
from tritonops.diagnostics.launches import recorded_launches

WARM_UP_SECONDS = 0.05
MIN_ROUNDS = 3
PATIENCE_SECONDS = 0.7  # slow calls get fewer rounds, so that a run on the CPU stays short
BOUND_ROUNDS = 5
MIN_BOUND_SECONDS = 0.05

Call = Callable[[], Any]


def cost(call: Call, device: torch.device, seconds: float) -> Cost:
    """Of a `call` that has run before, so that nothing compiles. It repeats for `seconds`."""
    module, on_gpu = torch.get_device_module(device), device.type != "cpu"
    module.synchronize()
    if on_gpu:
        _rounds(call, module.synchronize, WARM_UP_SECONDS)  # an idle GPU has lowered its clocks
    host, latency = zip(*_rounds(call, module.synchronize, seconds), strict=True)
    low, q1, median, q3, high = np.quantile(latency, [0, 0.25, 0.5, 0.75, 1]).tolist()
    return {
        "rounds": len(latency),
        "seconds": {"min": low, "q1": q1, "median": median, "q3": q3, "max": high},
        "host_seconds": float(np.median(host)) if on_gpu else None,
        "peak_bytes": _peak_bytes(call, module) if on_gpu else None,
        "syncs": _syncs(call, module) if device.type == "cuda" else None,
    }


def launches(call: Call) -> int:
    with recorded_launches() as seen:
        call()
    return len(seen)


def processor_time_ratio(ours: Call, peer: Call, bound: float) -> float:
    """Best of alternating calls on one thread, so that neither other programs nor the core count decide it."""
    threads, pairs = torch.get_num_threads(), list[tuple[float, float]]()
    torch.set_num_threads(1)
    try:
        for _ in range(BOUND_ROUNDS):
            pairs.append((_processor_time(ours), _processor_time(peer)))
            our_best, peer_best = np.min(pairs, 0)
            if our_best <= bound * peer_best and np.sum(pairs) > PATIENCE_SECONDS:  # a failure takes every round
                break
    finally:
        torch.set_num_threads(threads)
    return float(our_best / peer_best)


def _rounds(call: Call, synchronize: Call, seconds: float) -> list[tuple[float, float]]:
    """For each round, the time until the call returned and until the device was idle."""
    rounds, begun = list[tuple[float, float]](), time.perf_counter()
    end, patient_end = begun + seconds, begun + max(seconds, PATIENCE_SECONDS)
    while not rounds or time.perf_counter() < (patient_end if len(rounds) < MIN_ROUNDS else end):
        start = time.perf_counter()
        call()
        returned = time.perf_counter()
        synchronize()
        rounds.append((returned - start, time.perf_counter() - start))
    return rounds


def _peak_bytes(call: Call, module: Any) -> int:
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    call()
    return module.max_memory_allocated() - before


def _syncs(call: Call, module: Any) -> int:
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        module.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            module.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in seen)


def _processor_time(call: Call) -> float:
    """Of one call. A short one is repeated, since some systems count processor time in ticks of 10 ms."""
    start, calls = time.thread_time(), 0
    while (elapsed := time.thread_time() - start) < MIN_BOUND_SECONDS:
        call()
        calls += 1
    return elapsed / calls

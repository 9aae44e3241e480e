"""A test for each contender of each workload. pytest-benchmark shows a workload as a group."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
import torch

from tritonops._workloads import PASSES
from tritonops.diagnostics.benchmark import timing
from tritonops.diagnostics.benchmark.timing import Call
from tritonops.diagnostics.benchmark.workloads import COMPILED, OURS, CompileBudget, Trial, peers_of

BOUND_ROUNDS, MIN_BOUND_SECONDS = 9, 0.05


def contenders() -> Iterator[Any]:
    """The first pass has each operator's first forward and first backward workload that is named after a model."""
    first = {(one.op, one.direction): one for one in reversed(PASSES) if one.model and not one.is_step}
    for workload in PASSES:
        marks = [pytest.mark.first_pass] * (workload is first.get((workload.op, workload.direction)))
        for name in OURS, *peers_of(workload):
            words = workload.op, workload.direction, workload.model, "sweep" * bool(workload.sweep), workload.size, name
            label = "-".join(re.sub(r"[^\w.]+", "_", word.replace(",", "")) for word in words if word)
            yield pytest.param(workload, name, id=label, marks=marks)


@pytest.mark.parametrize(("workload", "contender"), list(contenders()))
def test(
    trial: Trial,
    contender: str,
    repeat: timing.Repeat,
    extra_info: dict[str, Any],
    compile_budget: CompileBudget,
    record_property: Callable[[str, object], None],
) -> None:
    try:
        cost = trial.time_ours(repeat) if contender == OURS else race_peer(trial, contender, compile_budget, repeat)
        extra_info.update({name: value for name, value in cost.items() if name not in ("rounds", "seconds")})
    except Exception:
        trial.passed = False
        raise
    finally:
        if trial.cost:
            record_property("row", trial.row())  # for the result file


def race_peer(trial: Trial, name: str, budget: CompileBudget, repeat: timing.Repeat) -> timing.Cost:
    peer, eager = trial.time_peer(name, budget, repeat), not name.endswith(COMPILED)
    assert not (eager and peer["status"] == "disagrees"), f"{name} disagrees: {peer['note']}"
    if not peer["cost"]:
        pytest.skip(f"{name} {peer['status']}: {peer['note']}")
    bound = trial.workload.bound_on_cpu(peer["cost"]["seconds"]["min"])
    if eager and bound and trial.engine.device.type == "cpu":
        ratio = processor_time_ratio(trial, bound)
        trial.cpu_bound = {"peer": name, "ratio": ratio, "bound": bound}
        assert ratio <= bound, f"took {ratio:.2f}x {name}'s processor time; the bound is {bound}x"
    return peer["cost"]


def processor_time_ratio(trial: Trial, bound: float) -> float:
    """Best of alternating calls on one thread, so that neither other programs nor the core count decide it."""
    with trial.as_ours():
        ours = trial.call(trial.race.ours)
    peer = trial.call(trial.race.peer)
    threads, pairs = torch.get_num_threads(), list[tuple[float, float]]()
    torch.set_num_threads(1)
    try:
        for _ in range(BOUND_ROUNDS):  # a failure takes every round
            with trial.as_ours():
                our_time = _processor_time(ours)
            pairs.append((our_time, _processor_time(peer)))
            our_best, peer_best = np.min(pairs, 0)
            if our_best <= bound * peer_best and np.sum(pairs) > timing.PATIENCE_SECONDS:
                break
    finally:
        torch.set_num_threads(threads)
    return float(our_best / peer_best)


def _processor_time(call: Call) -> float:
    """Of one call. A short one is repeated, since some systems count processor time in ticks of 10 ms."""
    start, calls = time.thread_time(), 0
    while (elapsed := time.thread_time() - start) < MIN_BOUND_SECONDS:
        call()
        calls += 1
    return elapsed / calls

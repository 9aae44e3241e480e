"""Times every value of every tuning setting on this GPU, and prints the best as a value for `TRITONOPS_TUNING`.

Settings are tried one at a time, on each benchmark whose launches they change. Arguments go to pytest: `-k nms`.
"""

import collections
import json
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import pytest
import torch

from bench import measure
from bench.measure import Call
from bench.race import prepared
from bench.stage import ROOT
from tritonops._core.tensors import map_tensors
from tritonops.diagnostics import machine
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.launches import recorded_launches
from tritonops.kernels.common.tuning import SETTINGS, overridden, tuning

SECONDS = 0.05  # of timed rounds, for each value on each workload
MIN_GAIN = 0.03  # less may be noise


class Sweep:
    """Stands in for the benchmarks' `race`."""

    def __init__(self, device: torch.device, latency: Callable[[Call], float]) -> None:
        self.device, self.latency = device, latency
        self.ratios: dict[tuple[str, int], list[float]] = collections.defaultdict(list)  # to the present value's time
        self.wrong: set[tuple[str, int]] = set()
        self.measured = None  # no row for a result file

    def __call__(self, ours: Callable[..., Any], _peer: Any, *args: Any, wrt: Sequence[int] = (), **_: Any) -> None:
        call = prepared(ours, map_tensors(lambda tensor: tensor.to(self.device), args), wrt)
        expected, usual_launches = _result_and_launches(call)
        for name, values in SETTINGS.items():
            for value in set(values) - {getattr(tuning(), name)}:
                try:
                    with overridden(**{name: value}):
                        result, launches = _result_and_launches(call)
                        if launches == usual_launches:
                            continue
                        assert_same(result, expected)
                        latency = self.latency(call)
                except AssertionError:
                    self.wrong.add((name, value))
                    continue
                self.ratios[name, value].append(latency / self.latency(call))  # side by side, since clocks drift

    def mean_ratios(self) -> dict[tuple[str, int], float]:
        return {key: statistics.geometric_mean(ratios) for key, ratios in sorted(self.ratios.items())}

    def best(self) -> dict[str, int]:
        slowest_first = sorted(self.mean_ratios().items(), key=lambda item: -item[1])
        return dict(key for key, ratio in slowest_first if ratio < 1 - MIN_GAIN and key not in self.wrong)


def _result_and_launches(call: Call) -> tuple[Any, list[Any]]:
    with recorded_launches() as launches:
        result = call()
    return result, map_tensors(lambda tensor: tensor.shape, launches)


def main(arguments: Sequence[str]) -> int:
    device = machine.best_device()
    if device.type == "cpu":
        print("Tuning needs a GPU, and torch sees none.", file=sys.stderr)
        return 2
    return run(Sweep(device, lambda call: measure.cost(call, device, SECONDS)["seconds"]["median"]), arguments)


def run(sweep: Sweep, arguments: Sequence[str]) -> int:
    status = pytest.main([str(ROOT / "bench"), f"--ignore={ROOT}/bench/test_wrapper.py", *arguments], [_Plugin(sweep)])
    for (name, value), ratio in sweep.mean_ratios().items():
        ratios = sweep.ratios[name, value]
        print(f"{name} = {value}: {ratio:.2f} times the latency on {len(ratios)} workloads, at worst {max(ratios):.2f}")
    for name, value in sorted(sweep.wrong):
        print(f"{name} = {value}: WRONG RESULTS, which is a fault in tritonops")
    print(f"export TRITONOPS_TUNING='{json.dumps(sweep.best())}'")
    return 1 if status or sweep.wrong else 0


class _Plugin:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> None:
        pyfuncitem.funcargs["race"] = self.sweep


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

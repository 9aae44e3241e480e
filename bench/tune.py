"""Times every value of every tuning setting on this GPU, and prints the best as a value for `TRITONOPS_TUNING`.

Settings are tried one at a time, on each workload whose launches they change. Arguments name operators: `nms`.
"""

import collections
import json
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm import tqdm

from tritonops._core.tensors import map_tensors
from tritonops._workloads import PASSES
from tritonops.diagnostics import machine
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.benchmark import timing
from tritonops.diagnostics.benchmark.timing import Call
from tritonops.diagnostics.benchmark.workloads import Trial
from tritonops.diagnostics.launches import recorded_launches
from tritonops.kernels.common.tuning import SETTINGS, overridden, tuning

SECONDS = 0.05  # of timed rounds, for each value on each workload
MIN_GAIN = 0.03  # less may be noise


class Sweep:
    def __init__(self, latency: Callable[[Call], float]) -> None:
        self.latency = latency
        self.ratios: dict[tuple[str, int], list[float]] = collections.defaultdict(list)  # to the present value's time
        self.wrong: set[tuple[str, int]] = set()

    def try_on(self, call: Call) -> None:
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


def main(operators: Sequence[str]) -> int:
    device, known = machine.best_device(), sorted({one.op for one in PASSES if not one.is_step})
    if unknown := [name for name in operators if name not in known]:
        print(f"An operator must be one of {', '.join(known)}; got {unknown[0]!r}.", file=sys.stderr)
        return 2
    if device.type == "cpu":
        print("Tuning needs a GPU, and torch sees none.", file=sys.stderr)
        return 2
    return run(Sweep(lambda call: timing.latency(call, device, SECONDS)), device, operators or known)


def run(sweep: Sweep, device: torch.device, operators: Sequence[str]) -> int:
    failed = False
    for workload in tqdm([one for one in PASSES if one.op in operators], unit="workload", leave=False):
        try:
            trial = Trial(workload, device)
            with trial.as_ours():
                sweep.try_on(trial.call(trial.race.ours))
        except Exception as error:  # the other workloads' figures are still of use
            tqdm.write(f"{workload.title} FAILED: {type(error).__name__}: {error}")
            failed = True
    for (name, value), ratio in sweep.mean_ratios().items():
        ratios = sweep.ratios[name, value]
        print(f"{name} = {value}: {ratio:.2f} times the latency on {len(ratios)} workloads, at worst {max(ratios):.2f}")
    for name, value in sorted(sweep.wrong):
        print(f"{name} = {value}: WRONG RESULTS, which is a fault in tritonops")
    print(f"export TRITONOPS_TUNING='{json.dumps(sweep.best())}'")
    return 1 if failed or sweep.wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

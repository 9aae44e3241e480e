"""The benchmarks' harness in this process, with stand-ins for the GPU and the compiler."""

import time
import warnings

import pytest
import torch

import tritonops
from bench import measure, wrapper
from bench.peers import CompileBudget, optional
from bench.race import Race
from bench.workloads import all_benchmarks, both_passes, sweep, uncovered, workload
from tritonops._cases import TABLE
from tritonops._cases.inputs import clustered_boxes
from tritonops._core.wrapper import Operator

CPU = torch.device("cpu")


def new_race(compile_seconds=0, must_call=None):
    return Race(CPU, 0, CompileBudget(compile_seconds), must_call)


def statuses(race):
    return {peer["name"]: (peer["status"], peer["cost"] is not None) for peer in race.measured["peers"]}


def test_every_kernel_has_a_workload_named_after_a_model(pytestconfig):
    pytestconfig.addinivalue_line("markers", "slow_on_cpu")  # bench/conftest.py isn't loaded here
    assert uncovered(TABLE, all_benchmarks()) == [], "see 'Adding a family' in docs/development/benchmarks.md"


@pytest.mark.parametrize(
    ("decorators", "missing"),
    [
        ([workload("box_iou", model="DETR"), both_passes(0)], []),
        ([workload("box_iou", model="DETR")], ["backward"]),
        ([workload("box_iou", model=None), both_passes(0)], ["forward", "backward"]),
        ([sweep("box_iou", "boxes", [1]), both_passes(0)], ["forward", "backward"]),
    ],
)
def test_what_counts_as_covered(decorators, missing):
    def benchmark():
        pass

    for decorate in decorators:
        decorate(benchmark)
    entries = [entry for entry in TABLE if entry.name in ("box_iou", "box_area")]
    assert uncovered(entries, [benchmark]) == [f"box_iou {direction}" for direction in missing]


def test_a_benchmark_must_call_the_operator_it_names():
    new_race(must_call=tritonops.box_area)(lambda boxes: tritonops.box_area(boxes), None, clustered_boxes(3))
    with pytest.raises(AssertionError, match="never called box_iou"):
        new_race(must_call=tritonops.box_iou)(tritonops.box_area, None, clustered_boxes(3))


def test_peers_that_cannot_run_are_reported():
    def too_large(_):
        raise torch.OutOfMemoryError("planted")

    race = new_race()
    race(torch.sin, {"absent": optional("no_such_peer").ops.sin, "large": too_large, "good": torch.sin}, torch.ones(3))
    assert statuses(race) == {"absent": ("not installed", False), "large": ("failed", False), "good": ("agrees", True)}


def test_any_eager_peer_that_disagrees_fails_the_workload():
    race = new_race()
    with pytest.raises(AssertionError, match="differs in"):
        race(torch.sin, {"good": torch.sin, "other": torch.cos}, torch.ones(3))
    assert statuses(race)["other"] == ("disagrees", False)


@pytest.mark.parametrize(
    ("result", "status"), [(torch.sin, "agrees"), (torch.cos, "disagrees"), (lambda _: 1 / 0, "failed")]
)
def test_a_compiled_peer_is_never_fatal(monkeypatch, result, status):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: result)
    race = new_race(compile_seconds=60)
    race(torch.sin, torch.sin, torch.ones(3), wrt=(0,), peer_name="torch", compiled=True)
    assert statuses(race) == {"torch": ("agrees", True), "torch, compiled": (status, status == "agrees")}


def test_compiling_stops_when_its_time_is_spent(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: time.sleep(0.02) or function)
    budget = CompileBudget(0.01)
    races = [Race(CPU, 0, budget) for _ in range(2)]
    for race in races:
        race(torch.sin, torch.sin, torch.ones(3), compiled=True)
    assert [statuses(race)["torchvision, compiled"][0] for race in races] == ["agrees", "skipped"]


class StandInGpu:
    """Stands for `torch.cuda`. Its `call` queues 30 ms of work, takes 500 bytes and syncs twice."""

    queued, allocated, peak, mode = 0, 1000, 9999, "default"

    def call(self):
        self.queued, self.peak = 0.03, max(self.peak, self.allocated + 500)
        for _ in range(2 if self.mode == "warn" else 0):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def synchronize(self):
        time.sleep(self.queued)
        self.queued = 0

    def reset_peak_memory_stats(self):
        self.peak = self.allocated

    def memory_allocated(self):
        return self.allocated

    def max_memory_allocated(self):
        return self.peak

    def set_sync_debug_mode(self, mode):
        self.mode = mode


@pytest.mark.parametrize(("device", "syncs"), [("cuda", 2), ("xpu", None)])
def test_the_cost_on_a_gpu(monkeypatch, device, syncs):
    gpu = StandInGpu()
    used = [name for name in vars(StandInGpu) if "memory" in name or name == "synchronize"]
    assert all(hasattr(getattr(torch, device), name) for name in used)
    monkeypatch.setattr(torch, "get_device_module", lambda _: gpu)
    cost = measure.cost(gpu.call, torch.device(device), 0)
    assert cost["host_seconds"] < 0.03 <= cost["seconds"]["min"]
    assert (cost["peak_bytes"], cost["syncs"], gpu.mode) == (500, syncs, "default")


def test_launches_are_counted(kernel):
    boxes = clustered_boxes(5).to(kernel.device)
    with kernel.active():
        assert measure.launches(lambda: [tritonops.degenerate_boxes(boxes) for _ in range(2)]) == 2


def test_a_slow_wrapper_is_over_the_bound(kernel, monkeypatch):
    call = Operator.__call__
    monkeypatch.setattr(Operator, "__call__", lambda *args: time.sleep(2e-3) or call(*args))
    monkeypatch.setattr(wrapper, "BATCHES", 3)
    monkeypatch.setattr(wrapper, "CALLS", 2)
    measured = wrapper.measure(torch.device(kernel.device))
    over = wrapper.over_the_bound(measured)
    assert list(over) == ["without autograd", "forward with autograd", "backward"]
    assert min(over.values()) > 1e-3
    assert wrapper.over_the_bound(measured | {"bound": 1}) == {}
    assert measured["checks"]["nms"] > 0

"""The one way to time, with a stand-in for the GPU."""

import contextlib
import re
import time
import types
import warnings
from pathlib import Path

import pytest
import torch

import tritonops
from bench import wrapper
from tests.support.routes import RUNNER, compiled_only
from tritonops._cases.inputs import clustered_boxes
from tritonops._core.wrapper import Operator
from tritonops.diagnostics.benchmark import timing

triton = pytest.importorskip("triton")


def torchs_sync_warning():
    """The text of the warning, from the library that gives it: `warn_or_error_on_sync` in c10."""
    libraries = [path for name in ("cuda", "hip") for path in Path(torch.__file__).parent.glob(f"lib/*c10_{name}.*")]
    if not libraries:
        pytest.skip("this build of torch has no sync debug mode")
    (text,) = set(re.findall(rb"[ -~]*synchroniz\w+ \w+ operation[ -~]*", libraries[0].read_bytes()))
    return text.decode()


class StandInGpu:
    """Stands for `torch.cuda` and for Triton's driver, on a clock of its own, in which nothing takes time but this:

    `call` takes the host 1 ms, queues 4 ms of work in 3 launches, takes 500 bytes and syncs twice.
    """

    def __init__(self, sync_warning):
        self.sync_warning = sync_warning
        self.now, self.busy_until, self.allocated, self.peak, self.mode = 0, 0, 1000, 9999, 0

    def call(self):
        self.busy_until = max(self.busy_until, self.now) + 0.004
        self.now, self.peak = self.now + 0.001, max(self.peak, self.allocated + 500)
        for _ in range(3):
            triton.knobs.runtime.launch_enter_hook(None)
        for text in [self.sync_warning, "not about a sync", self.sync_warning] if self.mode == "warn" else []:
            warnings.warn(text, stacklevel=1)

    def Event(self, enable_timing):
        event = types.SimpleNamespace(elapsed_time=lambda end: 1e3 * (end.time - event.time))
        event.record = lambda: setattr(event, "time", max(self.busy_until, self.now))
        return event

    def synchronize(self):
        self.now = max(self.now, self.busy_until)

    def device(self, _device):
        return contextlib.nullcontext()

    def reset_peak_memory_stats(self):
        self.peak = self.allocated

    def memory_allocated(self):
        return self.allocated

    def max_memory_allocated(self):
        return self.peak

    def get_sync_debug_mode(self):
        return self.mode

    def set_sync_debug_mode(self, mode):
        self.mode = mode


@pytest.mark.parametrize(("device", "syncs"), [("cuda", 2), ("xpu", None)])
def test_the_cost_on_a_gpu(monkeypatch, device, syncs):
    """Triton's own `do_bench` runs here."""
    gpu = StandInGpu(torchs_sync_warning() if syncs else None)
    used = [name for name in vars(StandInGpu) if name != "call" and name[0] != "_" and (syncs or "debug" not in name)]
    assert all(hasattr(getattr(torch, device), name) for name in used)
    driver = types.SimpleNamespace(get_device_interface=lambda: gpu, get_empty_cache_for_benchmark=list, clear_cache=id)
    monkeypatch.setattr(triton.testing, "runtime", types.SimpleNamespace(driver=types.SimpleNamespace(active=driver)))
    monkeypatch.setattr(torch, "get_device_module", lambda _: gpu)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: gpu.now))
    cost = timing.cost(gpu.call, torch.device(device), 0.039)
    assert [cost["seconds"]["median"], cost["host_seconds"], cost["device_seconds"]] == pytest.approx(
        [4e-3, 1e-3, 4e-3]
    )
    assert (cost["rounds"], cost["peak_bytes"], cost["launches"], cost["syncs"], gpu.mode) == (10, 500, 3, syncs, 0)
    assert timing.latency(gpu.call, torch.device(device), 0) == pytest.approx(4e-3)


@compiled_only
def test_launches_are_counted(kernel, monkeypatch):
    if RUNNER != "gpu":  # a GPU's launcher calls the hook with these metadata, and the simulator's doesn't
        runtime = triton.knobs.runtime
        monkeypatch.setattr(triton.compiler.CompiledKernel, "launch_metadata", lambda *_: runtime.launch_enter_hook(0))
    boxes = clustered_boxes(5).to(kernel.device)
    with kernel.active():
        assert timing.launches(lambda: [tritonops.degenerate_boxes(boxes) for _ in range(2)]) == 2


@pytest.mark.skipif(RUNNER != "interpreter", reason="needs the interpreter")
def test_the_interpreter_is_never_timed(kernel):
    boxes = clustered_boxes(5)
    with kernel.active():
        tritonops.degenerate_boxes(boxes)
        with pytest.raises(timing.InterpreterError, match="never timed"):
            timing.cost(lambda: tritonops.degenerate_boxes(boxes), boxes.device)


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

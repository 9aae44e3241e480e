"""Calls a function on one route, and proves that this route did the work."""

import contextlib
import os
import sys
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import triton

import tritonops
from tritonops._core import bridge, wrapper
from tritonops._core.tensors import map_tensors, moved
from tritonops.diagnostics.launches import recorded_launches

if os.environ.get("TRITON_INTERPRET") == "1":
    RUNNER, DEVICE = "interpreter", "cpu"
elif "tools.ptxsim" in sys.modules:
    RUNNER, DEVICE = "ptxsim", triton.runtime.driver.active.get_active_torch_device().type
else:
    RUNNER, DEVICE = "gpu", "cuda" if torch.cuda.is_available() else "xpu"

compiled_only = pytest.mark.compiled_only
large_memory = pytest.mark.large_memory


@dataclass(frozen=True)
class Route:
    backend: str
    device: str

    @contextlib.contextmanager
    def active(self, launches=True):
        """Selects the route. The kernel route must launch, unless `launches` is false, and never reach NumPy."""
        if self.backend == "reference":
            with tritonops.backend("reference"), recorded_launches() as seen:
                yield seen
            assert not seen, "the reference route launched a kernel"
            return
        no_reference = mock.patch.object(bridge, "to_numpy", side_effect=AssertionError("fell back to the reference"))
        with tritonops.backend("triton"), no_reference, recorded_launches() as seen:
            yield seen
        assert seen or not launches, "no kernel ran"

    def __call__(self, function, /, *args, launches=True, **kwargs):
        """Calls `function` with its tensors on this route's device, and returns the results on the CPU."""
        args, kwargs = moved((args, kwargs), self.device)
        with self.active(launches):
            return map_tensors(torch.Tensor.cpu, function(*args, **kwargs))


reference = Route("reference", "cpu")
kernel = Route("triton", DEVICE)


@contextlib.contextmanager
def operators_run():
    """Yields how often each of our operators has run, on either route."""
    ran, call = Counter(), wrapper.Operator.__call__

    def noting(operator, *args):
        ran[operator.name] += 1
        return call(operator, *args)

    with mock.patch.object(wrapper.Operator, "__call__", noting):
        yield ran

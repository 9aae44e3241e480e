"""Every entry of the case table behaves as a torch operator should."""

import contextlib
import re
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.routes import reference
from tests.support.table import entries, run
from tritonops._cases.evaluation import evaluate
from tritonops._core.tensors import map_tensors, moved, tensors_in
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.determinism import deterministic_algorithms


class OperatorCalls(TorchDispatchMode):
    """Collects the calls of our operators, backward ones included."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tritonops":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@entries(lambda entry: entry.has_kernel)
@pytest.mark.slow
def test_opcheck(route, entry):
    arguments = moved(entry.samples[0].make(), route.device)
    with route.active():
        with OperatorCalls() as seen:
            evaluate(entry, arguments)
        assert seen.calls
        for overload, args in seen.calls:
            tracks = "_backward" not in overload.name()
            args = map_tensors(lambda t, tracks=tracks: t.detach().requires_grad_(t.requires_grad and tracks), args)
            # torch checks a registration only on its own devices. The reference's run has the same one.
            known = {"test_utils": ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")}
            torch.library.opcheck(overload, args, **known if route.device == "sim" else {})


@entries(lambda entry: entry.differentiable and entry.gradcheck is not None)
@pytest.mark.slow
@pytest.mark.repeats_a_compilation  # the kernel's float64 gradient is tested to equal the reference's
def test_gradcheck(route, entry):
    arguments = moved(entry.cast(entry.samples[0].make(), torch.float64), route.device)
    differentiable = {name: arguments[name] for name in entry.differentiable if name in arguments}

    def function(*inputs):
        supply = iter(inputs)
        outputs = entry.function(**arguments | map_tensors(lambda _: next(supply), differentiable))
        return tuple(tensor for tensor in tensors_in(outputs) if tensor.is_floating_point())

    inputs = [tensor.requires_grad_() for tensor in tensors_in(differentiable)]
    # gradcheck runs backward twice and wants the same bits, which a GPU's atomics don't give.
    with route.active(entry.has_kernel), deterministic_algorithms(entry.float_atomics):
        assert torch.autograd.gradcheck(function, inputs, **{"fast_mode": route is not reference, **entry.gradcheck})


@entries(lambda entry: entry.differentiable and entry.has_kernel)
def test_second_derivative_is_refused(entry):
    arguments = entry.samples[0].make()
    inputs = [t.requires_grad_() for t in tensors_in([arguments.get(name) for name in entry.differentiable])]
    with reference.active():
        loss = sum(t.square().sum() for t in tensors_in(entry.function(**arguments)) if t.requires_grad)
        gradient = torch.autograd.grad(loss, inputs, create_graph=True)[0]
        with pytest.raises(NotImplementedError, match="second derivative"):
            gradient.sum().backward()


@entries(lambda entry: entry.compiles)
@pytest.mark.slow
@pytest.mark.repeats_a_compilation  # the graph is the same on both routes
def test_compiles_as_one_graph(route, entry):
    torch.compiler.reset()
    # Inductor would spend its time compiling C++ around our operators; test_wrapper.py has one run through it.
    compiled = torch.compile(entry.function, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = entry.samples[0].make()
    assert_same(run(route, entry, arguments, function=compiled), run(reference, entry, arguments))


@entries()
@pytest.mark.slow
def test_autocast_accepts_mixed_types_and_changes_nothing(route, entry):
    # Each device's default. Both types are tested alone, and every mixture is a compilation of its own.
    dtype = torch.bfloat16 if route is reference else torch.float16
    arguments = entry.samples[0].make()
    first = next(iter(arguments))
    arguments |= entry.cast({first: arguments[first]}, dtype)
    with torch.autocast(route.device, dtype):
        result = run(route, entry, arguments)
    assert_same(result, run(reference, entry, arguments))


@entries()
def test_inference_mode(route, entry):
    with torch.inference_mode():
        result = route(entry.function, launches=entry.has_kernel, **entry.samples[0].make())
    assert_same(result, reference(entry.function, **entry.samples[0].make()))


@entries(lambda entry: entry.syncs == 0)
def test_meta_tensors_give_the_shapes(entry):
    arguments = entry.samples[0].make()
    shaped = entry.function(**map_tensors(lambda t: t.to("meta"), arguments))
    real = reference(entry.function, **arguments)
    assert [(t.shape, t.dtype) for t in tensors_in(shaped)] == [(t.shape, t.dtype) for t in tensors_in(real)]


@contextlib.contextmanager
def host_reads():
    """Collects what would wait for a GPU: tensor methods that tritonops calls, and operators whose size is data."""
    reads = []

    def counting(name):
        method = getattr(torch.Tensor, name)

        def call(self, *args, **kwargs):
            caller = sys._getframe(1)
            only_off_gpus = caller.f_code.co_name == "check_values" and self.is_cpu
            if caller.f_globals["__name__"].startswith("tritonops.") and not only_off_gpus:
                reads.append(name)
            return method(self, *args, **kwargs)

        return mock.patch.object(torch.Tensor, name, call)

    with contextlib.ExitStack() as stack:
        for name in ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"):
            stack.enter_context(counting(name))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
            yield reads
    waiting = re.compile(r"aten::(nonzero|masked_select|_?unique.*|equal|allclose|bincount|repeat_interleave)")
    reads += [event.name for event in trace.events() if waiting.fullmatch(event.name)]


@entries(lambda entry: entry.has_kernel)
def test_host_syncs(kernel, entry):
    arguments = moved(entry.samples[0].make(), kernel.device)
    with kernel.active(), host_reads() as reads:
        evaluate(entry, arguments)
    assert len(reads) == entry.syncs, reads


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@needs_cuda
@entries(lambda entry: entry.has_kernel)
def test_syncs_that_cuda_reports(kernel, entry):
    arguments = moved(entry.samples[0].make(), kernel.device)
    with kernel.active(), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        entry.function(**arguments)  # compiles, and copies constant tables
        torch.cuda.set_sync_debug_mode("warn")
        try:
            entry.function(**arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in seen) == entry.syncs


@needs_cuda
@entries(lambda entry: entry.has_kernel and entry.syncs == 0)
def test_cuda_graph_capture(kernel, entry):
    arguments, graph = moved(entry.samples[0].make(), kernel.device), torch.cuda.CUDAGraph()
    with kernel.active():
        expected = entry.function(**arguments)
        with torch.cuda.graph(graph):
            captured = entry.function(**arguments)
    graph.replay()
    assert_same(captured, expected)

"""Routing, and what the wrapper does for every operator."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch

import tritonops
from tests.support import routes
from tests.support.fresh_process import run_python
from tritonops._cases.inputs import chain, clustered_boxes
from tritonops._core import bridge, routing, wrapper
from tritonops._core.checks import checked_host_values
from tritonops._core.tensors import moved
from tritonops.diagnostics.agreement import assert_same

CALL = "import torch, tritonops; print(tritonops.nms(torch.tensor([[0., 0, 4, 4]] * 2), torch.ones(2), 0.5).tolist())"


@pytest.mark.parametrize(
    ("device", "expected"), [("cuda:1", True), ("xpu", True), ("cpu", False), ("mps", False), ("xla", False)]
)
def test_auto_sends_only_gpu_tensors_to_kernels(device, expected):
    assert routing.uses_kernel("auto", torch.device(device)) == expected


def test_auto_on_this_machine(kernel):
    with tritonops.backend("auto"), routes.recorded_launches() as launches:
        result = tritonops.nms(*moved(chain(4), kernel.device), 0.5)
    assert (result.tolist(), result.device.type) == ([0, 2], kernel.device)
    assert bool(launches) == (kernel.device != "cpu")


def test_reference_returns_results_on_the_inputs_device(kernel):
    with routes.reference.active():
        result = tritonops.nms(*moved(chain(4), kernel.device), 0.5)
    assert (result.tolist(), result.device.type) == ([0, 2], kernel.device)


def test_backend_nests_and_survives_errors():
    with tritonops.backend("reference"):
        with pytest.raises(KeyError), tritonops.backend("triton"):
            raise KeyError(routing.choice.name)
        assert routing.choice.name == "reference"


def test_backend_belongs_to_its_thread():
    seen, default = [], routing.choice.name
    with tritonops.backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(routing.choice.name))
        thread.start()
        thread.join()
    assert seen == [default]


def test_unknown_backend():
    with pytest.raises(ValueError, match=r"backend name must be .* got 'cuda'"), tritonops.backend("cuda"):
        pass


def test_backward_takes_the_route_of_forward(kernel):
    boxes = clustered_boxes(5).to(kernel.device).requires_grad_()
    with kernel.active():
        on_kernel = tritonops.box_iou(boxes, boxes).sum()
    with routes.reference.active():
        on_reference = tritonops.box_iou(boxes, boxes).sum()
    with tritonops.backend("reference"), routes.recorded_launches() as launches:
        on_kernel.backward()
    assert launches
    with tritonops.backend("triton"), routes.recorded_launches() as launches:
        on_reference.backward()
    assert not launches


def test_compiled_code_follows_the_backend(kernel):
    torch.compiler.reset()
    compiled = torch.compile(tritonops.nms, fullgraph=True, backend="aot_eager")
    for route in (routes.reference, kernel, routes.reference):
        assert route(compiled, *chain(4), 0.5).tolist() == [0, 2]


@pytest.mark.slow
def test_inductor_with_changing_sizes():
    def step(boxes, scores):
        kept = boxes[tritonops.nms(boxes, scores, 0.5)]
        return tritonops.generalized_box_iou(kept, boxes).sum()

    def value_and_gradient(function, count):
        boxes, scores = chain(count)
        value = function(boxes.requires_grad_(), scores)
        return value, torch.autograd.grad(value, boxes)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    with routes.reference.active():
        for count in (9, 2, 30):
            assert_same(value_and_gradient(compiled, count), value_and_gradient(step, count))


def test_bridge_protects_inputs_and_keeps_the_promise():
    tensor = torch.arange(6.0).view(2, 3)
    array = bridge.to_numpy(tensor)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    assert bridge.from_numpy(array, torch.empty(2, 3)).data_ptr() != tensor.data_ptr()
    result = bridge.from_numpy(np.arange(6.0).reshape(2, 3)[::-1], torch.empty(3, 2, dtype=torch.bfloat16).t())
    assert (result.dtype, result.stride(), result.tolist()) == (torch.bfloat16, (1, 2), [[3, 4, 5], [0, 1, 2]])


@pytest.mark.parametrize(
    ("prelude", "variables", "message"),
    [
        ("", {"TRITONOPS_BACKEND": "gpu"}, "TRITONOPS_BACKEND must be 'auto', 'reference' or 'triton', got 'gpu'"),
        ("", {"TRITONOPS_BACKEND": "triton"}, "can't run cpu tensors here. Move them to a GPU, set TRITON_INTERPRET=1"),
        (
            "import os, triton; os.environ['TRITON_INTERPRET'] = '1';",
            {"TRITONOPS_BACKEND": "triton"},
            "set TRITON_INTERPRET before triton is imported",
        ),
        ("import sys; sys.modules['triton'] = None;", {"TRITONOPS_BACKEND": "triton"}, "need the triton package"),
    ],
    ids=["unknown", "no device", "interpreter too late", "no triton"],
)
def test_unusable_backend_says_what_to_do(prelude, variables, message):
    assert message in run_python("-c", prelude + CALL, **variables).stderr


def test_reference_route_needs_neither_triton_nor_torchvision():
    done = run_python("-c", "import sys; sys.modules['triton'] = sys.modules['torchvision'] = None;" + CALL)
    assert done.stdout == "[0]\n", done.stderr


def test_reference_package_needs_no_torch():
    done = run_python(
        "-c",
        "import importlib, pkgutil, sys; sys.modules['torch'] = sys.modules['triton'] = None\n"
        "import tritonops_reference as package\n"
        "for module in pkgutil.walk_packages(package.__path__, 'tritonops_reference.'):\n"
        "    print(importlib.import_module(module.name).__name__)",
    )
    assert done.returncode == 0, done.stderr
    assert "tritonops_reference.nms.nms" in done.stdout.split()


def test_a_gpu_without_float64_is_refused(monkeypatch):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: mock.Mock(has_fp64=False))
    with pytest.raises(RuntimeError, match="need float64 arithmetic, which xpu:0"):
        wrapper.OPERATORS["nms"]._find_launcher(torch.device("xpu:0"))


def test_host_values_reach_a_gpu_through_pinned_memory_of_their_own():
    sizes, staged = torch.tensor([[8.0, 9]]), mock.Mock()
    with mock.patch.object(torch, "empty_like", return_value=staged) as allocate:
        checked_host_values("sizes", sizes, torch.float32, torch.device("cuda"))
    assert allocate.call_args.kwargs == {"pin_memory": True}
    staged.copy_.return_value.to.assert_called_once_with(torch.device("cuda"), non_blocking=True)

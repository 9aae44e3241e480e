"""The wrapper's two doors: which calls take which, and that both give the same."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.support.routes import reference
from tests.support.table import entries, run
from tritonops._cases.inputs import clustered_boxes
from tritonops._core import eager, wrapper
from tritonops._core.tensors import map_tensors, tensors_in
from tritonops._core.wrapper import Operator, _with_lists
from tritonops.diagnostics.agreement import assert_same


def library_door():
    return mock.patch.object(eager, "nothing_watches", return_value=False)


@contextlib.contextmanager
def arrivals():
    """Collects the operators that run, each with its arguments. Tensors are reduced to their types and shapes."""
    seen, real = [], Operator.run

    def recording(operator, args, *route):
        seen.append((operator.name, repr(map_tensors(lambda t: (t.dtype, t.shape), _with_lists(args)))))
        return real(operator, args, *route)

    with mock.patch.object(Operator, "run", recording):
        yield seen


def watched_library():
    """That door begins with this check."""
    return mock.patch.object(wrapper, "check_one_device")


@entries(lambda entry: entry.has_kernel)
def test_both_doors_pass_on_the_same_arguments_and_results(entry):
    """So what the other tests show of a kernel behind one door holds behind the other."""
    for sample in (sample for sample in entry.samples if not sample.large):
        with watched_library() as library, arrivals() as eager_calls:
            direct = run(reference, entry, sample.make())
        assert not library.called
        with library_door(), arrivals() as library_calls:
            library = run(reference, entry, sample.make())
        assert eager_calls == library_calls
        torch.testing.assert_close(tensors_in(direct), tensors_in(library), rtol=0, atol=0, equal_nan=True)


@entries(lambda entry: entry.has_kernel)
@pytest.mark.slow
def test_kernels_behind_the_library_door(kernel, entry):
    with library_door():
        result = run(kernel, entry, entry.samples[0].make())
    assert_same(result, run(reference, entry, entry.samples[0].make()))


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Forwarding(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("context", "prepare", "through_library"),
    [
        (contextlib.nullcontext, torch.clone, False),
        (contextlib.nullcontext, torch.nn.Parameter, False),
        (torch.inference_mode, torch.clone, False),
        (lambda: torch.autocast("cpu"), torch.clone, False),
        (Passing, torch.clone, True),
        (Forwarding, torch.clone, True),
        (forward_ad.dual_level, torch.clone, True),
        (contextlib.nullcontext, lambda boxes: boxes.as_subclass(Subclass), True),
        (contextlib.nullcontext, lambda boxes: torch.complex(boxes, -boxes).conj().imag, True),
    ],
    ids=["plain", "parameter", "inference", "autocast", "dispatch", "function", "dual", "subclass", "lazily negated"],
)
def test_the_door_that_a_call_takes(route, context, prepare, through_library):
    boxes = clustered_boxes(5).to(route.device)
    expected = reference(tritonops.box_iou, boxes, boxes)
    with route.active(), watched_library() as library, context():
        result = tritonops.box_iou(boxes, prepare(boxes))
    assert library.called == through_library
    assert_same(result.detach().as_subclass(torch.Tensor).cpu(), expected)


def test_a_frame_that_dynamo_leaves_uncompiled_takes_the_library_door():
    """Dynamo would compile the frames that it calls, the NumPy reference among them."""
    uncompiled = torch.compiler.disable(eager.nothing_watches, recursive=False)
    assert uncompiled()
    torch.compiler.reset()
    assert not torch.compile(lambda x: (x + 1, uncompiled()), backend="eager")(torch.ones(1))[1]


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_profiles_name_the_operator(needs_gradient):
    boxes = clustered_boxes(5).requires_grad_(needs_gradient)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        reference(tritonops.box_iou, boxes, boxes)
    assert [event.name for event in trace.events()].count("tritonops::box_overlap") == 1

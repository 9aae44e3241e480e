"""Every entry of the case table gives the same answer on both routes, in every type and layout."""

import pkgutil

import pytest
import torch

from tests.support.memory import assert_holds_little
from tests.support.routes import RUNNER, reference
from tests.support.table import entries, on_every_triton, run, samples
from tritonops._cases import TABLE
from tritonops._cases.evaluation import evaluate
from tritonops._core.tensors import map_tensors, tensors_in
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.determinism import deterministic_algorithms
from tritonops.kernels.nms._results import SLACK

REPEATS = pytest.mark.repeats_a_compilation


def same_bits(first, second):
    torch.testing.assert_close(tensors_in(first), tensors_in(second), rtol=0, atol=0, equal_nan=True)


def holding_little(function):
    """Checks the results on their own device, since moving them would copy them."""

    def checked(**arguments):
        results = function(**arguments)
        assert_holds_little(results, SLACK)
        return results

    return checked


@pytest.mark.first_pass
@samples(lambda entry, sample: entry.has_kernel, lambda e, sample: on_every_triton(e, sample is e.samples[0]))
def test_kernel_equals_reference(kernel, entry, sample):
    arguments = sample.make()
    expected = run(reference, entry, arguments)
    for mode in entry.deterministic_modes:
        with deterministic_algorithms(mode):
            actual = run(kernel, entry, arguments, sample.launches, function=holding_little(entry.function))
        assert_same(actual, expected)
    same_bits(arguments, sample.make())


@samples(lambda entry, sample: entry.peer and sample.peer_agrees)
def test_reference_equals_peer(entry, sample):
    expected = evaluate(entry, sample.make(), pkgutil.resolve_name(entry.peer))
    assert_same(run(reference, entry, sample.make()), expected)


def marks_of_type(entry, dtype):
    """The interpreter has float16, for which the test of autocast compiles. Its bfloat16 differs between releases."""
    mended = dtype == torch.bfloat16 and RUNNER == "interpreter"
    return [REPEATS] * (dtype == torch.float16) + on_every_triton(entry, mended)


@pytest.mark.parametrize(
    ("entry", "dtype"),
    [pytest.param(e, d, id=f"{e.name}-{str(d)[6:]}", marks=marks_of_type(e, d)) for e in TABLE for d in e.dtypes],
)
def test_every_type_agrees_with_a_float64_run(route, entry, dtype):
    arguments = entry.cast(entry.samples[0].make(), dtype)
    widened = map_tensors(torch.Tensor.double, {k: v for k, v in arguments.items() if holds_floats(entry, k)})
    outputs, gradients = run(route, entry, arguments)
    exact_outputs, exact_gradients = run(reference, entry, arguments | widened)
    if dtype.is_floating_point:
        assert_same((outputs, gradients), (exact_outputs, exact_gradients))
    else:  # whole coordinates may stay whole
        assert_same(*map_tensors(lambda t: t if t.is_floating_point() else t.double(), (outputs, exact_outputs)))
    promised = run(reference, entry, arguments)
    assert [t.dtype for t in tensors_in((outputs, gradients))] == [t.dtype for t in tensors_in(promised)]


@entries(lambda entry: entry.name in ("roi_align", "three_nn"))
def test_bfloat16_beside_float64(kernel, entry):
    arguments = entry.cast(entry.samples[0].make(), torch.float64)
    first = next(iter(arguments))
    arguments |= entry.cast({first: arguments[first]}, torch.bfloat16)
    assert_same(run(kernel, entry, arguments), run(reference, entry, arguments))


def holds_floats(entry, argument):
    tensors = tensors_in(entry.samples[0].make()[argument])
    return bool(tensors) and all(tensor.is_floating_point() for tensor in tensors)


def with_gaps(tensor):
    """Every other element of a larger tensor, at an odd offset, with poison between."""
    padded = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan if tensor.is_floating_point() else 99)
    return padded[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def reversed_dimensions(tensor):
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


@entries()
@pytest.mark.parametrize("layout", [with_gaps, pytest.param(reversed_dimensions, marks=REPEATS), misaligned])
def test_any_layout(route, entry, layout):
    check_layout(route, entry, layout)


@entries(lambda entry: any(t.dim() == 4 for t in tensors_in(entry.samples[0].make())))
def test_channels_last(route, entry):
    check_layout(route, entry, channels_last)


def check_layout(route, entry, layout):
    arguments = entry.samples[0].make()
    result = run(route, entry, map_tensors(layout, arguments), upstream_layout=layout)
    assert_same(result, run(reference, entry, arguments))
    assert all(output.is_contiguous() for output in tensors_in(result[0]))


@entries(lambda entry: entry.differentiable)
def test_upstream_gradient_with_zero_strides(route, entry):
    def ones(tensor):
        return tensor.new_ones(()).expand(tensor.shape)

    arguments = entry.samples[0].make()
    expected = run(reference, entry, arguments, upstream_layout=torch.ones_like)
    assert_same(run(route, entry, arguments, upstream_layout=ones), expected)


@entries(lambda entry: entry.has_kernel)
@pytest.mark.compiled_only  # the interpreter runs programs in one order, so it always repeats
def test_results_repeat_bit_for_bit(kernel, entry, monkeypatch):
    with deterministic_algorithms(entry.float_atomics):
        first = run(kernel, entry, entry.samples[0].make())
        monkeypatch.setenv("PTXSIM_REVERSE", "1")  # the simulator then runs programs last to first
        same_bits(run(kernel, entry, entry.samples[0].make()), first)

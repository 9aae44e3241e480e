"""Deformable convolution: values worked out by hand, torchvision's outputs and gradients, and the module."""

import contextlib
import functools
import inspect
import tracemalloc
from unittest import mock

import pytest
import torch
import torchvision
from torch.nn.functional import conv2d
from torch.utils._pytree import tree_leaves

from tests.support import compiler, routes
from tests.support.routes import compiled_only, large_memory, reference
from tritonops import DeformConv2d, deform_conv2d
from tritonops._cases.deformable.deform_conv import convolution, towards
from tritonops._cases.inputs import generator
from tritonops._core.tensors import moved
from tritonops.diagnostics.agreement import assert_same, difference
from tritonops.kernels.common.tuning import overridden
from tritonops.kernels.deformable import _products

TENSORS = ("input", "offset", "weight", "bias", "mask")
GROUPED = {"groups": 2, "offset_groups": 3, "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}


def with_gradients(arguments, function=deform_conv2d, wrt=TENSORS, upstream=None):
    """The output, and by name the gradients."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in wrt if arguments.get(name) is not None}
    out = function(**arguments | leaves)
    if upstream is None:
        upstream = torch.randint(-8, 9, out.shape, generator=generator()) / 8
    gradients = torch.autograd.grad(out, list(leaves.values()), upstream.to(out).expand(out.shape))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def peer(arguments):
    widened = {name: arguments[name].double() for name in TENSORS if arguments[name] is not None}
    return with_gradients(arguments | widened, torchvision.ops.deform_conv2d)


def ramp():
    return torch.arange(16.0).view(1, 1, 4, 4)


def one_sample(route, features, y, x, mask=1.0):
    """The map read at (y, x), and the gradients of that."""
    arguments = {
        "input": features,
        "offset": torch.tensor([y, x], dtype=torch.float32).view(1, 2, 1, 1),
        "weight": torch.ones(1, 1, 1, 1),
        "mask": torch.full((1, 1, 1, 1), mask),
        "stride": features.shape[2:],
    }
    return route(with_gradients, arguments, upstream=torch.ones(()))


@contextlib.contextmanager
def small_tiles(values):
    with (
        mock.patch("tritonops.kernels.deformable.deform_conv.TILE_VALUES", values),
        mock.patch("tritonops_reference.deformable.deform_conv.CHUNK_VALUES", values),
    ):
        yield


@pytest.mark.parametrize(
    ("y", "x", "value", "slopes", "cells"),
    [
        (1.5, 0.25, 6.25, [4, 1], {4: 0.375, 5: 0.125, 8: 0.375, 9: 0.125}),
        (-0.5, 2, 1, [2, 0.5], {2: 0.5}),
        (3.5, 3.5, 3.75, [-7.5, -7.5], {15: 0.25}),
        (-1, 2, 0, [2, 0], {}),
        (4, 2, 0, [0, 0], {}),
        (1, -1.5, 0, [0, 0], {}),
        (2.0**32, 1, 0, [0, 0], {}),
        (1, -3e38, 0, [0, 0], {}),
    ],
)
def test_one_sample(route, y, x, value, slopes, cells):
    result = one_sample(route, ramp(), y, x, mask=2.0)
    assert (result["out"].item(), result["weight"].item(), result["mask"].item()) == (2 * value, 2 * value, value)
    assert (result["offset"].flatten() / 2).tolist() == slopes
    assert (result["input"].flatten() / 2).tolist() == [cells.get(cell, 0) for cell in range(16)]


@pytest.mark.parametrize(("y", "x"), [(torch.nan, 1), (1, torch.inf), (-torch.inf, 1)])
def test_an_offset_that_is_not_finite_gives_nan(route, y, x):
    result = one_sample(route, ramp(), y, x)
    assert result["out"].isnan().all()
    assert result["weight"].isnan().all()
    assert not any(result[name].any() for name in ("input", "offset", "mask"))


def test_a_cell_without_a_share_is_ignored(route):
    features = ramp()
    features[0, 0, 2, 2] = torch.inf
    result = one_sample(route, features, 1, 1)
    assert (result["out"].item(), result["mask"].item(), result["offset"].flatten().tolist()) == (5, 5, [4, 1])


def test_an_infinite_upstream_value_stays_in_its_cell(route):
    arguments = {"input": ramp(), "offset": torch.zeros(1, 2, 4, 4), "weight": torch.ones(1, 1, 1, 1)}
    upstream = torch.where(ramp() == 5, torch.inf, 1)
    assert torch.equal(route(with_gradients, arguments, upstream=upstream)["input"], upstream)


def test_zero_offsets_give_a_plain_convolution(route):
    arguments = convolution((1, 6, 4, 3), 4, (2, 3), **GROUPED) | {"mask": None}
    arguments["offset"].zero_()
    options = [arguments[name] for name in ("input", "weight", "bias", "stride", "padding", "dilation")]
    assert_same(route(deform_conv2d, **arguments), conv2d(*options, groups=2))


def test_awkward_batch_size(route):
    images = torch.arange(37.0).view(37, 1, 1, 1).expand(37, 1, 3, 3)
    out = route(deform_conv2d, images, torch.zeros(37, 18, 1, 1), torch.ones(1, 1, 3, 3))
    assert out.flatten().tolist() == [9 * n for n in range(37)]


@pytest.mark.parametrize("shape", [(3, 1, 32768, 32768), (1, 1, 65540, 32768)], ids=["batch", "plane"])
@large_memory
def test_addresses_past_two_to_the_31(route, shape):
    features = torch.empty(shape, dtype=torch.float16, device=route.device)
    features[:, 0, -2:, :2] = torch.tensor([[1, 2], [5, 6]])
    offset = torch.tensor([shape[2] - 1.5, 0.5]).view(1, 2, 1, 1).expand(shape[0], 2, 1, 1)
    arguments = {"input": features, "offset": offset, "weight": torch.ones(1, 1, 1, 1), "stride": shape[2:]}
    result = route(with_gradients, arguments, wrt=["offset"], upstream=torch.ones(()))
    assert (result["out"][-1].item(), result["offset"][-1].flatten().tolist()) == (3.5, [4, 1])


@pytest.mark.parametrize("name", ["offset", "mask"])
@pytest.mark.parametrize("axis", range(4))
@large_memory
def test_strides_past_two_to_the_31(kernel, name, axis):
    arguments = convolution((3, 1, 3, 5), 1, (1, 3))
    dense = arguments[name].half()
    strides = [2**30 if dimension == axis else step for dimension, step in enumerate(dense.stride())]
    sparse = torch.empty_strided(dense.shape, strides, dtype=dense.dtype, device=kernel.device).copy_(dense)
    expected = reference(deform_conv2d, **arguments | {name: dense})
    assert_same(kernel(deform_conv2d, **arguments | {name: sparse}), expected)


def test_a_fraction_keeps_its_precision_far_from_the_origin(route):
    features = torch.zeros(1, 1, 1, 2**22 + 2)
    features[..., -1] = 1
    offset = torch.tensor([0, 0, 0, 0.1]).view(1, 2, 1, 2)
    assert route(deform_conv2d, features, offset, torch.ones(1, 1, 1, 1), stride=2**22)[0, 0, 0, 1] == 0.1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_sum_in_float32(route, dtype):
    """The samples, 81,920 and 81,888, overflow float16 and are equal in bfloat16."""
    features = torch.tensor([160, 160, 160, 159], dtype=dtype).view(1, 2, 1, 2)
    offset = torch.tensor([0, 1 / 16], dtype=dtype).view(1, 2, 1, 1)
    weight = torch.tensor([1, -1], dtype=dtype).view(1, 2, 1, 1)
    mask = torch.full((1, 1, 1, 1), 512, dtype=dtype)
    with torch.autocast(route.device, dtype):
        out = route(deform_conv2d, features, offset, weight, stride=2, mask=mask)
    assert (out.dtype, out.item()) == (dtype, 32)


def in_type(arguments, dtype, names):
    return arguments | {name: arguments[name].to(dtype) for name in names}


@pytest.mark.parametrize("dtype", _products.HALVES, ids=str)
@pytest.mark.parametrize("weight_is_half", [True, False])
def test_products_are_half_if_map_and_weight_are(kernel, dtype, weight_is_half):
    arguments = in_type(convolution((1, 2, 3, 3), 2, (2, 2)), dtype, ["input", "weight"][: 1 + weight_is_half])
    if not _products.has_half_products(arguments["input"].to(kernel.device)):
        pytest.skip("this GPU has no such products")
    with mock.patch("tritonops.kernels.deformable.deform_conv.multiply", wraps=_products.multiply) as multiply:
        result = kernel(with_gradients, arguments)
    operands = [tensor.dtype for call in multiply.call_args_list for tensor in call.args]
    assert operands == [dtype if weight_is_half else torch.float32] * 6
    assert_same(result, peer(arguments))


def test_a_mask_may_take_a_float16_sample_out_of_range(route):
    arguments = {
        "input": torch.tensor([60000, 2.0]).view(1, 1, 1, 2),
        "offset": torch.zeros(1, 2, 1, 2),
        "weight": torch.full((1, 1, 1, 1), 2.0**-8),
        "mask": torch.tensor([8, 0.5]).view(1, 1, 1, 2),
    }
    result = route(
        with_gradients, in_type(arguments, torch.float16, arguments), upstream=torch.full((1, 1, 1, 2), 1 / 64)
    )
    assert result["out"].flatten().tolist() == [1875, 2.0**-8]
    assert result["weight"].item() == 7500


@pytest.mark.parametrize("dtype", _products.HALVES, ids=str)
def test_a_device_gets_half_operands_and_gives_float32(dtype):
    operand = torch.empty(1, 2, 2, dtype=dtype, device="meta")
    with mock.patch.object(torch, "bmm", wraps=torch.bmm) as bmm:
        assert _products.multiply(operand, operand).dtype == torch.float32
    assert [tensor.dtype for tensor in bmm.call_args.args] == [dtype, dtype]


def test_half_products_are_tried_again_when_a_setting_changes(monkeypatch, request):
    def multiply(*_):
        if matmul.allow_fp16_accumulation or library.return_value == "ck":
            raise RuntimeError("not with these settings")

    matmul, library, weight = torch.backends.cuda.matmul, mock.Mock(return_value="cublas"), torch.ones(1).half()
    monkeypatch.setattr(_products, "multiply", multiply)
    request.addfinalizer(functools.partial(setattr, matmul, "allow_fp16_accumulation", matmul.allow_fp16_accumulation))
    monkeypatch.setattr(_products, "_multiplies", functools.cache(_products._multiplies.__wrapped__))
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", library)
    for accumulation, library.return_value, expected in (
        (False, "cublas", True),
        (True, "cublas", False),
        (False, "ck", False),
    ):
        matmul.allow_fp16_accumulation = accumulation
        assert _products.has_half_products(weight) == expected


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("gfx90a:sramecc+:xnack-", torch.float16, False),
        ("gfx90a", torch.bfloat16, True),
        ("gfx942", torch.float16, True),
    ],
)
def test_float16_products_are_avoided_where_a_backward_pass_rounds_them(monkeypatch, name, dtype, expected):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(gcnArchName=name))
    with mock.patch.object(torch, "ones"), mock.patch.object(_products, "multiply"):
        assert _products._multiplies.__wrapped__(torch.device("cuda", 0), dtype) == expected


def test_a_device_without_half_products_multiplies_in_float32(kernel, monkeypatch):
    def refuse(*_):
        raise RuntimeError("not on this GPU")

    monkeypatch.setattr(_products, "multiply", refuse)
    monkeypatch.setattr(_products, "_multiplies", _products._multiplies.__wrapped__)
    arguments = in_type(convolution((1, 2, 3, 3), 2, (2, 2)), torch.float16, TENSORS)
    with routes.recorded_launches() as launches:
        assert_same(kernel(deform_conv2d, **arguments), peer(arguments)["out"])
    assert launches[0].args[0].dtype == torch.float32


@compiled_only
@pytest.mark.parametrize("dtype", _products.HALVES, ids=str)
@pytest.mark.parametrize("names", [TENSORS, ("input", "weight")], ids=["all", "float32_offsets"])
@pytest.mark.parametrize("options", [{"padding": (1, 1)}, GROUPED], ids=["plain", "groups"])
def test_half_products_round_only_the_results(kernel, dtype, names, options):
    """Over several tiles, and by the strict measure of `verify`."""
    arguments = in_type(convolution((2, 96, 9, 11), 32, (3, 3), **options), dtype, names)
    with small_tiles(2**16):
        result = kernel(with_gradients, arguments)
    for name, exact in peer(arguments).items():
        assert difference(result[name], exact, rounded_once=True) is None, name


def test_an_infinite_half_cell_stays_infinite(route):
    features = ramp().half().index_fill(3, torch.tensor(1), -torch.inf)
    assert torch.equal(route(deform_conv2d, features, torch.zeros(1, 2, 4, 4), torch.ones(1, 1, 1, 1).half()), features)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_leaves_the_products_and_the_types_alone(route, dtype):
    arguments = convolution((1, 4, 3, 3), 2, (2, 2))
    arguments |= {"input": arguments["input"].to(dtype), "offset": arguments["offset"].bfloat16()}
    with torch.autocast(route.device, torch.bfloat16):
        result = route(with_gradients, arguments)
    assert [tensor.dtype for tensor in result.values()] == [arguments[name].dtype for name in ("input", *TENSORS)]
    assert_same(result, peer(arguments))


@pytest.mark.parametrize("name", TENSORS)
def test_one_gradient_alone(route, name):
    arguments = convolution((1, 2, 3, 3), 2, (2, 2))
    assert_same(route(with_gradients, arguments, wrt=[name])[name], peer(arguments)[name])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradient_has_the_layout_of_the_map(route, layout):
    arguments = convolution((1, 2, 3, 3), 2, (2, 2))
    arguments["input"] = arguments["input"].contiguous(memory_format=layout)
    assert route(with_gradients, arguments)["input"].is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("shape", "positions"), [((3, 2, 2, 3), 8), ((1, 2, 3, 3), 4), ((1, 2, 2, 4), 2)], ids=["images", "rows", "columns"]
)
def test_tiles_join_up(route, shape, positions):
    arguments = convolution(shape, 2, (1, 2), groups=2)
    with small_tiles(positions * 38), routes.recorded_launches() as launches:
        assert_same(route(with_gradients, arguments), peer(arguments))
    assert route is reference or len(launches) >= 8


def test_reference_memory_does_not_grow_with_the_columns():
    arguments = convolution((1, 32, 100, 100), 1, (5, 5), padding=(2, 2))
    column_bytes = 4 * 32 * 25 * 100 * 100
    with small_tiles(2**16):
        tracemalloc.start()
        try:
            reference(deform_conv2d, **arguments)
            assert tracemalloc.get_traced_memory()[1] < column_bytes / 5
        finally:
            tracemalloc.stop()


def test_kernel_buffers_are_bounded(kernel):
    arguments = moved(convolution((2, 64, 40, 50), 1, (3, 3)), kernel.device)
    with small_tiles(2**18), routes.recorded_launches(run=False), kernel.active() as launches:
        with_gradients(arguments)
    assert max(arg.numel() for launch in launches for arg in tree_leaves(launch.args) if torch.is_tensor(arg)) <= 2**18


@compiled_only
def test_gradient_of_samples_in_one_place_repeats(kernel, monkeypatch):
    arguments = convolution((1, 3, 16, 32), 1, (1, 1)) | {"weight": torch.ones(1, 3, 1, 1), "mask": None}
    arguments["offset"] = 1.25 - torch.stack(torch.meshgrid(torch.arange(16), torch.arange(32), indexing="ij"))[None]
    upstream = torch.linspace(0.1, 1, 512).view(16, 32)
    first = kernel(with_gradients, arguments, upstream=upstream)
    assert_same(first["input"][0, :, 1:3, 1:3], 281.6 * torch.tensor([[9, 3], [3, 1]]).expand(3, 2, 2) / 16)
    monkeypatch.setenv("PTXSIM_REVERSE", "1")
    torch.testing.assert_close(kernel(with_gradients, arguments, upstream=upstream), first, rtol=0, atol=0)


@compiled_only
@pytest.mark.parametrize("crowd", [32, 128])
def test_crowds_of_every_size_side_by_side(kernel, monkeypatch, crowd):
    """Runs on either side of each length at which the pieces change, in neighbouring squares, and some off the map."""
    lengths = torch.tensor([1, 33, 32, 31, 159, 160, 127, 128, 2079, 2080, 5, 8223, 8224, 3198])
    square = torch.arange(len(lengths)).repeat_interleave(lengths)[torch.randperm(153 * 160, generator=generator())]
    arguments = convolution((1, 4, 153, 160), 2, (1, 1), groups=2, offset_groups=2)
    y, x = (square // 5 - 0.75).view(153, 160), (square % 5 - 1.625).view(153, 160)
    arguments["offset"] = towards(arguments, torch.stack([y, x]), torch.stack([x, y]))
    with overridden(deform_conv2d_backward_crowd=crowd):
        first = kernel(with_gradients, arguments, wrt=["input"])
        monkeypatch.setenv("PTXSIM_REVERSE", "1")
        assert torch.equal(kernel(with_gradients, arguments, wrt=["input"])["input"], first["input"])
    assert_same(first["input"], peer(arguments)["input"])


@compiled_only
def test_an_infinity_in_a_crowd_stays_in_its_cell_and_channel(kernel):
    arguments = convolution((1, 70, 16, 16), 70, (1, 1), groups=70) | {"weight": torch.ones(70, 1, 1, 1), "mask": None}
    arguments["offset"] = towards(arguments, torch.tensor(2.0), torch.tensor(3.0))
    upstream, expected = torch.ones(1, 70, 16, 16), torch.zeros(1, 70, 16, 16)
    upstream[0, 66, 0, 0] = torch.inf
    expected[0, :, 2, 3] = upstream.sum((0, 2, 3))
    assert torch.equal(kernel(with_gradients, arguments, wrt=["input"], upstream=upstream)["input"], expected)


def test_deterministic_mode_changes_nothing(route):
    arguments = convolution((1, 2, 3, 3), 2, (2, 2))
    expected = route(with_gradients, arguments)
    torch.use_deterministic_algorithms(True)  # which also fills every new buffer with NaN
    try:
        torch.testing.assert_close(route(with_gradients, arguments), expected, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@compiled_only
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel_size", "options"),
    [
        ((2, 128, 13, 21), 8, (3, 3), {"padding": (1, 1), "spread": 3}),
        ((2, 96, 9, 11), 6, (3, 2), GROUPED),
        ((3, 210, 5, 7), 4, (2, 3), GROUPED),
        ((33, 4, 6, 5), 8, (3, 3), {"groups": 4, "offset_groups": 4}),
    ],
    ids=["plain", "aligned_groups", "odd_groups", "depthwise"],
)
def test_equals_torchvision(route, shape, outputs, kernel_size, options, version):
    arguments = convolution(shape, outputs, kernel_size, **options) | ({"mask": None} if version == 1 else {})
    assert_same(route(with_gradients, arguments), peer(arguments))


@pytest.mark.slow
def test_sizes_do_not_recompile(kernel):
    with routes.recorded_launches(run=False), kernel.active() as launches:
        for images, height, width, side in [(1, 1, 1, 1), (2, 16, 32, 1), (16, 7, 5, 3), (3, 18, 18, 3)]:
            arguments = convolution((images, 16, height, width), 4, (side, side), stride=(images, 1))
            with_gradients(moved(arguments, kernel.device))
    assert list(compiler.compile_for("sm_90", compiler.described(launches)).values()) == [1, 1, 1, 1]


def test_signatures_are_torchvision_s():
    def parameters(function):
        return [(name, parameter.default) for name, parameter in inspect.signature(function).parameters.items()]

    theirs = torchvision.ops.DeformConv2d
    assert parameters(deform_conv2d) == parameters(torchvision.ops.deform_conv2d)
    assert parameters(DeformConv2d) == parameters(theirs)
    assert parameters(DeformConv2d.forward) == parameters(theirs.forward)


@pytest.mark.parametrize(
    "options", [{}, {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2, "bias": False}]
)
def test_module_is_torchvision_s(options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = torchvision.ops.DeformConv2d(4, 6, (3, 2), **options)
        torch.manual_seed(0)
        ours = DeformConv2d(4, 6, (3, 2), **options)
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(theirs.state_dict())

    geometry = {name: getattr(ours, name) for name in ("stride", "padding", "dilation")}
    arguments = convolution((2, 4, 5, 5), 6, (3, 2), **geometry)
    inputs = [arguments[name] for name in ("input", "offset", "mask")]
    assert_same(reference(ours, *inputs), theirs(*inputs))


@pytest.mark.parametrize(
    ("name", "value"), [("in_channels", 3), ("out_channels", 5), ("groups", 0), ("kernel_size", 0), ("stride", (1,))]
)
def test_module_names_a_bad_argument(name, value):
    with pytest.raises(ValueError, match=name):
        DeformConv2d(**{"in_channels": 4, "out_channels": 6, "kernel_size": 3, "groups": 2} | {name: value})

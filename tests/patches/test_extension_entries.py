"""Each entry point of each supplied module, under its import name, against a formulation in plain torch."""

import math

import pytest
import scipy.ndimage
import shapely
import torch
import torchvision
from torch.nn import functional

import tritonops
from tests.support.extensions import clone, supplied  # noqa: F401
from tests.support.routes import operators_run
from tritonops._cases.inputs import generator
from tritonops._core.tensors import moved

pytestmark = pytest.mark.usefixtures("clone")
SHAPES, STARTS = torch.tensor([(3, 4), (2, 2)]), torch.tensor([0, 12])


def drawn(*shapes, low=-1.0, high=1.0):
    rng = generator()
    return [low + (high - low) * torch.rand(shape, generator=rng) for shape in shapes]


def by_autograd(function, *tensors):
    """The output, an upstream gradient, and the gradients of all `tensors`."""
    leaves = [tensor.double().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    (upstream,) = drawn(output.shape)
    return (
        output.detach().float(),
        upstream,
        [g.float() for g in torch.autograd.grad(output, leaves, upstream.double())],
    )


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def bilinear(maps, x, y):
    """`[N, C, H, W]` at `[N, ...]` positions in cells, with zeros around, as `[N, C, ...]`."""
    height, width = maps.shape[2:]
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1).view(len(maps), -1, 1, 2)
    return functional.grid_sample(maps, grid, align_corners=False).view(*maps.shape[:2], *x.shape[1:])


def attention(value, locations, weights):
    images, _, heads, _ = value.shape
    total = 0
    for level, ((height, width), start) in enumerate(zip(SHAPES.tolist(), STARTS.tolist(), strict=True)):
        maps = value[:, start : start + height * width].permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, (height, width))
        x, y = locations[:, :, :, level].transpose(1, 2).flatten(0, 1).unbind(-1)
        samples = bilinear(maps, x * width - 0.5, y * height - 0.5).unflatten(0, (images, heads))
        total = total + torch.einsum("bhcqp,bqhp->bqhc", samples, weights[:, :, :, level])
    return total.flatten(2)


@pytest.mark.parametrize("name", ["MultiScaleDeformableAttention", "groundingdino._C"])
def test_attention(route, name):
    value, locations, weights = drawn((2, 16, 2, 4), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2), low=-0.1, high=1.1)
    output, upstream, gradients = by_autograd(attention, value, locations, weights)
    arguments = value, SHAPES, STARTS, locations, weights
    with supplied(name) as module, operators_run() as ran:
        assert_close(route(module.ms_deform_attn_forward, *arguments, 64), output)
        assert_close(route(module.ms_deform_attn_backward, *arguments, upstream, 64), gradients)
    assert ran == {"strict_ms_deform_attn": 1, "strict_ms_deform_attn_backward": 1}


def test_flash_attention(route):
    def unpacked(value, packed):
        weights = packed[..., 8:].softmax(-1).unflatten(3, (2, 2))
        return attention(value, packed[..., :8].unflatten(3, (2, 2, 2)), weights)

    value, packed = drawn((2, 16, 2, 4), (2, 3, 2, 12), low=-0.1, high=1.1)
    output, upstream, gradients = by_autograd(unpacked, value, packed)
    with supplied("DCNv4.ext") as module:
        assert_close(route(module.flash_deform_attn_forward, value, SHAPES, STARTS, packed, 64, 2, 8, 256), output)
        backward = module.flash_deform_attn_backward
        assert_close(route(backward, value, SHAPES, STARTS, packed, upstream, 64, 2, 2, 256), gradients)


WINDOW = 3, 3, 2, 1, 1, 2, 1, 2  # kernel, stride, padding and dilation, each as y and x, which give 3 x 4 positions


def window_sum(input, offsets, weights, remove_center, scale=1.5):
    """Of 2 groups, with `offsets` `[B, 3, 4, 2, K, 2]` and `weights` `[B, 3, 4, 2, K]`."""
    taps = torch.tensor([(2 * x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y or not remove_center])
    x, y = ((taps + offsets) * scale).permute(0, 3, 1, 2, 4, 5).flatten(0, 1).unbind(-1)
    maps = input.unflatten(3, (2, -1)).permute(0, 3, 4, 1, 2).flatten(0, 1)
    samples = bilinear(maps, x + torch.arange(4)[:, None], y + 2 * torch.arange(3)[:, None, None])
    return torch.einsum("bgcyxk,byxgk->byxgc", samples.unflatten(0, (-1, 2)), weights).flatten(3)


@pytest.mark.parametrize("last", [(), (0,), (1,)], ids=["version 1.0", "with the centre", "without it"])
def test_dcnv3(route, last):
    taps = 9 - sum(last)
    tensors = drawn((1, 5, 4, 6), (1, 3, 4, 4 * taps), (1, 3, 4, 2 * taps))
    output, upstream, gradients = by_autograd(
        lambda x, offset, mask: window_sum(
            x, offset.unflatten(3, (2, taps, 2)), mask.unflatten(3, (2, taps)), sum(last)
        ),
        *tensors,
    )
    with supplied("DCNv3") as module, operators_run() as ran:
        assert_close(route(module.dcnv3_forward, *tensors, *WINDOW, 2, 3, 1.5, 256, *last), output)
        assert_close(route(module.dcnv3_backward, *tensors, *WINDOW, 2, 3, 1.5, upstream, 256, *last), gradients)
    assert ran == {"deform_sample": 1, "deform_sample_backward": 1}


@pytest.mark.parametrize(("remove_center", "softmax"), [(0, False), (1, True)])
def test_dcnv4(route, remove_center, softmax):
    taps = 9 - remove_center

    def unpacked(value, packed):
        offsets, weights = packed[..., : 6 * taps].unflatten(3, (2, -1)).split([2 * taps, taps], 4)
        return window_sum(
            value, offsets.unflatten(4, (taps, 2)), weights.softmax(-1) if softmax else weights, remove_center
        )

    tensors = drawn((1, 5, 4, 6), (1, 3, 4, 8 * math.ceil(6 * taps / 8)))
    output, upstream, gradients = by_autograd(unpacked, *tensors)
    first, last = (*tensors, *WINDOW, 2, 3, 1.5, 256), (remove_center, 8, 128, softmax)
    with supplied("DCNv4.ext") as module:
        assert_close(route(module.dcnv4_forward, *first, *last), output)
        assert_close(route(module.dcnv4_backward, *first, upstream, *last), gradients)


STEPS = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}


def convolution(groups=2, modulated=True):
    """A kernel of 3 x 2 and two groups of offsets. The tensors are input, offset, weight, bias and mask."""
    shapes = (2, 4, 5, 6), (2, 24, 3, 4), (6, 4 // groups, 3, 2), (6,), (2, 12, 3, 4)
    tensors = drawn(*shapes[: 5 if modulated else 3])

    def theirs(input, offset, weight, bias=None, mask=None):
        return torchvision.ops.deform_conv2d(input, offset, weight, bias, mask=mask, **STEPS)

    return tensors, *by_autograd(theirs, *tensors)


def in_place(route, entry, outputs, *arguments):
    """Calls it, and gives the arguments at the places `outputs`."""

    def call(*given):
        assert entry(*given) is None
        return [given[place] for place in outputs]

    return route(call, *(value.clone() if isinstance(value, torch.Tensor) else value for value in arguments))


def test_detectron2s_first_convolution_takes_widths_first_and_writes_in_place(route):
    (input, offset, weight), output, upstream, gradients = convolution(modulated=False)
    sizes, none = (2, 3, 1, 2, 0, 1, 2, 1, 2, 2), torch.empty(0)
    zeros = [torch.zeros_like(gradient) for gradient in gradients]
    with supplied("detectron2._C") as module:
        forward = input, weight, offset, torch.full_like(output, math.nan), none, none, *sizes, 2
        assert_close(in_place(route, module.deform_conv_forward, [3], *forward), [output])
        backward = input, offset, upstream, *zeros[:2], weight, none, *sizes, 2
        assert_close(in_place(route, module.deform_conv_backward_input, [3, 4], *backward), gradients[:2])
        backward = input, offset, upstream, zeros[2] + 1, none, none, *sizes, 0.5, 2
        assert_close(in_place(route, module.deform_conv_backward_filter, [3], *backward), [1 + gradients[2] / 2])


def test_its_three_calls_launch_no_more_than_our_own_function(kernel):
    tensors, output, upstream, _ = convolution(modulated=False)
    input, offset, weight, output, upstream, none = moved([*tensors, output, upstream, torch.empty(0)], kernel.device)
    sizes = 2, 3, 1, 2, 0, 1, 2, 1, 2, 2
    with supplied("detectron2._C") as module, kernel.active() as supplied_launches:
        module.deform_conv_forward(input, weight, offset, output, none, none, *sizes, 2)
        module.deform_conv_backward_input(input, offset, upstream, 0 * input, 0 * offset, weight, none, *sizes, 2)
        module.deform_conv_backward_filter(input, offset, upstream, 0 * weight, none, none, *sizes, 1, 2)
    with kernel.active() as own_launches:
        tritonops.deform_conv2d(*(t.requires_grad_() for t in (input, offset, weight)), **STEPS).backward(upstream)
    assert len(supplied_launches) <= len(own_launches)


def test_detectron2s_modulated_convolution(route):
    (input, offset, weight, bias, mask), output, upstream, gradients = convolution()
    sizes, none = (3, 2, 2, 1, 1, 0, 1, 2, 2, 2, True), torch.empty(0)
    expected = [gradients[place] for place in (0, 2, 3, 1, 4)]
    with supplied("detectron2._C") as module:
        forward = input, weight, bias, none, offset, mask, torch.full_like(output, math.nan), none, *sizes
        assert_close(in_place(route, module.modulated_deform_conv_forward, [6], *forward), [output])
        backward = input, weight, bias, none, offset, mask, none, *map(torch.zeros_like, expected), upstream, *sizes
        assert_close(in_place(route, module.modulated_deform_conv_backward, range(7, 12), *backward), expected)


def test_dcnv2s_convolution(route):
    (input, offset, weight, bias, mask), output, upstream, gradients = convolution(groups=1)
    tensors, sizes = (input, weight, bias, offset, mask), (3, 2, 2, 1, 1, 0, 1, 2, 2)
    with supplied("_ext") as module:
        assert_close(route(module.dcn_v2_forward, *tensors, *sizes), output)
        assert_close(route(module.dcn_v2_backward, *tensors, upstream, *sizes), [gradients[k] for k in (0, 1, 4, 2, 3)])


@pytest.mark.parametrize("no_trans", [0, 1])
def test_dcnv2s_pooling(route, no_trans):
    """One RoI of 8 x 4 cells well inside its map, in 2 x 2 bins of 2 x 2 samples."""

    def pooled(input, trans):
        shifts = trans[0] * 0.1 * (1 - no_trans)
        within = torch.arange(2) / 4
        x = 2.5 + 8 * (torch.arange(2) / 2 + shifts[0])[..., None, None] + 8 * within
        y = 3.5 + 4 * (torch.arange(2)[:, None] / 2 + shifts[1])[..., None, None] + 4 * within[:, None]
        return bilinear(input[1:], *(axis[None] for axis in torch.broadcast_tensors(x, y))).mean((4, 5))

    (input, trans), rois = drawn((2, 3, 11, 14), (1, 2, 2, 2)), torch.tensor([[1.0, 6.2, 8, 21, 15]])
    output, upstream, (of_input, of_trans) = by_autograd(pooled, input, trans)
    trans, of_trans = (torch.empty(0), torch.empty(0)) if no_trans else (trans, of_trans)
    options = no_trans, 0.5, 3, 1, 2, 2, 2, 0.1
    with supplied("_ext") as module:
        actual, count = route(module.dcn_v2_psroi_pooling_forward, input, rois, trans, *options)
        gradients = route(module.dcn_v2_psroi_pooling_backward, upstream, input, rois, trans, count, *options)
    assert_close((actual, *gradients), (output, of_input, of_trans))


def rectangles(count):
    centres, sides, angles = drawn((count, 2), (count, 2), (count, 1), low=0)
    return torch.cat([8 * centres, 2 + 6 * sides, 1000 * angles - 500], 1)


def overlaps(boxes):
    """y points down, so counter-clockwise in the image is a negative turn."""
    shapes = [
        shapely.affinity.rotate(shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2), -degrees)
        for x, y, w, h, degrees in boxes.tolist()
    ]
    return torch.tensor([[a.intersection(b).area / a.union(b).area for b in shapes] for a in shapes])


def test_detectron2s_rotated_boxes(route):
    boxes, scores, kept = rectangles(12).requires_grad_(), drawn(12)[0], []
    iou = overlaps(boxes)
    for index in scores.argsort(descending=True).tolist():
        kept += [index] * bool((iou[index, kept] <= 0.2).all())
    with supplied("detectron2._C"):
        actual = route(torch.ops.detectron2.box_iou_rotated, boxes[:5], boxes)
        assert route(torch.ops.detectron2.nms_rotated, boxes, scores, 0.2).tolist() == kept
    assert_close(actual, iou[:5])
    assert (actual.requires_grad, 2 < len(kept) < 10) == (False, True)


def test_detectron2s_rotated_pooling(route):
    def pooled(input):
        """A RoI of 6 x 4 cells around (7, 6), in 2 x 3 bins of 2 x 2 samples."""
        along, across = (torch.arange(6) - 2.5), (torch.arange(4) - 1.5)[:, None]
        cos, sin = math.cos(math.radians(30)), math.sin(math.radians(30))
        x, y = 6.5 + along * cos + across * sin, 5.5 - along * sin + across * cos
        return functional.avg_pool2d(bilinear(input[1:], x[None].double(), y[None].double()), 2)

    (input,), rois = drawn((2, 3, 12, 14)), torch.tensor([[1.0, 14, 12, 12, 8, 390]])
    output, upstream, (gradient,) = by_autograd(pooled, input)
    with supplied("detectron2._C"):
        operators = torch.ops.detectron2
        assert_close(route(operators.roi_align_rotated_forward, input, rois, 0.5, 2, 3, 2), output)
        assert_close(route(operators.roi_align_rotated_backward, upstream, rois, 0.5, 2, 3, *input.shape, 2), gradient)


def farthest(cloud, count):
    real, gaps, chosen = cloud.square().sum(1) > 1e-3, torch.full((len(cloud),), math.inf), [0]
    while len(chosen) < count:
        gaps = gaps.minimum((cloud - cloud[chosen[-1]]).square().sum(1))
        chosen.append(int(gaps.where(real, -1).argmax()))
    return chosen


def test_pointnet2s_sampler_passes_over_padding(route):
    clouds = 5 + drawn((4, 12, 3))[0]
    clouds[1, 4:9], clouds[2, :9], clouds[3] = 0.01, 0, 0
    with supplied("pointnet2_ops._ext") as module:
        chosen = route(module.furthest_point_sampling, clouds, 7)
    assert (chosen.dtype, chosen.tolist()) == (torch.int32, [farthest(cloud, 7) for cloud in clouds])


def test_pointnet2s_neighbours(route):
    points, centres = drawn((2, 20, 3), (2, 6, 3))
    squares = torch.cdist(centres, points).square()
    inside = [[(row < 0.36).nonzero()[:3, 0].tolist() or [0] for row in cloud] for cloud in squares]
    with supplied("pointnet2_ops._ext") as module:
        balls = route(module.ball_query, centres, points, 0.6, 3)
        distances, nearest = route(module.three_nn, centres, points)
    assert balls.tolist() == [[(row + row[:1] * 3)[:3] for row in cloud] for cloud in inside]
    assert_close((distances, nearest.long()), tuple(squares.topk(3, largest=False)))


@pytest.mark.parametrize(
    ("name", "shape"), [("gather_points", (5,)), ("group_points", (5, 2)), ("three_interpolate", (5, 3))]
)
def test_pointnet2s_gathers(route, name, shape):
    features, weights = drawn((2, 3, 7), (2, 5, 3))
    indices = torch.randint(7, (2, *shape), generator=generator(), dtype=torch.int32)
    extra = [weights] * (name == "three_interpolate")

    def gathered(features):
        taken = torch.stack([cloud[:, index] for cloud, index in zip(features, indices, strict=True)])
        return (taken * weights[:, None]).sum(3) if extra else taken

    output, upstream, (gradient,) = by_autograd(gathered, features)
    with supplied("pointnet2_ops._ext") as module:
        assert_close(route(getattr(module, name), features, indices, *extra), output)
        assert_close(route(getattr(module, f"{name}_grad"), upstream, indices, *extra, 7), gradient)


def test_sam2s_components(route):
    masks = (drawn((2, 1, 9, 14))[0] > 0.3).byte()
    with supplied("sam2._C") as module:
        labels, areas = route(module.get_connected_componnets, masks)
    for mask, ours, sizes in zip(masks[:, 0], labels[:, 0], areas[:, 0], strict=True):
        theirs = torch.from_numpy(scipy.ndimage.label(mask, [[1] * 3] * 3)[0]).long()
        assert torch.equal(ours.flatten() == ours.flatten()[:, None], theirs.flatten() == theirs.flatten()[:, None])
        assert torch.equal(sizes, (theirs.flatten().bincount()[theirs] * mask).int())
    assert torch.equal(labels > 0, masks > 0)


def test_verify_sees_the_calls(kernel):
    value, locations, weights = drawn((1, 16, 2, 4), (1, 3, 2, 2, 2, 2), (1, 3, 2, 2, 2), low=0)
    arguments = [tensor.to(kernel.device) for tensor in (value, SHAPES, STARTS, locations, weights)]
    with supplied("MultiScaleDeformableAttention") as module, tritonops.backend("triton"), tritonops.verify() as seen:
        module.ms_deform_attn_backward(*arguments, module.ms_deform_attn_forward(*arguments, 64), 64)
    assert seen.checked == {"strict_ms_deform_attn": 1, "strict_ms_deform_attn_backward": 1}


@pytest.mark.parametrize(
    ("name", "entry", "arguments", "message"),
    [
        ("sam2._C", "get_connected_componnets", [torch.ones(1, 2, 4, 4)], "inputs"),
        ("pointnet2_ops._ext", "group_points_grad", [torch.ones(1, 2, 3, 5), torch.ones(1, 3, 4).int(), 9], "grad_out"),
        (
            "DCNv4.ext",
            "dcnv4_forward",
            [*drawn((1, 5, 4, 6), (1, 3, 4, 48)), *WINDOW, 2, 3, 1, 1, 0, 1, 1, False],
            "p_offset",
        ),
        ("DCNv3", "dcnv3_forward", [*drawn((1, 5, 4, 6), (1, 3, 4, 54), (1, 3, 4, 27)), *WINDOW, 2, 3, 1, 1], "mask"),
    ],
)
def test_bad_arguments_are_named(name, entry, arguments, message):
    with supplied(name) as module, pytest.raises(ValueError, match=message) as caught:
        getattr(module, entry)(*arguments)
    assert isinstance(caught.value, RuntimeError)

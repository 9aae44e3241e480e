"""The two kernels that read each sample's four cells: the weighted sum, and its slopes.

A block of cells has points, queries and channels. A cell's channels are one coalesced access, and a query's points
share a thread. The head size is a `constexpr`, unlike other sizes: a model fixes it, and that saves a loop and masks.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import rounded
from tritonops.kernels.common.exact import add_compensated
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.deformable._sample_bins import count_samples, finish_counting, ledger_of
from tritonops.kernels.deformable._samples import (
    BOXES,
    LOGITS,
    as_rows,
    bin_of,
    corner_offsets,
    flat_index,
    head_of,
    list_index,
    load_level,
    load_logits,
    load_places,
    load_weights,
    locate,
    own_rows,
    read_rows,
    row_offset,
    softmax_parts,
)
from tritonops.kernels.roi._layout import TRITON_3_6

POINT_AXIS = tl.constexpr(1 if TRITON_3_6 else 0)  # the axis that Triton spreads over threads last


@kernel(aligned=["value"], unit=["value.channel_stride"])
def sum_samples_kernel(
    out, value, geometry, places, weights, references, scale: tl.float64,
    FORM: tl.constexpr, SOFTMAX: tl.constexpr, DTYPE: tl.constexpr, QUERIES: tl.constexpr, POINTS: tl.constexpr,
    HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr, WIDE: tl.constexpr, LONG: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a block of `out`. If its sums are `LONG`, they are compensated."""
    owner = own_rows(tl.program_id(0), geometry.queries, geometry.heads, QUERIES)
    value = as_rows(value, geometry.cells, geometry.heads, HEAD_SIZE)
    maps, real = head_of(value, owner[0], owner[1]), owner[2] < geometry.queries
    softmax = softmax_parts(weights, owner, geometry, SOFTMAX, DTYPE) if SOFTMAX else ()
    out += list_index(owner, geometry) * HEAD_SIZE

    for first_channel in range(0, HEAD_SIZE, CHANNELS):
        channel = first_channel + tl.arange(0, CHANNELS)
        total = tl.zeros((QUERIES, CHANNELS), DTYPE)
        lost, level = total, tl.full((), 0, tl.int32)
        while level < geometry.levels:
            start, height, width, fits = load_level(geometry, level, FORM)
            first_point = 0
            while first_point < geometry.points:
                point = first_point + tl.arange(0, POINTS)
                live = real[:, None] & (point < geometry.points)[None, :]
                x, y = load_places(places, owner, level, point, live, geometry, DTYPE)
                weight = load_weights(weights, softmax, owner, level, point, live, geometry, DTYPE)
                rows, columns, finite, _x_unit, _y_unit = locate(
                    x, y, geometry, references, scale, owner, level, point, live, height, width, FORM
                )
                weight = tl.where(finite, weight, tl.where(geometry.strict != 0, 0.0, float("nan")))
                weight = tl.where(fits, weight, float("nan"))
                offsets = corner_offsets(value, rows, columns, start, width, WIDE)
                upper, lower, right = (1 - rows[1]) * weight, rows[1] * weight, columns[1]
                factors = upper * (1 - right), upper * right, lower * (1 - right), lower * right
                found = _read_cells(maps, value, offsets[0], channel, HEAD_SIZE, DTYPE)
                terms = _turned(factors[0])[:, :, None] * found
                for corner in tl.static_range(1, 4):
                    found = _read_cells(maps, value, offsets[corner], channel, HEAD_SIZE, DTYPE)
                    terms = tl.fma(_turned(factors[corner])[:, :, None], found, terms)
                if LONG:
                    total, lost = add_compensated(total, lost, tl.sum(terms, POINT_AXIS))
                else:
                    total += tl.sum(terms, POINT_AXIS)
                first_point += POINTS
            level += 1
        tl.store(out[:, None] + channel[None, :], total, real[:, None] & (channel < HEAD_SIZE)[None, :])


@kernel(aligned=["grad", "value"], unit=["grad.channel_stride", "value.channel_stride"])
def sample_slopes_kernel(
    ledgers, place_grad, weight_grad, reference_grad, spare, grad,
    value, geometry, places, weights, references, scale: tl.float64,
    FORM: tl.constexpr, SOFTMAX: tl.constexpr, DTYPE: tl.constexpr, QUERIES: tl.constexpr, POINTS: tl.constexpr,
    HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the samples' own gradients, and counts the samples of each bin in `ledgers`. Any of those may be None.

    `reference_grad` is [images, queries, heads, levels, FORM]. The gradient of logits needs a `spare` number a sample.
    """
    owner = own_rows(tl.program_id(0), geometry.queries, geometry.heads, QUERIES)
    image, head, query = owner
    value = as_rows(value, geometry.cells, geometry.heads, HEAD_SIZE)
    grad = as_rows(grad, geometry.queries, geometry.heads, HEAD_SIZE)
    maps, real = head_of(value, image, head), query < geometry.queries
    grad_rows, grad_offset = head_of(grad, image, head), row_offset(grad, query, real, WIDE)
    upstream = read_rows(grad_rows, grad, grad_offset, tl.arange(0, CHANNELS), HEAD_SIZE).to(DTYPE)
    softmax = softmax_parts(weights, owner, geometry, SOFTMAX, DTYPE) if SOFTMAX else ()
    expected = tl.zeros((QUERIES, POINTS), DTYPE)
    expected_lost, level = expected, tl.full((), 0, tl.int32)
    while level < geometry.levels:
        start, height, width, fits = load_level(geometry, level, FORM)
        pulls = (tl.zeros((QUERIES, POINTS), DTYPE),) * 4
        pulls_lost, first_point = pulls, 0
        while first_point < geometry.points:
            point = first_point + tl.arange(0, POINTS)
            live = real[:, None] & (point < geometry.points)[None, :]
            x, y = load_places(places, owner, level, point, live, geometry, DTYPE)
            rows, columns, finite, x_unit, y_unit = locate(
                x, y, geometry, references, scale, owner, level, point, live, height, width, FORM
            )
            cell, touches = bin_of(rows, columns, start, width)
            if ledgers is not None:
                count_samples(ledger_of(ledgers, image, head, geometry), cell, touches)
            if place_grad is not None or weight_grad is not None or reference_grad is not None:
                offsets = corner_offsets(value, rows, columns, start, width, WIDE)
                down, right = rows[1], columns[1]
                slopes = _slopes(upstream, maps, value, offsets, down, right, tl.arange(0, CHANNELS), HEAD_SIZE)
                lost = (tl.zeros_like(down),) * 3
                for first_channel in range(CHANNELS, HEAD_SIZE, CHANNELS):
                    channel = first_channel + tl.arange(0, CHANNELS)
                    further = read_rows(grad_rows, grad, grad_offset, channel, HEAD_SIZE).to(DTYPE)
                    terms = _slopes(further, maps, value, offsets, down, right, channel, HEAD_SIZE)
                    slopes, lost = _add_each(slopes, lost, terms)
                # Loaded last, it gives what follows its layout. In the cells' layout several threads would repeat that.
                weight = load_weights(weights, softmax, owner, level, point, live, geometry, DTYPE)
                slope, valid = tl.where(touches, slopes[0], 0), finite & fits & live
                x_pull = tl.where(touches, weight * slopes[1], weight * 0)
                y_pull = tl.where(touches, weight * slopes[2], weight * 0)
                sample = flat_index(owner, level, point, geometry)
                if weight_grad is not None:
                    if SOFTMAX:
                        tl.store(spare + sample, slope, live)
                        expected, expected_lost = add_compensated(expected, expected_lost, weight * slope)
                    else:
                        tl.store(weight_grad + sample, slope, live)
                if place_grad is not None:
                    both = tl.join(tl.where(valid, x_pull * x_unit, 0), tl.where(valid, y_pull * y_unit, 0))
                    tl.store(place_grad + 2 * sample[:, :, None] + tl.arange(0, 2), both, live[:, :, None])
                if reference_grad is not None:
                    x_pull, y_pull = tl.where(valid, x_pull * width, 0), tl.where(valid, y_pull * height, 0)
                    x_stretch, y_stretch = tl.where(valid, x_pull * x, 0), tl.where(valid, y_pull * y, 0)
                    pulls, pulls_lost = _add_each(pulls, pulls_lost, (x_pull, y_pull, x_stretch, y_stretch))
            first_point += POINTS
        if reference_grad is not None:
            target = reference_grad + (list_index(owner, geometry) * geometry.levels + level) * FORM
            tl.store(target, tl.sum(pulls[0], 1), real)
            tl.store(target + 1, tl.sum(pulls[1], 1), real)
            if FORM == BOXES:
                tl.store(target + 2, tl.sum(pulls[2], 1) * rounded(scale, DTYPE), real)
                tl.store(target + 3, tl.sum(pulls[3], 1) * rounded(scale, DTYPE), real)
        level += 1

    if SOFTMAX and weight_grad is not None:
        _through_softmax(weight_grad, spare, tl.sum(expected, 1), weights, softmax, owner, geometry, SOFTMAX)
    if ledgers is not None:
        finish_counting(ledger_of(ledgers, image, head, geometry), tl.cdiv(geometry.queries, QUERIES), geometry, FORM)


@triton.jit
def _turned(samples) -> tl.tensor:
    """From [queries, points] to the order in a block of cells, or back."""
    return samples if POINT_AXIS == 1 else tl.trans(samples)


@triton.jit
def _read_cells(maps, value, offset, channel, HEAD_SIZE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return read_rows(maps, value, _turned(offset), channel, HEAD_SIZE).to(DTYPE)


@triton.jit
def _slopes(upstream, maps, value, offsets, down, right, channel, HEAD_SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The upstream gradient's product with a sample's value, and with that value's slopes along x and y.

    Cells are subtracted before channels are summed. The other way round, a nearly flat map would leave only rounding.
    """
    upper_left = _read_cells(maps, value, offsets[0], channel, HEAD_SIZE, upstream.dtype)
    upper_right = _read_cells(maps, value, offsets[1], channel, HEAD_SIZE, upstream.dtype)
    lower_left = _read_cells(maps, value, offsets[2], channel, HEAD_SIZE, upstream.dtype)
    lower_right = _read_cells(maps, value, offsets[3], channel, HEAD_SIZE, upstream.dtype)
    upstream = tl.broadcast_to(tl.expand_dims(upstream, POINT_AXIS), upper_left.shape)
    BITS: tl.constexpr = value.data.dtype.element_ty.primitive_bitwidth
    first, upper = _dots(upper_left, upstream, BITS), _dots(upper_right - upper_left, upstream, BITS)
    left = _dots(lower_left - upper_left, upstream, BITS)
    twist = _dots(lower_right - lower_left, upstream, BITS) - upper
    down, right = _turned(down)[:, :, None], _turned(right)[:, :, None]
    along_x, along_y = tl.fma(down, twist, upper), tl.fma(right, twist, left)
    read = tl.fma(down, along_y, tl.fma(right, upper, first))
    return _turned(tl.sum(read, 2)), _turned(tl.sum(along_x, 2)), _turned(tl.sum(along_y, 2))


@triton.jit
def _dots(first, second, BITS: tl.constexpr) -> tl.tensor:
    """Sums the products of the channels that one thread has loaded. Without fusion, only an explicit `fma` is one."""
    left, right = (first,), (second,)
    for halving in tl.static_range(3):
        if (BITS << halving) < 128 and (1 << halving) < first.shape[2]:
            left, right = _halved(left), _halved(right)
    total = left[0] * right[0]
    for i in tl.static_range(1, len(left)):
        total = tl.fma(left[i], right[i], total)
    return total


@triton.jit
def _halved(blocks) -> tuple[tl.tensor, ...]:
    """The even and the odd channels of each."""
    halves = ()
    for i in tl.static_range(len(blocks)):
        block = blocks[i]
        even, odd = tl.split(tl.reshape(block, (block.shape[0], block.shape[1], block.shape[2] // 2, 2)))
        halves += (even, odd)  # type: ignore[assignment]
    return halves


@triton.jit
def _add_each(totals, losts, terms) -> tuple[tuple[tl.tensor, ...], ...]:
    sums, losses = (), ()
    for i in tl.static_range(len(terms)):
        total, lost = add_compensated(totals[i], losts[i], terms[i])
        sums, losses = sums + (total,), losses + (lost,)  # type: ignore[assignment]
    return sums, losses


@triton.jit
def _through_softmax(logit_grad, slopes, expected, logits, softmax, owner, geometry, SOFTMAX: tl.constexpr) -> None:
    """`slopes` are those of the weights, which this program has stored, and `expected` is their weighted sum."""
    tl.debug_barrier()
    first = tl.full((), 0, tl.int32)
    while first < geometry.levels * geometry.points:
        logit, index, live = load_logits(logits, owner, first, geometry, SOFTMAX)
        weight = tl.exp(logit.to(expected.dtype) - softmax[0][:, None]) * softmax[1][:, None]
        tl.store(logit_grad + index, weight * (tl.load(slopes + index, live, 0) - expected[:, None]), live)
        first += LOGITS

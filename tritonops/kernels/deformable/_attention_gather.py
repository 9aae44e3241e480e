"""The repeatable gradient of deformable attention's value: each cell gathers from the runs of samples around it.

What is sorted is a sample's upper and its lower pair of cells. The key of a pair is its right cell's place in
[images, heads, cells + 1].
"""

import triton
import triton.language as tl

from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start
from tritonops.kernels.deformable._attention_samples import head_of, read_rows
from tritonops.kernels.deformable._runs import direct_length, piece_at, sum_of_pieces, sum_piece

CELLS, ENTRIES = tl.constexpr(4), tl.constexpr(8)


@kernel(threads=32, aligned=["grad", "runs"], unit=["grad.channel_stride"])
def attend_pieces_kernel(
    runs, grad, sizes, HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr, CROWD: tl.constexpr
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    key, begin, end = piece_at(runs, slot, CROWD)
    if begin < end:
        maps = key // (sizes.cells + 1)
        image, head = maps // sizes.heads, maps % sizes.heads
        rows = head_of(grad, image.to(tl.int64), head.to(tl.int64))
        for first_channel in range(0, HEAD_SIZE, CHANNELS):
            channel = first_channel + tl.arange(0, CHANNELS)
            sum_piece(
                runs, slot, begin, end, rows + channel.to(tl.int64) * grad.channel_stride, grad.row_stride,
                _pairs_per_query(sizes), image * sizes.queries, channel, HEAD_SIZE, 2,
            )  # fmt: skip


@kernel(threads=32, aligned=["grad", "runs"], unit=["grad.channel_stride"])
def attend_gather_kernel(
    value_grad, runs, grad, sizes, HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr, CROWD: tl.constexpr
) -> None:
    """Writes a block of one head's cells."""
    DTYPE: tl.constexpr = runs.factors.dtype.element_ty
    maps, first_cell = list_and_start(sizes.cells, CELLS)
    image, head = maps // sizes.heads, maps % sizes.heads
    cell = first_cell + tl.arange(0, CELLS)
    live = cell < sizes.cells
    # A cell is the right one of the pairs under its own key, and the left one of those under the next.
    bounds = runs.bounds + maps * (sizes.cells + 1) + cell
    begin, middle, end = tl.load(bounds, live, 0), tl.load(bounds + 1, live, 0), tl.load(bounds + 2, live, 0)
    as_right = direct_length(begin, middle, CROWD)
    first, last = middle - as_right, middle + direct_length(middle, end, CROWD)
    longest = tl.max(last - first)
    rows = head_of(grad, image, head)
    value_grad += ((image * sizes.cells + cell) * sizes.heads + head) * HEAD_SIZE

    for first_channel in range(0, HEAD_SIZE, CHANNELS):
        channel = first_channel + tl.arange(0, CHANNELS)
        present = channel < HEAD_SIZE
        total = tl.zeros((CELLS, ENTRIES, CHANNELS), DTYPE)
        step = tl.zeros_like(longest)
        while step < longest:
            entry = first[:, None] + step + tl.arange(0, ENTRIES)[None, :]
            pending = entry < last[:, None]
            pair = tl.load(runs.order + entry, pending, other=0)
            factor = tl.load(runs.factors + 2 * pair + tl.where(entry < middle[:, None], 1, 0), pending, other=0)
            query = pair.to(begin.dtype) // _pairs_per_query(sizes) - (image * sizes.queries).to(begin.dtype)
            upstream = read_rows(rows, grad, query, factor != 0, channel, present).to(DTYPE)
            total = tl.fma(factor[:, :, None], upstream, total)
            step += ENTRIES
        sums = tl.sum(total, 1) + sum_of_pieces(runs, (middle, begin), (end, middle), channel, HEAD_SIZE, CROWD)
        tl.store(value_grad[:, None] + channel[None, :], sums, live[:, None] & present[None, :])


@triton.jit
def _pairs_per_query(sizes) -> tl.tensor:
    return 2 * sizes.heads * sizes.levels * sizes.points

"""Rows of a matrix, added up by key. Each key sums its run, as `deformable/_runs.py` describes.

Short lists of keys are put in order by counting, in one launch, where a sort and a search take several.
"""

import torch
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.ranking import worth_counting
from tritonops.kernels.common.views import Matrices
from tritonops.kernels.deformable._runs import Runs, direct_length, piece_at, sorted_runs, sum_of_pieces, sum_piece

KEYS, CHANNELS = tl.constexpr(32), tl.constexpr(32)  # of a program that sums
CROWD = tl.constexpr(32)
PROBES, RIVALS = tl.constexpr(32), tl.constexpr(256)  # of one that counts


@kernel()
def count_runs_kernel(runs, keys, length, key_count) -> None:
    """A list has `length` entries, and the next `key_count` keys.

    An entry is numbered by its key and then its place. Its rank is how many numbers are below its own, and a run begins
    at the rank that its key would have in place 0.
    """
    own, first = list_and_start(length + key_count + 1, PROBES)
    first_entry, first_key = own * length, (own * key_count).to(tl.int32)
    probe = first + tl.arange(0, PROBES)
    key = tl.load(keys + first_entry + probe, probe < length, 0)
    number = tl.where(probe < length, (key - first_key) * length + probe, (probe - length) * length)
    below = tl.zeros((PROBES, RIVALS), tl.int32)
    start = 0
    while start < length:
        place = start + tl.arange(0, RIVALS)
        rivals = (
            tl.load(keys + first_entry + place, place < length, first_key + key_count) - first_key
        ) * length + place
        below += (rivals[None, :] < number[:, None]).to(tl.int32)
        start += RIVALS
    rank = first_entry + tl.sum(below, 1)
    tl.store(runs.keys + rank, key, probe < length)
    tl.store(runs.order + rank, first_entry + probe, probe < length)
    # A list's last bound is the next one's first.
    bounds = key_count + (tl.program_id(0) == tl.num_programs(0) - 1).to(tl.int32)
    tl.store(runs.bounds + first_key + (probe - length), rank, (probe >= length) & (probe - length < bounds))


@kernel(threads=32, aligned=["channels", "runs.pieces"])
def sum_pieces_kernel(rows, runs, channels, TAPS: tl.constexpr) -> None:
    slot, first_channel = list_and_start(channels, CHANNELS)
    _key, begin, end = piece_at(runs, slot, CROWD)
    if begin < end:
        channel = first_channel + tl.arange(0, CHANNELS)
        sum_piece(runs, slot, begin, end, rows + channel, channels, TAPS, 0, channel, channels, 1)


@kernel(aligned=["channels", "runs.pieces"], unit=["out.row_stride", "out.column_stride"])
def sum_runs_kernel(out, rows, runs, points, channels, TAPS: tl.constexpr) -> None:
    block, first_channel = list_and_start(channels, CHANNELS)
    blocks = tl.cdiv(points, KEYS)
    cloud, point = block // blocks, block % blocks * KEYS + tl.arange(0, KEYS)
    channel, bounds = first_channel + tl.arange(0, CHANNELS), runs.bounds + cloud * points + point
    live, present = point < points, (channel < channels)[None, :]
    begin, end = tl.load(bounds, live, 0), tl.load(bounds + 1, live, 0)
    total = sum_of_pieces(runs, (begin,), (end,), channel, channels, CROWD)
    length = direct_length(begin, end, CROWD)
    step, steps = 0, tl.max(length)
    tap = tl.load(runs.order + begin, length > 0, 0).to(tl.int32)
    while step < steps:
        # The next tap is asked for beside this one's factor and row, so that a step waits for memory once.
        factor = tl.load(runs.factors + tap, step < length, 0)[:, None]
        source = (rows + (tap // TAPS).to(tl.int64) * channels)[:, None] + channel[None, :]
        row = tl.load(source, (step < length)[:, None] & present, 0).to(total.dtype)
        step += 1
        tap = tl.load(runs.order + begin + step, step < length, 0).to(tl.int32)
        total = tl.where(factor != 0, tl.fma(factor, row, total), total)
    target = out.data + cloud * out.batch_stride + point * out.column_stride
    tl.store(target[:, None] + channel.to(tl.int64)[None, :] * out.row_stride, total, live[:, None] & present)


def sum_rows(out: Tensor, rows: Tensor, keys: Tensor, factors: Tensor, taps: int, *, by_cloud: bool = False) -> None:
    """Fills `out` [B, channels, points], whose keys count through the batch and the points.

    Each of the `rows` [..., channels] has `taps` of the `keys`, and as many `factors` [entries, 1]. A key of -1 is
    none. They are `by_cloud` if each cloud has the same number of them, in turn, and none is -1.
    """
    clouds, channels, points = out.shape
    length = keys.shape[0] // clouds
    if by_cloud and worth_counting(clouds, length + points):
        runs, slots = _counted_runs(keys, clouds, points, factors, channels)
    else:
        runs, slots = sorted_runs(keys, clouds * points, factors, channels, CROWD.value)
    rows = rows.contiguous()  # a run's rows are scattered, so only their channels can be adjacent
    if slots:
        sum_pieces_kernel.launch(list_grid(slots, channels, CHANNELS.value), rows, runs, channels, taps)
    sum_runs_kernel.launch(
        list_grid(clouds * cdiv(points, KEYS.value), channels, CHANNELS.value), Matrices(out, *out.stride()), rows,
        runs, points, channels, taps,
    )  # fmt: skip


def _counted_runs(keys: Tensor, lists: int, key_count: int, factors: Tensor, channels: int) -> tuple[Runs, int]:
    """As `sorted_runs`."""
    entries = keys.shape[0]
    length, slots = entries // lists, cdiv(entries, CROWD.value)
    order, bounds = keys.new_empty(entries, dtype=torch.int64), keys.new_empty(lists * key_count + 1)
    runs = Runs(keys.new_empty(entries), order, bounds, factors, factors.new_empty(slots, 1, channels))
    count_runs_kernel.launch(list_grid(lists, length + key_count + 1, PROBES.value), runs, keys, length, key_count)
    return runs, slots if length >= CROWD.value else 0

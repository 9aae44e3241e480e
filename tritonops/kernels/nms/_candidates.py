"""The input of the greedy core: each image's boxes in the order of their scores.

A call has one workspace, whose offsets count numbers of the type that it computes in. It begins with a
record of `Slots` for each image.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.nms._suppression import FIELDS, load_entries, store_entries, upright_entries

TILE = tl.constexpr(512)  # the core resolves this many candidates at once


class Slots(NamedTuple):
    """One image's candidates. Rows are padded to whole tiles, so the core loads without masks. It uses them up."""

    table: Any  # [FIELDS, pitch], from `upright_entries` or `rotated_entries`
    labels: Any  # [pitch] int64
    sources: Any  # [pitch] int32: the index to report, or -1 for padding and for boxes that take no part
    suppressed: Any  # [pitch] int32: zeros
    pitch: Any


def record_size(length: int, dtype: tl.dtype) -> int:
    """Of one image's `Slots`, in elements of the workspace."""
    return cdiv(length, TILE.value) * TILE.value * (FIELDS.value + 128 // dtype.primitive_bitwidth)


def empty_workspace(like: Tensor, size: int, dtype: tl.dtype) -> Tensor:
    """It is allocated in its smallest unit, which is what a race checker then tracks."""
    return like.new_empty(2 * size if dtype is tl.float64 else size, dtype=torch.int32)


@triton.jit
def numbers_in(workspace, DTYPE: tl.constexpr) -> tl.tensor:
    return workspace.to(tl.pointer_type(DTYPE), bitcast=True)


@triton.jit
def slots_of(workspace, image, length) -> Slots:
    pitch = tl.cdiv(length, TILE).to(tl.int64) * TILE
    table = workspace + image * pitch * (FIELDS + 128 // workspace.dtype.element_ty.primitive_bitwidth)
    labels = (table + FIELDS * pitch).to(tl.pointer_type(tl.int64), bitcast=True)
    sources = (labels + pitch).to(tl.pointer_type(tl.int32), bitcast=True)
    return Slots(table, labels, sources, sources + pitch, pitch)


@triton.jit
def rectangles_of(workspace, length) -> tl.tensor:
    """Rotated boxes come one image at a time, and their rectangles follow its record."""
    return slots_of(workspace, 1, length).table.to(tl.pointer_type(tl.float64), bitcast=True)


@triton.jit
def store_slots(slots, rank, source, label, entries, mask, suppressed=0) -> None:
    store_entries(slots.table + rank, slots.pitch, entries, mask)
    tl.store(slots.labels + rank, label, mask)
    tl.store(slots.sources + rank, source, mask)
    tl.store(slots.suppressed + rank, suppressed, mask)


@triton.jit
def store_candidates(slots, rank, source, label, corners, mask) -> None:
    store_slots(slots, rank, source, label, upright_entries(corners, False), mask)


@triton.jit
def pad_candidates(slots, length, BLOCK: tl.constexpr = TILE) -> None:
    """Fills the slots from `length` to the end of its block. One program of each image calls it."""
    rank = length // BLOCK * BLOCK + tl.arange(0, BLOCK)
    zero = tl.zeros((BLOCK,), slots.table.dtype.element_ty)
    store_candidates(slots, rank, -1, 0, (zero, zero, zero, zero), (rank >= length) & (rank < slots.pitch))


@triton.jit
def load_slots(slots, rank, LABELLED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tuple[tl.tensor, ...]]:
    """Sources, labels and entries."""
    label = tl.load(slots.labels + rank) if LABELLED else tl.zeros(rank.shape, tl.int64)
    return tl.load(slots.sources + rank), label, load_entries(slots.table + rank, slots.pitch)

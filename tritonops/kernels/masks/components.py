"""Connected components, by a union-find over the runs of set bits in packed words.

A run is known by the label of its top pixel, and that pixel's place in `labels` holds the run's parent. A parent is
always lower, and changes only by an atomic minimum. So a root is its component's first pixel, whatever the order in
which programs run, and a stale parent is still an ancestor. Every walk to a root shortens the path that it takes, so
the long chains of a spiral collapse as fast as programs walk them side by side.
"""

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.bits import low_bits, lowest_bit, popcount
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.masks._words import load_words, record_of

COLUMNS = tl.constexpr(64)


@triton.jit
def _tile(words, height, width) -> tuple[tl.tensor, ...]:
    """This program's record, its mask's offset in the outputs, and its top row, its columns and their words."""
    tiles, bands = tl.cdiv(width, COLUMNS), tl.cdiv(height, 32)
    strip, x = tl.program_id(0) // tiles, tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    mask, top = strip // bands, strip % bands * 32
    record = record_of(words, mask, height, width)
    return record, mask.to(tl.int64) * height * width, top, x, load_words(record, top // 32, x, height, width)


@triton.jit
def _starts(word) -> tl.tensor:
    return word ^ (word & word << 1)


@triton.jit
def _start_of(word, bit) -> tl.tensor:
    """The first bit of the last run that starts at `bit` or before it."""
    starts = _starts(word) & low_bits(bit + 1)
    for step in tl.static_range(5):
        starts |= starts >> (1 << step)
    return popcount(starts) - 1


@triton.jit
def _label(y, x, width) -> tl.tensor:
    return y * width + x + 1


@triton.jit
def _root(parents, run, active) -> tl.tensor:
    """It points each run on its way at that run's grandparent."""
    parent = tl.load(parents + run - 1, active, 0, volatile=True)
    walking = active & (parent != run)
    while tl.max(walking.to(tl.int32)) != 0:
        above = tl.load(parents + parent - 1, walking, 0, volatile=True)
        walking &= above != parent
        tl.atomic_min(parents + run - 1, above, walking, sem="relaxed")
        run, parent = tl.where(walking, parent, run), tl.where(walking, above, parent)
    return parent


@triton.jit
def _unite(parents, run, other, active) -> None:
    """After it has hung one root under another, it walks from both again, which shortens the chain that it added to."""
    run, other = _root(parents, run, active), _root(parents, other, active)
    while tl.max((run != other).to(tl.int32)) != 0:
        active, higher, lower = run != other, tl.maximum(run, other), tl.minimum(run, other)
        # If another program was quicker, the parent that it gave must now be united with `lower`.
        replaced = tl.atomic_min(parents + higher - 1, lower, active, sem="relaxed")
        run, other = _root(parents, replaced, active), _root(parents, lower, active)


@triton.jit
def _touching(word, other, DIAGONAL: tl.constexpr) -> tl.tensor:
    """For two neighbouring columns, one bit for each pair of runs that touch: where the later of the two starts."""
    if DIAGONAL:
        return _starts(word) & (other | other << 1) | _starts(other) & (word | word << 1)
    else:
        return _starts(word) & other | _starts(other) & word


@kernel(threads=32)
def _seed_kernel(words, labels, areas, height, width) -> None:
    """Each run is its own root, and has counted no pixels."""
    _, offset, top, x, word = _tile(words, height, width)
    starts = _starts(word)
    while tl.max(starts) != 0:
        run = _label(top + lowest_bit(starts), x, width)
        tl.store(labels + offset + run - 1, run, starts != 0)
        tl.store(areas + offset + run - 1, 0, starts != 0)
        starts &= starts - 1


@kernel(threads=32)
def _join_kernel(words, labels, height, width, DIAGONAL: tl.constexpr) -> None:
    """Unites each word's runs with those that touch them in the word to its left, and then in the band above."""
    record, offset, top, x, word = _tile(words, height, width)
    left = load_words(record, top // 32, x - 1, height, width)
    links = _touching(word, left, DIAGONAL)
    while tl.max(links) != 0:
        bit = lowest_bit(links)
        run, other = _label(top + _start_of(word, bit), x, width), _label(top + _start_of(left, bit), x - 1, width)
        _unite(labels + offset, run, other, links != 0)
        links &= links - 1

    # The same test serves for the two rows that meet there, with this column as bit 1 and the one to its left as bit 0.
    up = load_words(record, top // 32 - 1, x, height, width)
    up_left = load_words(record, top // 32 - 1, x - 1, height, width)
    linked = _touching((word & 1) << 1 | left & 1, up >> 31 << 1 | up_left >> 31, DIAGONAL) & 2 != 0
    run = _label(top, tl.where(word & 1 != 0, x, x - 1), width)
    above, above_x = tl.where(up >> 31 != 0, up, up_left), tl.where(up >> 31 != 0, x, x - 1)
    _unite(labels + offset, run, _label(top - 32 + _start_of(above, 31), above_x, width), linked)


@kernel(threads=32)
def _count_kernel(words, labels, areas, height, width) -> None:
    """Points each run at its root, and adds its pixels to the root's area."""
    _, offset, top, x, word = _tile(words, height, width)
    while tl.max(word) != 0:
        run = _label(top + lowest_bit(word), x, width)
        rest = word & ((word | (word - 1)) + 1)  # the carry clears the first run
        root, pixels, active = _root(labels + offset, run, word != 0), popcount(word ^ rest), word != 0
        tl.atomic_min(labels + offset + run - 1, root, active, sem="relaxed")
        # A large component would queue all its runs at one address, so those of the lowest root go as one.
        lowest = tl.min(tl.where(active, root, height * width))
        tl.atomic_add(areas + offset + lowest - 1, tl.sum(tl.where(root == lowest, pixels, 0)), sem="relaxed")
        tl.atomic_add(areas + offset + root - 1, pixels, active & (root != lowest), sem="relaxed")
        word = rest


@kernel(threads=256)
def _spread_kernel(words, labels, areas, height, width) -> None:
    """Gives each pixel its run's root and that root's area."""
    _, offset, top, x, word = _tile(words, height, width)
    bit, columns = tl.arange(0, 32)[:, None], x[None, :]
    own, inside = _label(top + bit, columns, width), (top + bit < height) & (columns < width)
    label, area = tl.zeros((32, COLUMNS), tl.int32), tl.zeros((32, COLUMNS), tl.int32)
    if tl.max(word) != 0:
        is_set = word[None, :] >> bit.to(tl.uint32) & 1 != 0
        label = tl.load(labels + offset + _label(top + _start_of(word[None, :], bit), columns, width) - 1, is_set, 0)
        area = tl.load(areas + offset + label - 1, is_set, 0)
    tl.debug_barrier()
    tl.store(labels + offset + own - 1, label, inside)
    tl.store(areas + offset + own - 1, area, inside & (label != own))  # other programs read a root's


def connected_components(masks: Tensor, height: int, width: int, diagonal: bool) -> tuple[Tensor, Tensor]:
    count = masks.shape[0]
    labels, areas = masks.new_empty(count, height, width), masks.new_empty(count, height, width)
    if count and height and width:
        masks, grid = masks.contiguous(), (count * cdiv(height, 32) * cdiv(width, COLUMNS.value),)
        _seed_kernel.launch(grid, masks, labels, areas, height, width)
        _join_kernel.launch(grid, masks, labels, height, width, diagonal)
        _count_kernel.launch(grid, masks, labels, areas, height, width)
        _spread_kernel.launch(grid, masks, labels, areas, height, width)
    return labels, areas

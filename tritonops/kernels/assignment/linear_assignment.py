"""The linear assignment problem: one launch, with a program for each matrix. The algorithm is in `_search`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.assignment._search import NOBODY, WORDS, Problem, admit, start_greedily, state_of
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrices, Vector

AGENTS, TASKS = tl.constexpr(32), tl.constexpr(128)  # a tile of the greedy start
THREADS, BLOCKS = 256, (256, 1024)  # a search step takes one pass if its tasks fit in a block
READ_IN_PLACE = 64  # with more tasks than this, a search is worth a copy in which they lie side by side


@triton.jit
def _count(counts, index, most) -> tl.tensor:
    if counts is None:
        return most
    else:
        return tl.minimum(tl.maximum(tl.load(counts.data + index * counts.stride).to(tl.int64), 0), most).to(tl.int32)


@kernel(threads=THREADS)
def solve_kernel(
    workspace, out_rows, out_columns, costs, row_counts, column_counts, period, rows, columns, sign,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the pairs, or without `out_rows` each row's column. The counts repeat every `period` matrices."""
    matrix, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    used_rows, used_columns = _count(row_counts, matrix % period, rows), _count(column_counts, matrix % period, columns)
    tall, row_stride, column_stride = used_rows > used_columns, costs.row_stride, costs.column_stride
    problem = Problem(
        costs.data + matrix * costs.batch_stride,
        tl.where(tall, column_stride, row_stride),
        tl.where(tall, row_stride, column_stride),
        tl.minimum(used_rows, used_columns),
        tl.maximum(used_rows, used_columns),
        sign,
    )
    state = state_of(workspace, matrix, tl.maximum(rows, columns))
    waiting, served = start_greedily(problem, state, AGENTS, TASKS, BLOCK), 0
    while served < waiting:
        admit(problem, state, tl.load(state.queue + served), BLOCK)
        served += 1

    if not tall:  # turn the tasks' owners into the agents' tasks
        _fill(state.wishes, 0, used_rows, NOBODY, BLOCK)
        tl.debug_barrier()
        start = 0
        while start < used_columns:
            owner = tl.load(state.owners + start + lanes, start + lanes < used_columns, NOBODY)
            tl.store(state.wishes + owner, start + lanes, owner != NOBODY)
            start += BLOCK
        tl.debug_barrier()
    partners = state.owners + tl.where(tall, 0, tl.maximum(rows, columns))  # or the wishes, which follow them

    width = rows if out_rows is None else tl.minimum(rows, columns)
    out_columns += matrix * width
    first, written = 0, 0
    while first < used_rows:
        row = first + lanes
        column = tl.load(partners + row, row < used_rows, NOBODY)
        if out_rows is None:
            tl.store(out_columns + row, tl.where(column != NOBODY, column, -1), row < used_rows)
        else:
            paired = (column != NOBODY).to(tl.int32)
            place = written + tl.cumsum(paired, 0) - 1
            tl.store(out_rows + matrix * width + place, row, paired != 0)
            tl.store(out_columns + place, column, paired != 0)
            written += tl.sum(paired)
        first += BLOCK
    _fill(out_columns, used_rows if out_rows is None else written, width, -1, BLOCK)
    if out_rows is not None:
        _fill(out_rows + matrix * width, written, width, -1, BLOCK)


@triton.jit
def _fill(values, start, end, value, BLOCK: tl.constexpr) -> None:
    done = 0
    while start + done < end:
        place = start + done + tl.arange(0, BLOCK)
        tl.store(values + place, value, place < end)
        done += BLOCK


def solve(
    out_rows: Tensor | None, out_columns: Tensor, cost: Tensor,
    row_counts: Tensor | None, column_counts: Tensor | None, period: int, maximize: bool,
) -> None:  # fmt: skip
    """For `cost` [matrices, R, C], none of them 0, and counts [period]."""
    matrices, rows, columns = cost.shape
    tasks = max(rows, columns)
    solve_kernel.launch(
        (matrices,), cost.new_empty(matrices * tasks * WORDS.value, dtype=torch.int32), out_rows, out_columns,
        Matrices(cost, *cost.stride()), _flat(row_counts), _flat(column_counts), period, rows, columns,
        -1.0 if maximize else 1.0, BLOCKS[tasks > BLOCKS[0]],
    )  # fmt: skip


def _flat(counts: Tensor | None) -> Vector | None:
    if counts is None:
        return None
    counts = counts if counts.ndim == 1 else counts.reshape(-1)
    return Vector(counts, *counts.stride())


def linear_sum_assignment(
    cost: Tensor, row_counts: Tensor | None, column_counts: Tensor | None, maximize: bool
) -> tuple[Tensor, Tensor]:
    *batch, rows, columns = cost.shape
    out_rows = cost.new_empty(*batch, min(rows, columns), dtype=torch.int64)
    out_columns = torch.empty_like(out_rows)
    if cost.numel():
        if rows > columns and rows > READ_IN_PLACE:
            cost = cost.mT.contiguous().mT
        elif columns > READ_IN_PLACE and cost.stride(-1) != 1:
            cost = cost.contiguous()
        cost = cost if len(batch) == 1 else cost.reshape(-1, rows, columns)
        solve(out_rows, out_columns, cost, row_counts, column_counts, cost.shape[0], maximize)
    return out_rows, out_columns

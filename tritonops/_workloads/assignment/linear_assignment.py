"""The solver beside what DETRs do today: copy the costs to the host, run SciPy, and upload."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases.assignment.linear_assignment import contested
from tritonops._cases.inputs import generator
from tritonops._workloads.peers import Library
from tritonops._workloads.workload import Race, Workload, sweep

scipy = Library("scipy")


def solve_on_the_host(costs: Tensor) -> tuple[Tensor, ...]:
    pairs = [torch.stack([*map(torch.from_numpy, scipy.optimize.linear_sum_assignment(cost))]) for cost in costs.cpu()]
    return torch.stack(pairs, 1).to(costs.device).unbind()


def _solver(*shape: int, costs: Callable[..., Tensor] | None = None) -> Race:
    matrices = costs(*shape) if costs else torch.rand(shape, generator=generator())
    return Race(tritonops.linear_sum_assignment, solve_on_the_host, (matrices,))


_Solver = partial(Workload, "linear_sum_assignment", peer="SciPy")
_sweep = partial(sweep, "linear_sum_assignment", "rows and columns", lambda n: _solver(1, n, n), peer="SciPy")


WORKLOADS = (
    _Solver("DINO R50", "14 x 900 queries x 100 objects", partial(_solver, 14, 900, 100)),
    # A search is serial, and each of its steps takes five calls of NumPy. The shorter the rows, the more that shows.
    _Solver(
        None,
        "14 x 900 x 100, all wanting the same queries",
        partial(_solver, 14, 900, 100, costs=contested),
        cpu_bound=2.5,
    ),
    *_sweep([10, 30, 100]),
    *_sweep([300], [1000], cpu_bound=8),
)

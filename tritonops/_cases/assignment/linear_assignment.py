"""Cases for the linear assignment problem."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops._core.dtypes import FLOATS
from tritonops.ops.linear_assignment import linear_sum_assignment


def contested(*shape: int, seed: int = 0, levels: int = 0) -> Tensor:
    """Costs by which everyone prefers the same partners, so that searches are long. Few `levels` make ties."""
    rng, (*batch, rows, columns) = generator(seed), shape
    cost = torch.rand(*batch, rows, 1, generator=rng) + torch.rand(*batch, 1, columns, generator=rng)
    cost = cost + 0.3 * torch.rand(shape, generator=rng)
    return (cost * levels).floor() if levels else 40 * cost


def _problem(*shape: int, levels: int = 0, **options: Any) -> dict[str, Any]:
    return {"cost": contested(*shape, levels=levels), **options}


def _ragged() -> dict[str, Any]:
    return _problem(2, 3, 5, 4, row_counts=torch.tensor([[5], [2]]), column_counts=torch.tensor([0, 3, 9]))


ENTRIES = (
    Entry(
        linear_sum_assignment,
        (
            Sample("tall", partial(_problem, 2, 6, 3)),
            Sample("wide, maximised", partial(_problem, 4, 7, maximize=True)),
            Sample("ties", partial(_problem, 2, 6, 6, levels=3)),
            Sample("forbidden pairs", lambda: {"cost": spoiled(contested(3, 6, 5), 0.8)}),
            Sample("two blocks of tasks", partial(_problem, 1030, 3)),
            Sample("a decoder's layers", partial(_problem, 12, 300, 40), large=True),
            Sample("no rows", partial(_problem, 0, 2), launches=False),
            Sample("no columns", partial(_problem, 2, 3, 0), launches=False),
            Sample("no matrices", partial(_problem, 0, 2, 3), launches=False),
            Sample("ragged", _ragged),
        ),
        (
            BadCall("cost", torch.zeros(5)),
            BadCall("cost", torch.zeros(2, 2, dtype=torch.complex64), TypeError),
            BadCall("cost", torch.zeros(()).expand(1, 2**30)),
            BadCall("maximize", "yes", TypeError),
            BadCall("row_counts", [1, 7]),
            BadCall("row_counts", [1, 2, 3]),
            BadCall("column_counts", [1.5, 2], TypeError),
            BadCall("column_counts", torch.ones(2), TypeError),
        ),
        dtypes=(*FLOATS, torch.int64),
    ),
)

"""The linear assignment problem, by shortest augmenting paths (Jonker and Volgenant, 1987).

The shorter side of a matrix is called agents and the longer one tasks. A task has a price, which is 0 while it is free
and falls as agents compete for it. Every agent that has a task has its cheapest one by cost less price, and that makes
the assignment optimal for those agents. The others join one at a time.
"""

import numpy as np

from tritonops_reference.common.types import Array

HEADROOM = 2.0**-64  # float64 costs are scaled by it, so that sums of the largest ones stay finite


def linear_sum_assignment(
    cost: Array, row_counts: Array | None, column_counts: Array | None, maximize: bool
) -> tuple[Array, Array]:
    """The rows and columns of the pairs, by rising row, padded with -1."""
    rows = np.full((*cost.shape[:-2], min(cost.shape[-2:])), -1, np.int64)
    columns = rows.copy()
    for at in np.ndindex(cost.shape[:-2]):
        used = (slice(None if counts is None else max(counts[at], 0)) for counts in (row_counts, column_counts))
        partners = column_of_each_row(cost[at][tuple(used)], maximize)
        (paired,) = np.nonzero(partners >= 0)
        rows[at][: len(paired)], columns[at][: len(paired)] = paired, partners[paired]
    return rows, columns


def column_of_each_row(cost: Array, maximize: bool = False) -> Array:
    """For one matrix. A row that gets none has -1."""
    factor = (HEADROOM if cost.dtype == np.float64 else 1) * (-1 if maximize else 1)
    cost = np.where(np.isfinite(cost), cost.astype(np.float64) * factor, np.inf)
    if len(cost) > cost.shape[1]:
        return _agent_of_each_task(np.ascontiguousarray(cost.T))
    owners, columns = _agent_of_each_task(cost), np.full(len(cost), -1)
    columns[owners[owners >= 0]] = np.flatnonzero(owners >= 0)
    return columns


def _agent_of_each_task(cost: Array) -> Array:
    agents, tasks = cost.shape
    owners, prices = np.full(tasks, -1), np.zeros(tasks)
    if agents:
        # Each agent asks for its cheapest task, and the first to ask gets it.
        (able,) = np.nonzero(cost.min(axis=1) < np.inf)
        wishes, first = np.unique(cost.argmin(axis=1)[able], return_index=True)
        owners[wishes] = able[first]
        for agent in np.delete(able, first).tolist():
            _admit(agent, cost, owners, prices)
    return owners


def _admit(newcomer: int, cost: Array, owners: Array, prices: Array) -> None:
    """Dijkstra's search for the cheapest chain of agents, each taking the next one's task, that ends at a free task.

    If no free task can be reached, one agent of those met must go without: the one whose leaving saves most.
    """
    distance, previous = np.full(len(owners), np.inf), np.full(len(owners), -1)
    unsettled = distance.copy()  # like `distance`, but infinite again once a task is settled
    is_open, (free,) = np.ones(len(owners), bool), np.nonzero(owners < 0)
    agent, task, change, reach = newcomer, -1, 0.0, 0.0  # `change` is that of the total, were `agent` to go without
    least_change, last_task = 0.0, -1
    while True:
        offer = (cost[agent] - prices) + change
        (closer,) = np.nonzero(is_open & (offer < distance))
        distance[closer] = unsettled[closer] = offer[closer]
        previous[closer] = task
        task = int(unsettled.argmin())
        if unsettled[task] == np.inf:
            break
        reach = distance[task]
        nearest_free = free[unsettled[free].argmin()]
        if unsettled[nearest_free] == reach:  # among equals it goes first, which ends the search
            last_task = nearest_free
            break
        agent, is_open[task], unsettled[task] = owners[task], False, np.inf
        change = reach - (cost[agent, task] - prices[task])
        if change < least_change:
            least_change, last_task = change, task

    prices[~is_open] += distance[~is_open] - reach
    while last_task >= 0:
        task, last_task = last_task, previous[last_task]
        owners[task] = owners[last_task] if last_task >= 0 else newcomer

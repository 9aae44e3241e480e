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
    is_tall = len(cost) > cost.shape[1]
    cost = np.multiply(cost.T if is_tall else cost, factor, dtype=np.float64, order="C")
    cost[~np.isfinite(cost)] = np.inf
    if is_tall:
        return _agent_of_each_task(cost)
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
        offers = np.empty_like(cost)
        for agent in np.delete(able, first).tolist():
            _admit(agent, cost, owners, prices, offers)
    return owners


def _admit(newcomer: int, cost: Array, owners: Array, prices: Array, offers: Array) -> None:
    """Dijkstra's search for the cheapest chain of agents, each taking the next one's task, that ends at a free task.

    If no free task can be reached, one agent of those met must go without: the one whose leaving saves most.
    `offers` is room for the distances through each agent that is met.
    """
    unsettled, open_prices = np.full(len(owners), np.inf), prices.copy()  # a settled task gets no finite offer
    settled, distances = [-1], []  # the task that each agent met has had
    agent, change, reach = newcomer, 0.0, 0.0  # `change` is that of the total, were `agent` to go without
    least_change, last_task = 0.0, -1
    for offer in offers:
        np.subtract(cost[agent], open_prices, offer)
        offer += change
        task = int(np.minimum(unsettled, offer, out=unsettled).argmin())
        if (nearest := unsettled.item(task)) == np.inf:
            break
        reach, agent, unsettled[task] = nearest, owners.item(task), np.inf
        if agent >= 0 and unsettled.item(unsettled.argmin()) == reach:
            # Among equals a free task goes first, which ends the search.
            free = (unsettled == reach) & (owners < 0)
            if free.item(first_free := int(free.argmax())):
                task, agent = first_free, -1
        if agent < 0:
            last_task = task
            break
        settled.append(task)
        distances.append(reach)
        open_prices[task], change = -np.inf, reach - (cost.item(agent, task) - prices.item(task))
        if change < least_change:
            least_change, last_task = change, task

    prices[settled[1:]] += np.array(distances) - reach
    while last_task >= 0:
        task, last_task = last_task, settled[offers[: len(settled), last_task].argmin()]
        owners[task] = owners[last_task] if last_task >= 0 else newcomer

"""The steps by which one program solves one assignment problem: shortest augmenting paths, after a greedy start.

The shorter side is called agents and the longer one tasks; the reference explains the prices. What is known of each
task lives in a workspace, so any size fits, and is loaded alongside the costs, so it adds no wait. Sums are float64
because the optimum is SciPy's, but a step needs only two for each task: distances are compared as integers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import INFINITY

NOBODY = tl.constexpr(2**31 - 1)  # the owner of a free task
UNREACHED = tl.constexpr(0x7FF << 52)  # infinity's key
HEADROOM = tl.constexpr(2.0**-64)  # float64 costs are scaled by it, so that sums of the largest ones stay finite
WORDS = tl.constexpr(8)  # of int32, for each task


class Problem(NamedTuple):
    costs: Any
    agent_stride: Any
    task_stride: Any
    agents: Any
    tasks: Any
    sign: Any  # -1 to maximise


class State(NamedTuple):
    prices: Any
    distances: Any  # as keys
    links: Any  # twice the task before it on the shortest path, plus 1 once it is settled
    owners: Any
    wishes: Any  # of each agent: its cheapest task, or -1
    queue: Any  # the agents that didn't get theirs


@triton.jit
def state_of(workspace, problem, length) -> State:
    pitch = length.to(tl.int64)
    first = workspace + problem * pitch * WORDS
    prices = first.to(tl.pointer_type(tl.float64), bitcast=True)
    distances = (first + 2 * pitch).to(tl.pointer_type(tl.int64), bitcast=True)
    return State(prices, distances, first + 4 * pitch, first + 5 * pitch, first + 6 * pitch, first + 7 * pitch)


@triton.jit
def _load_costs(problem, agent, task, mask) -> tl.tensor:
    """Infinite where forbidden or masked. They are float32 if that holds them exactly."""
    at = problem.costs + agent.to(tl.int64) * problem.agent_stride + task.to(tl.int64) * problem.task_stride
    cost = tl.load(at, mask, 0)
    if cost.dtype == tl.float64:
        cost *= HEADROOM
    cost = cost.to(tl.float32 if cost.dtype.is_floating() and cost.dtype != tl.float64 else tl.float64)
    return tl.where(mask & (tl.abs(cost) < INFINITY), cost * problem.sign, INFINITY)


@triton.jit
def _flipped(bits) -> tl.tensor:
    """Between a float64's bits and an integer key of the same order, either way. No distance is -0.0."""
    return bits ^ ((bits >> 63) & (2**63 - 1))


@triton.jit
def _value_of(key) -> tl.tensor:
    return _flipped(key).to(tl.float64, bitcast=True)


@triton.jit
def start_greedily(problem, state, AGENTS: tl.constexpr, TASKS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Each agent asks for its cheapest task, and the lowest gets it. Queues the others, and returns their number."""
    lanes, first = tl.arange(0, BLOCK), 0
    while first < problem.tasks:
        tl.store(state.owners + first + lanes, NOBODY, first + lanes < problem.tasks)
        tl.store(state.prices + first + lanes, 0, first + lanes < problem.tasks)
        first += BLOCK
    tl.debug_barrier()

    first = 0
    while first < problem.agents:
        agent, task = first + tl.arange(0, AGENTS), tl.arange(0, TASKS)[None, :]
        present = agent[:, None] < problem.agents
        least = _load_costs(problem, agent[:, None], task, present & (task < problem.tasks))
        cheapest, start = tl.broadcast_to(task, (AGENTS, TASKS)), tl.full((), TASKS, tl.int32)
        while start < problem.tasks:
            cost = _load_costs(problem, agent[:, None], start + task, present & (start + task < problem.tasks))
            least, cheapest = tl.minimum(least, cost), tl.where(cost < least, start + task, cheapest)
            start += TASKS
        best = (least == tl.min(least, 1, keep_dims=True)) & (least < INFINITY)
        wish = tl.min(tl.where(best, cheapest, NOBODY), 1)
        tl.store(state.wishes + agent, tl.where(wish != NOBODY, wish, -1), agent < problem.agents)
        tl.atomic_min(state.owners + wish, agent, wish != NOBODY, sem="relaxed", scope="cta")
        first += AGENTS
    tl.debug_barrier()

    first, waiting = 0, 0
    while first < problem.agents:
        wishes = tl.load(state.wishes + first + lanes, first + lanes < problem.agents, -1)
        lost = ((wishes >= 0) & (tl.load(state.owners + wishes, wishes >= 0, 0) != first + lanes)).to(tl.int32)
        tl.store(state.queue + waiting + tl.cumsum(lost, 0) - 1, first + lanes, lost != 0)
        waiting += tl.sum(lost)
        first += BLOCK
    tl.debug_barrier()
    return waiting


@triton.jit
def _relax(problem, state, agent, through, change, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Settles the task `through`, and offers all others to its `agent`. With -1 for it, a search begins.

    Returns the least key among the unsettled tasks, and the first that has it, plus `tasks` if that isn't free.
    """
    least, nearest = tl.full((BLOCK,), UNREACHED, tl.int64), tl.zeros((BLOCK,), tl.int32)
    first = 0
    while first < problem.tasks:
        task = first + tl.arange(0, BLOCK)
        present = task < problem.tasks
        cost, price = _load_costs(problem, agent, task, present), tl.load(state.prices + task, present, 0)
        distance = tl.load(state.distances + task, present & (through >= 0), UNREACHED)
        link = tl.load(state.links + task, present & (through >= 0), 0) | (task == through).to(tl.int32)
        rank = tl.where(tl.load(state.owners + task, present, 0) == NOBODY, task, task + problem.tasks)

        offer = _flipped(((cost.to(tl.float64) - price) + change).to(tl.int64, bitcast=True))
        closer = ((link & 1) == 0) & (offer < distance)
        distance, link = tl.where(closer, offer, distance), tl.where(closer, 2 * through, link)
        tl.debug_barrier()  # these stores overwrite what other threads have loaded
        tl.store(state.distances + task, distance, present)
        tl.store(state.links + task, link, present)

        distance = tl.where((link & 1) == 0, distance, UNREACHED)
        ahead = (distance < least) | ((distance == least) & (rank < nearest))
        least, nearest = tl.where(ahead, distance, least), tl.where(ahead, rank, nearest)
        first += BLOCK
    key = tl.min(least)
    return key, tl.min(tl.where(least == key, nearest, NOBODY))


@triton.jit
def admit(problem, state, newcomer, BLOCK: tl.constexpr) -> None:
    """Finds the cheapest chain of agents, each taking the next one's task, that ends at a free task, and applies it.

    If there is none, the agent whose leaving saves most goes without. Each step settles a task, which bounds the time.
    """
    agent, through, last = newcomer, tl.full((), -1, tl.int32), tl.full((), -1, tl.int32)
    change = tl.full((), 0, tl.float64)  # of the total, were `agent` to go without
    reach, least_change = change, change
    while agent != NOBODY:
        key, rank = _relax(problem, state, agent, through, change, BLOCK)
        tl.debug_barrier()
        agent = tl.full((), NOBODY, tl.int32)
        if key != UNREACHED:
            reach = _value_of(key)
            if rank < problem.tasks:
                last = rank
            else:
                through = rank - problem.tasks
                agent = tl.load(state.owners + through)
                held = _load_costs(problem, agent, through, through >= 0).to(tl.float64)
                change = reach - (held - tl.load(state.prices + through))
                last = tl.where(change < least_change, through, last)
                least_change = tl.where(change < least_change, change, least_change)

    first = 0
    while first < problem.tasks:
        task = first + tl.arange(0, BLOCK)
        present = task < problem.tasks
        settled = (tl.load(state.links + task, present, 0) & 1) != 0
        gain = _value_of(tl.load(state.distances + task, present, 0)) - reach
        price = tl.load(state.prices + task, present, 0)
        tl.debug_barrier()  # as in _relax
        tl.store(state.prices + task, price + gain, settled)
        first += BLOCK
    while last >= 0:
        previous = tl.load(state.links + last) >> 1
        tl.store(state.owners + last, tl.load(state.owners + previous, previous >= 0, newcomer))
        tl.debug_barrier()
        last = previous
    tl.debug_barrier()

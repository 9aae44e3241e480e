"""Counted work per launch, and a rough model of its time on an H100."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

SMS, CYCLES_PER_US = 132, 1750
SECTORS_PER_CYCLE = {"dram": 53, "l2": 90, "atomics": 48}
LAUNCH_US, SYNC_US = 2.0, 10.0
SEVERAL_LAUNCHES_US = {
    "sort": 25.0,
    "argsort": 25.0,
    "topk": 25.0,
    "cumsum": 5.0,
    "nonzero": 8.0,
    "masked_select": 10.0,
}
NO_WORK = frozenset(
    [
        "empty",
        "empty_like",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
        "view",
        "_unsafe_view",
        "as_strided",
        "select",
        "slice",
        "narrow",
        "expand",
        "expand_as",
        "unsqueeze",
        "squeeze",
        "permute",
        "transpose",
        "t",
        "mT",
        "numpy_T",
        "unbind",
        "split",
        "chunk",
        "split_with_sizes",
        "detach",
        "detach_",
        "alias",
        "lift_fresh",
        "resolve_conj",
        "resolve_neg",
        "result_type",
        "view_as",
        "_reshape_alias",
        "unflatten",
        "movedim",
        "set_",
        "resize_",
        "broadcast_to",
        "broadcast_tensors",
        "promote_types",
    ]
)
WORK_IF_COPIED = frozenset(["to", "contiguous", "reshape", "flatten", "ravel", "type_as"])
SYNCS = frozenset(
    ["nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "equal", "allclose", "bincount"]
)


@dataclass(frozen=True)
class Launch:
    name: str
    blocks: int
    threads: int
    registers: int
    spilled: int
    shared: int
    issue_slots: int
    l1_cycles: int
    l2_sectors: int
    dram_sectors: int
    atomic_sectors: int
    barriers: int
    longest_block: int
    all_blocks: int

    @property
    def limits(self) -> dict[str, float]:
        """Microseconds that each resource alone would need."""
        by_registers = 65536 // (max(self.registers, 16) * self.threads)
        resident = max(1, min(32, 2048 // self.threads, by_registers, 233472 // (self.shared + 1024)))
        cycles = {
            "issue": self.issue_slots / (4 * SMS),
            "l1": self.l1_cycles / SMS,
            "l2": self.l2_sectors / SECTORS_PER_CYCLE["l2"],
            "dram": self.dram_sectors / SECTORS_PER_CYCLE["dram"],
            "atomics": self.atomic_sectors / SECTORS_PER_CYCLE["atomics"],
            "occupancy": self.all_blocks / (resident * SMS),
            "serial": self.longest_block,
        }
        return {name: value / CYCLES_PER_US for name, value in cycles.items()}

    @property
    def model_us(self) -> float:
        return LAUNCH_US + max(self.limits.values())


@dataclass
class Profile:
    launches: list[Launch] = field(default_factory=list)
    torch_ops: Counter[str] = field(default_factory=Counter)
    torch_bytes: int = 0
    syncs: int = 0

    @property
    def model_us(self) -> float:
        """Kernels, syncs, and each torch call at a flat price plus writing what it allocates or fills."""
        calls = sum(SEVERAL_LAUNCHES_US.get(name, LAUNCH_US) * n for name, n in self.torch_ops.items())
        writing = self.torch_bytes / 32 / SECTORS_PER_CYCLE["dram"] / CYCLES_PER_US
        return sum(k.model_us for k in self.launches) + SYNC_US * self.syncs + calls + writing

    def __str__(self) -> str:
        rows = []
        for k in self.launches:
            worst = sorted(k.limits.items(), key=lambda item: -item[1])
            rows.append(
                f"{k.name}: {k.blocks} x {k.threads} threads, {k.registers} registers, "
                f"{k.spilled} B spilled, {k.shared} B shared, {k.barriers} barriers\n"
                f"  {k.issue_slots:,} issue slots, {k.dram_sectors * 32:,} B touched, "
                f"{k.atomic_sectors:,} atomic sectors\n"
                f"  model us: {', '.join(f'{name} {us:.1f}' for name, us in worst)}"
            )
        calls = ", ".join(f"{name} x{n}" for name, n in self.torch_ops.items()) or "none"
        rows.append(f"torch calls: {calls}; host syncs: {self.syncs}; model total {self.model_us:.1f} us")
        return "\n".join(rows)


_open: list[Profile] = []


def record(launch: Launch) -> None:
    for result in _open:
        result.launches.append(launch)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Collects the launches, torch calls and host syncs of the code inside."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    result = Profile()
    _open.append(result)
    activities = [torch.profiler.ProfilerActivity.CPU]
    try:
        with _unseen_work(result), torch.profiler.profile(activities=activities, profile_memory=True) as trace:
            yield result
    finally:
        _open.pop()
    for event in trace.events():
        name = event.name.removeprefix("aten::")
        if name == event.name or _inside_torch_call(event):
            continue
        inner = {e.name.removeprefix("aten::") for e in _family(event)}
        if name in NO_WORK or (name in WORK_IF_COPIED and "copy_" not in inner):
            continue
        result.syncs += name in ("item", "is_nonzero") or bool(inner & SYNCS)
        result.torch_ops[name] += 1
        result.torch_bytes += max(event.cpu_memory_usage, 0)


@contextlib.contextmanager
def _unseen_work(result: Profile) -> Iterator[None]:
    """Counts what torch's profiler doesn't see: reads that would wait for a GPU, and in-place fills."""

    def counted(name: str) -> Any:
        method = getattr(torch.Tensor, name)

        def call(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if name.endswith("_"):
                result.torch_bytes += self.nbytes
            else:
                result.syncs += 1
            return method(self, *args, **kwargs)

        return mock.patch.object(torch.Tensor, name, call)

    with counted("tolist"), counted("numpy"), counted("zero_"), counted("fill_"), counted("copy_"):
        yield


def _inside_torch_call(event: "torch.autograd.profiler_util.FunctionEvent") -> bool:
    parent = event.cpu_parent
    return parent is not None and (parent.name.startswith("aten::") or _inside_torch_call(parent))


def _family(event: "torch.autograd.profiler_util.FunctionEvent") -> list:
    return [event, *(e for child in event.cpu_children for e in _family(child))]

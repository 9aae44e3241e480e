"""The types of the workload table's rows. Inputs are seeded and synthetic, and float32 unless a row says otherwise."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

Function = Callable[..., Any]
CALL_BOUND, STEP_BOUND = 2.0, 1.05
BRIEF_SECONDS = 1e-3  # in a shorter call, NumPy's own overhead is most of the time


@dataclass(frozen=True)
class Race:
    """`ours(*args)` against `peer(*args)`. The tensors and modules in `args` start on the CPU."""

    ours: Function
    peer: Function | None
    args: Sequence[Any]
    _: KW_ONLY
    agree: Callable[[Any, Any], None] | None = None  # takes both results and raises AssertionError; None: the contract
    judge_in_float64: bool = False  # for a peer whose own rounding misses our tolerance
    patch: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext  # in force while ours runs


@dataclass(frozen=True)
class Workload:
    """What is known of a race before its inputs are made. Try one with `python -m tritonops bench <op> --all`.

    `size` describes the inputs in words, and `peer` is the peer's name, or None if there is none.
    """

    op: str  # a name in the case table, which `ours` must call; or for a whole step, the patch's
    model: str | None  # whose sizes these are; None for a stress case
    size: str
    make: Callable[[], Race]
    _: KW_ONLY
    peer: str | None = "torchvision"
    compiled: bool = False  # whether the peer also runs under torch.compile
    wrt: tuple[int, ...] = ()  # adds a backward pass, to the arguments at these positions
    peer_backward: bool = True  # False if the peer has no gradient
    slow: bool = False  # too slow for a CPU
    slow_backward: bool = False
    cpu_bound: float | None = None  # in place of what `bound_on_cpu` would give
    needs: str | None = None  # a library without which there is no race
    sweep: tuple[str, int] | None = None  # the unit and the size

    def passes(self) -> Iterator["Workload"]:
        yield replace(self, wrt=())
        if self.wrt:
            yield replace(self, slow=self.slow or self.slow_backward, peer=self.peer if self.peer_backward else None)

    def bound_on_cpu(self, peer_seconds: float) -> float | None:
        """The multiple of the peer's processor time above which `make bench` fails."""
        usual = STEP_BOUND if self.is_step else CALL_BOUND if peer_seconds > BRIEF_SECONDS else None
        return self.cpu_bound or usual

    @property
    def is_step(self) -> bool:
        return self.op.startswith("patch_")

    @property
    def direction(self) -> str:
        """Of one of `passes()`."""
        return "backward" if self.wrt else "forward"

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [f"{self.op} backward" if self.wrt else self.op, self.model, self.size]))


def sweep(
    op: str, unit: str, make: Callable[[int], Race], sizes: Sequence[int], large: Sequence[int] = (), **options: Any
) -> Iterator[Workload]:
    """A workload for each size, and a panel of the plot. The `large` sizes are too slow for a CPU."""
    for size in *sizes, *large:
        race = functools.partial(make, size)
        yield Workload(op, None, f"{size:,} {unit}", race, slow=size in large, sweep=(unit, size), **options)


def alone(op: str, model: str | None, size: str, arguments: Callable[[], Any], wrt: tuple[int, ...] = ()) -> Workload:
    """For an operator whose only peer is compiled code that we can't install."""

    def make() -> Race:
        return Race(pkgutil.resolve_name(f"tritonops:{op}"), None, tuple(arguments()))

    return Workload(op, model, size, make, peer=None, wrt=wrt)

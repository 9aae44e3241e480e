"""Records the launches of our kernels that a piece of code makes."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tritonops.kernels.common.launch import Launch


@contextlib.contextmanager
def recorded_launches(run: bool = True) -> Iterator[list["Launch"]]:
    """Collects the launches made inside. Without `run` they do nothing, and leave their outputs unwritten."""
    from tritonops.kernels.common.launch import observers

    launches: list[Launch] = []

    def record(launch: "Launch") -> bool:
        launches.append(launch)
        return run

    observers.append(record)
    try:
        yield launches
    finally:
        observers.remove(record)

"""Records the Triton launches that a piece of code makes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock


@dataclass
class Launch:
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@contextlib.contextmanager
def recorded_launches(run: bool = True) -> Iterator[list[Launch]]:
    """Collects the launches made inside. Without `run` they do nothing, and leave their outputs unwritten."""
    from triton.runtime.jit import KernelInterface

    launches, bind_grid = [], KernelInterface.__getitem__

    def recording(kernel: Any, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            launches.append(Launch(kernel, args, kwargs))
            return bind_grid(kernel, grid)(*args, **kwargs) if run else None

        return launch

    with mock.patch.object(KernelInterface, "__getitem__", recording):
        yield launches

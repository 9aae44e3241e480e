"""The libraries that we race, any of which may be missing, and the time allowed for compiling them."""

import contextlib
import importlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn


class _Missing:
    """Fails only when called, so that our side of a benchmark still runs."""

    def __init__(self, library: str) -> None:
        self._library = library

    def __getattr__(self, name: str) -> "_Missing":
        if name.startswith(("_pytest", "__", "pytest")):  # pytest probes a module's globals for fixtures and marks
            raise AttributeError(name)
        return self

    def __call__(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise ModuleNotFoundError(f"No module named {self._library!r}")


def optional(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError:
        return _Missing(library)


torchvision = optional("torchvision")


@dataclass
class CompileBudget:
    """The seconds that a whole run may still spend in `torch.compile`. A compilation that has begun is finished."""

    seconds: float

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds -= time.monotonic() - start

import dataclasses
from typing import Any


def setting(default: int, *others: int) -> Any:
    """A field that may be overridden, with all the values that its kernels work with."""
    return dataclasses.field(default=default, metadata={"choices": tuple(sorted({default, *others}))})

"""Stops a kernel in Triton's interpreter before it touches memory outside its tensors, and says where."""

import contextlib
import functools
import linecache
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from tritonops.diagnostics.hooks import hooked

COPY_MARK = "#"  # a kernel that is defined again from its source is in the file `<its own>#<anything>`
_BUILDER = "triton.runtime.interpreter:InterpreterBuilder"
# All accesses end in these: what each does, and the places of its pointers and its mask among its arguments.
_ACCESSES = {
    "create_masked_load": ("loads from", 1, 2),
    "create_masked_store": ("stores to", 1, 3),
    "create_atomic_rmw": ("updates", 2, 4),
    "create_atomic_cas": ("updates", 1, None),
}


class StrayAccess(IndexError):
    pass


@contextlib.contextmanager
def refusing_strays(tensors: dict[str, Tensor]) -> Iterator[None]:
    """Inside, an interpreted access to anything but the storages of `tensors` raises `StrayAccess`."""
    bounds = np.array([_bounds(tensor) for tensor in tensors.values()], np.int64)
    strays, knows_the_bounds = list[str](), bool(tensors)

    def checked(verb: str, pointers_at: int, mask_at: int | None, access: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            pointers, mask = args[pointers_at], np.asarray(True if mask_at is None else args[mask_at].data, bool)
            starts = pointers.data.astype(np.int64)[np.broadcast_to(mask, pointers.data.shape)].reshape(-1, 1)
            ends = starts + max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            if knows_the_bounds:
                gaps = np.maximum(bounds[:, 0] - starts, ends - bounds[:, 1])
                if len(outside := np.flatnonzero(gaps.min(1) > 0)):
                    nearest = list(tensors.values())[gaps[outside[0]].argmin()]
                    names = " or ".join(name for name, one in tensors.items() if one.data_ptr() == nearest.data_ptr())
                    strays.append(_told(verb, names, nearest, starts[outside, 0], args[0].grid_idx))
                    raise StrayAccess
            return access(*args, **options)

        return call

    def trusted(convert: Callable[..., Any]) -> Callable[..., Any]:
        """A pointer that is made from an integer may lead to a tensor that is no argument."""

        def call(*args: Any) -> Any:
            nonlocal knows_the_bounds
            knows_the_bounds = False
            return convert(*args)

        return call

    with contextlib.ExitStack() as hooks:
        for method, facts in _ACCESSES.items():
            hooks.enter_context(hooked(f"{_BUILDER}.{method}", functools.partial(checked, *facts)))
        hooks.enter_context(hooked(f"{_BUILDER}.create_int_to_ptr", trusted))
        try:
            yield
        except Exception:  # the interpreter wraps an error once for each nested call
            if not strays:
                raise
            raise StrayAccess(strays[0]) from None


def _bounds(tensor: Tensor) -> tuple[int, int]:
    """Of its storage. A kernel gets the address 0 for an empty tensor, wherever that is."""
    storage = tensor.untyped_storage()
    return (storage.data_ptr(), storage.data_ptr() + storage.nbytes()) if tensor.data_ptr() else (0, 0)


def _told(verb: str, name: str, tensor: Tensor, addresses: np.ndarray, program: tuple[int, ...]) -> str:
    import triton

    libraries = os.path.dirname(triton.__file__) + os.sep, __file__
    frame = next(each for each in reversed(traceback.extract_stack()) if not each.filename.startswith(libraries))
    offset = (int(addresses[0]) - tensor.data_ptr()) // tensor.element_size()
    others = f", and {len(addresses) - 1:,} more" * (len(addresses) > 1)
    file, code = frame.filename.rsplit(COPY_MARK, 1)[0], linecache.getline(frame.filename, frame.lineno or 0).strip()
    return (
        f"{frame.name} {verb} offset {offset:,} of {name}{others}, outside its shape {list(tensor.shape)}: "
        f"program {program}, line {frame.lineno} of {os.path.basename(file)}, {code}"
    )

"""Runs a user's Triton kernels on CPU tensors, in the interpreter of our worker process.

Triton chooses its interpreter at import, and a kernel from a notebook can't be imported elsewhere. So each launch sends
the kernel's source, the globals that it names and its tensors' memory, and takes that memory back.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import inspect
import io
import linecache
import pickle
import pkgutil
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.tensors import tensors_in
from tritonops.diagnostics.compare.strays import COPY_MARK, StrayAccess, refusing_strays
from tritonops.diagnostics.hooks import INTERPRETED_RUN, hooked
from tritonops.diagnostics.runner import shared_worker

GAP_BYTES = 2**20  # on each side of a storage, so that a stray access doesn't land in the next one


@contextlib.contextmanager
def interpreted_on_the_cpu() -> Iterator[list[str]]:
    """Yields the names of the kernels that have run in an interpreter, here or in the worker."""
    names: list[str] = []

    def run_compiled(compiled: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup or not _on_the_cpu(args, kwargs):
            return compiled(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        names.append(kernel.fn.__name__)
        return _launch_in_the_worker(kernel, grid, args, kwargs)

    def run_interpreted(interpreted: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        names.append(kernel.fn.__name__)
        with refusing_strays(_named_tensors(kernel, args, kwargs) if _on_the_cpu(args, kwargs) else {}):
            return interpreted(kernel, *args, **kwargs)

    def run_tuned(tuned: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """There is nothing to tune by, so the first configuration runs."""
        if not _on_the_cpu(args, kwargs):
            return tuned(tuner, *args, **kwargs)
        config = tuner.configs[0]
        if config.pre_hook:
            config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs())
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    with (
        hooked("triton:JITFunction.run", functools.partial(_around, run_compiled)),
        hooked(INTERPRETED_RUN, functools.partial(_around, run_interpreted)),
        hooked("triton.runtime:Autotuner.run", functools.partial(_around, run_tuned)),
    ):
        yield names


def _around(wrapper: Any, method: Any) -> Any:
    return lambda *args, **kwargs: wrapper(method, *args, **kwargs)


def _on_the_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    values = [getattr(value, "base", value) for value in (*args, *kwargs.values())]  # a descriptor's tensor
    return {tensor.device.type for tensor in tensors_in(values)} == {"cpu"}


def _named_tensors(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    found = {name: tensors_in(getattr(value, "base", value)) for name, value in named.items()}
    return {name + f"[{i}]" * (len(some) > 1): one for name, some in found.items() for i, one in enumerate(some)}


def _launch_in_the_worker(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    parameters = {name: value for name, value in kwargs.items() if name in kernel.arg_names}  # not `num_warps`
    bound = inspect.signature(kernel.fn).bind(*args, **parameters)
    bound.apply_defaults()
    packer = _Packer(packed := io.BytesIO())
    packer.dump((kernel, grid(bound.arguments) if callable(grid) else grid, bound.args))
    memory = list(packer.memory.values())
    if isinstance(answer := shared_worker().call(_launch, packed.getvalue(), memory), StrayAccess):
        raise answer
    for before, after in zip(memory, answer, strict=True):
        if not np.array_equal(before, after):  # an input may be read-only
            before[:] = after


class _Packer(pickle.Pickler):
    """Tensors become views of whole storages, which travel beside the pickle, so those that overlap still do."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.memory: dict[int, np.ndarray] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        storage = value.untyped_storage()
        self.memory.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
        place = list(self.memory).index(storage.data_ptr())
        return place, value.dtype, value.storage_offset(), tuple(value.shape), value.stride()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if not (
            inspect.isfunction(getattr(value, "fn", None)) and hasattr(value, "src")
        ):  # what Triton's decorators make
            return NotImplemented
        function = value.fn
        if function.__module__.startswith("triton."):
            return pkgutil.resolve_name, (f"{function.__module__}:{function.__name__}",)
        named = {node.id for node in ast.walk(ast.parse(value.src)) if isinstance(node, ast.Name)}
        named -= {function.__name__, *function.__code__.co_varnames}
        scope = {name: item for name, item in value.get_capture_scope().items() if name in named}
        decorator = "constexpr_function" if "Constexpr" in type(value).__name__ else "jit"
        lines, first = inspect.getsourcelines(function)
        source = "\n" * (first - 1 + len(lines) - len(value.src.splitlines())) + value.src  # on the lines that it had
        return _defined, (function.__name__, function.__code__.co_filename, source, scope, decorator)


def _defined(name: str, file: str, source: str, scope: dict[str, Any], decorator: str) -> Any:
    import triton

    file += COPY_MARK + hashlib.sha256(source.encode()).hexdigest()[:8]
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads the source again
    scope |= {"__name__": __name__, "_language": triton.language}  # the interpreter looks for it among the globals
    exec(compile(source, file, "exec"), scope)
    scope[name] = getattr(triton, decorator)(scope[name])
    return scope[name]


def _launch(packed: bytes, memory: list[np.ndarray]) -> list[np.ndarray] | StrayAccess:
    """A stray access is returned, since a worker that raises is started anew."""
    spaced = [np.pad(part, GAP_BYTES)[GAP_BYTES:-GAP_BYTES] for part in memory]

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, view: Any) -> Tensor:
            place, dtype, *layout = view
            return torch.empty(0, dtype=dtype).set_(torch.from_numpy(spaced[place]).untyped_storage(), *layout)

    kernel, grid, args = Unpacker(io.BytesIO(packed)).load()
    try:
        with refusing_strays(_named_tensors(kernel, args, {})):
            kernel[grid](*args)
    except StrayAccess as stray:
        return stray
    return spaced

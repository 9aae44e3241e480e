"""Runs one call of a user's function in several ways, forward and backward."""

import contextlib
import copy
import functools
import inspect
import pickle
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import tritonops
from tritonops._cases import TABLE
from tritonops._cases.evaluation import leaf, seeded_upstream
from tritonops._core import wrapper
from tritonops._core.tensors import map_tensors, moved, tensors_in
from tritonops.diagnostics.calls import Call
from tritonops.diagnostics.compare.user_kernels import interpreted_on_the_cpu
from tritonops.diagnostics.runner import INTERPRETER, NO_TRITON, Runner, shared_worker
from tritonops.diagnostics.worker import WorkerError

Function = Callable[..., Any]
MODULE_INPUTS = ("input", "x", "features", "points", "offset", "mask", "masks")  # our modules' differentiable ones
# In torch's errors for `.numpy()`, `out=` and changes in place; and for a custom op without a backward.
FORWARD_ONLY = ("requires grad", "modified by an inplace operation", "no autograd formula")


@dataclass(frozen=True)
class Arguments:
    """A private copy of a call's arguments, by name."""

    values: dict[str, Any]
    positional: tuple[str, ...]
    differentiable: tuple[str, ...]  # besides the tensors that require a gradient

    @classmethod
    def of(cls, op: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        parameters: list[inspect.Parameter] = []
        with contextlib.suppress(ValueError):  # a built-in has no signature
            parameters += inspect.signature(op.forward if isinstance(op, nn.Module) else op).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][: len(args)]
        names += [f"args[{place}]" for place in range(len(names), len(args))]
        values = dict(**dict(zip(names, args, strict=True)), **kwargs)
        differentiable = next((entry.differentiable for entry in TABLE if entry.function is op), ())
        if isinstance(op, nn.Module) and type(op).__module__.startswith("tritonops."):
            differentiable = MODULE_INPUTS
        return cls(_copied(values), tuple(names), differentiable)

    def starting_with(self, op: Function, first: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """These arguments of `op`, by position and by name, with the `first` replaced."""
        replaced = Arguments.of(op, tuple(first), {}).positional
        args = [*first, *(self.values[name] for name in self.positional[len(first) :])]
        return args, {name: value for name, value in self.values.items() if name not in (*self.positional, *replaced)}


@dataclass(frozen=True)
class Run:
    """One implementation's results, on the CPU."""

    where: str  # what computed them, or why nothing did
    ran: bool = True
    outputs: Any = None
    gradients: dict[str, Tensor] = field(default_factory=dict)
    calls: list[tuple[Call, list[Tensor]]] = field(default_factory=list)  # of our operators, with their results
    changed: tuple[str, ...] = ()  # the arguments that it wrote to
    devices: tuple[torch.device, ...] = ()  # where it left its outputs
    is_the_users: bool = False  # of a reference: it calls no operator of ours

    @functools.cached_property
    def rows(self) -> dict[str, Tensor]:
        gradients = {f"gradient of {name}": gradient for name, gradient in self.gradients.items()}
        with tritonops.backend("reference"):  # so that a difference names a pixel, and a dense answer can agree
            outputs = map_tensors(tritonops.unpack_masks, self.outputs, tritonops.PackedMasks)
        return {name: tensor.detach().cpu() for name, tensor in named_tensors(outputs, "output")} | gradients


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors, arrays, numbers and bytes inside `value`, as tensors."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, int | float):
        yield name, torch.tensor(value, device="cpu")
    elif isinstance(value, np.ndarray | np.number | np.bool_) and value.dtype.kind in "biuf":
        yield name, torch.from_numpy(np.array(value))
    elif isinstance(value, bytes):
        yield name, torch.from_numpy(np.frombuffer(value, np.uint8).copy())
    elif is_dataclass(value):
        for part in fields(value):
            yield from named_tensors(getattr(value, part.name), f"{name}.{part.name}")
    elif hasattr(value, "_fields"):
        for key, item in value._asdict().items():
            yield from named_tensors(item, f"{name}.{key}")
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_tensors(item, f"{name}[{key!r}]")


def prepared(
    function: Function, arguments: Arguments, tracked: bool = True
) -> tuple[Function, dict[str, Tensor], dict[str, Any]]:
    """A call on fresh copies of the arguments; by name, its tensors that require a gradient; and the copies."""
    values = _copied(arguments.values)
    if tracked:
        values |= {name: map_tensors(leaf, values[name]) for name in arguments.differentiable if name in values}
    else:
        values = map_tensors(Tensor.detach, values)
    inputs = dict(pair for name, value in values.items() for pair in named_tensors(value, name))
    inputs |= dict(function.named_parameters()) if isinstance(function, nn.Module) else {}
    named = dict(values)
    call = functools.partial(function, *[named.pop(name) for name in arguments.positional], **named)
    return call, {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}, values


def tracked_outputs(outputs: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(outputs, "") if tensor.requires_grad]


@torch.inference_mode(False)
def as_it_is(function: Function, arguments: Arguments, where: str = "", tracked: bool = True) -> Run:
    call, inputs, values = prepared(function, arguments, tracked)
    with torch.enable_grad(), leaving_no_trace(function):
        outputs, gradients = call(), {}
        if inputs and (ends := tracked_outputs(outputs)):
            upstream = [seeded_upstream(tensor) for tensor in ends]
            with contextlib.suppress(NotImplementedError):  # a forward-only Function's or operator's
                found = torch.autograd.grad(ends, list(inputs.values()), upstream, allow_unused=True)
                gradients = {name: one for name, one in zip(inputs, found, strict=True) if one is not None}
    changed = tuple(name for name, value in values.items() if not _untouched(value, arguments.values[name]))
    devices = tuple(tensor.device for tensor in tensors_in(outputs))
    outputs, gradients = map_tensors(lambda tensor: tensor.detach().cpu(), (outputs, gradients))
    return Run(where, True, outputs, gradients, changed=changed, devices=devices)


def _untouched(after: Any, before: Any) -> bool:
    """By value, since a Triton kernel's stores don't count in a tensor's version."""
    found, given = ([t for t in tensors_in(value) if t.layout == torch.strided] for value in (after, before))
    return len(found) == len(given) and all(map(identical, found, given))


def identical(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def on_their_function(function: Function, arguments: Arguments) -> Run:
    """A user's, which may launch Triton kernels on CPU tensors, and may be forward-only."""
    with interpreted_on_the_cpu() as kernels:
        try:
            run = as_it_is(function, arguments)
        except RuntimeError as error:
            if not any(words in str(error) for words in FORWARD_ONLY):
                raise
            run = as_it_is(function, arguments, tracked=False)
    return replace(run, where=INTERPRETER) if kernels else run


@contextlib.contextmanager
def leaving_no_trace(function: Function) -> Iterator[None]:
    """So that every run draws the same random numbers, and finds a module's running statistics as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in function.buffers()] if isinstance(function, nn.Module) else []
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        try:
            yield
        finally:
            for buffer, before in buffers:
                buffer.detach().copy_(before)


def on_reference(op: Function, arguments: Arguments) -> Run:
    """`op` with our operators in NumPy. If it has none, it is a reference of the user's."""
    run = _answered_by(Call.on_reference, op, arguments)
    return replace(run, where="NumPy") if run.calls or _is_ours(op) else replace(run, is_the_users=True)


def _is_ours(op: Function) -> bool:
    return (getattr(op, "__module__", None) or "").startswith("tritonops.")


def on_kernel(op: Function, arguments: Arguments, runner: Runner | None) -> Run:
    if runner is None:
        return Run(NO_TRITON, ran=False)
    deterministic = torch.are_deterministic_algorithms_enabled()

    def launch(call: Call) -> Any:
        try:
            return runner.launch(call, deterministic)
        except Exception as error:
            raise _KernelError(f"{call.name} failed with {type(error).__name__}: {error}") from error

    try:
        return replace(_answered_by(launch, op, arguments), where=runner.description)
    except _KernelError as error:
        return Run(str(error), ran=False)


class _KernelError(Exception):
    pass


def torchvision_name(op: Function) -> str | None:
    """`op`'s, if it is ours and torchvision has that name too."""
    ours: Any = type(op) if isinstance(op, nn.Module) else op
    name = getattr(ours, "__name__", "")
    if getattr(tritonops, name, None) is not ours:
        return None
    try:
        pkgutil.resolve_name(f"torchvision.ops:{name}")
    except (ImportError, AttributeError, RuntimeError):  # the last: built for another torch
        return None
    return name


def torchvisions(name: str, module: Any) -> Function:
    """Its function of that name; or `module`, a copy of ours, turned into its class."""
    peer = pkgutil.resolve_name(f"torchvision.ops:{name}")
    if module is None:
        return peer
    module.__class__, module.map_levels = peer, None  # ours has the same attributes, but for this cache
    return module


def on_torchvision(op: Function, arguments: Arguments, device: torch.device) -> Run | None:
    """None if it has no such name. It runs in a worker: there it is unpatched, and free to crash on a bad RoI."""
    if not (name := torchvision_name(op)):
        return None
    module = copy.deepcopy(op).cpu() if isinstance(op, nn.Module) else None
    arguments = replace(arguments, values=moved(arguments.values, "cpu"))
    try:
        return shared_worker().call(_torchvision, name, module, arguments, device)
    except WorkerError as error:
        return Run(str(error).splitlines()[0], ran=False)
    except (pickle.PicklingError, AttributeError) as error:  # such as a module with a local function as a hook
        return Run(f"the call can't be sent to its process: {error}", ran=False)


def _torchvision(name: str, module: Any, arguments: Arguments, device: torch.device) -> Run:
    import torchvision

    peer = torchvisions(name, None if module is None else module.to(device))
    arguments = replace(arguments, values=moved(arguments.values, device))
    return as_it_is(peer, arguments, f"{torchvision.__version__} on {device}")


def _answered_by(answer: Callable[[Call], Any], op: Function, arguments: Arguments) -> Run:
    calls = []

    def intercept(operator: wrapper.Operator[..., Any], args: list[Any]) -> Any:
        call = Call.of(operator, args)
        before, result = call.copy(), answer(call)
        calls.append((before, moved(tensors_in(result), "cpu", copy=True)))  # the function may change it in place
        return result

    with wrapper.answered_by(intercept):
        return replace((as_it_is if _is_ours(op) else on_their_function)(op, arguments), calls=calls)


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    """Tensors that aren't dense are left for the operator to refuse."""
    return map_tensors(lambda t: moved(t, t.device, copy=True) if t.layout == torch.strided else t, values)

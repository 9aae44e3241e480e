"""The one wrapper: turns a declaration into a torch operator that runs either the kernel or the reference.

A declaration is a function that returns empty outputs of the right shapes, types and strides:

    @operator("nms.nms", "B N 4, B N")  # domain.family, and the shapes of its tensors
    def nms_padded(boxes: Tensor, ...) -> tuple[Tensor, Tensor]:
        return boxes.new_empty(...), boxes.new_empty(...)

Its signature is the schema and its body the fake implementation. The functions of that name (less leading
underscores) in `tritonops.kernels.nms.nms` and `tritonops_reference.nms.nms` take the same arguments and do the work.

A call takes one of two doors. An eager call on plain tensors goes straight to those functions. Whatever has to see an
operator (compilation, export, tracing, tensor subclasses, modes, `torch.func`) goes through `torch.library`, which
takes longer than most kernels. Callers pass the declared types of numbers, since only that door would convert them.

Autocast needs no rule: it leaves these operators' inputs alone, and each widens what it loads.
"""

import contextlib
import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Literal, NoReturn, ParamSpec, TypeVar

import torch
from torch.compiler import is_compiling

from tritonops._core import bridge, eager, routing, transforms
from tritonops._core.checks import check_one_device
from tritonops._core.torch_private import hidden_from_dynamo, is_profiling, profiled_as

P = ParamSpec("P")
R = TypeVar("R")
Kind = Literal["", "backward", "roi", "nms", "mesh"]
Interceptor = Callable[["Operator[..., Any]", list[Any]], Any]

OPERATORS: dict[str, "Operator[..., Any]"] = {}
# The last of these gets the calls that are bound for a kernel. Not per thread: a GPU's backward pass has its own.
interceptors: list[Interceptor] = []
_private_backends: dict[str, Interceptor] = {}


class _Library(torch.library.Library):
    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        """Guards the kernel that `torch.library.register_autograd` makes."""
        if dispatch_key == "Autograd":
            operator = OPERATORS[op_name.partition(".")[0]]
            fn, operator.guarded = transforms.guarded(operator, fn), True
        super().impl(op_name, fn, dispatch_key, **options)


_library = _Library("tritonops", "DEF")


class Operator(Generic[P, R]):
    """`torch.ops.tritonops.<name>`. It takes the backend as a last argument, so that a traced graph records it."""

    def __init__(
        self,
        family: str,
        shapes: str,
        kind: Kind,
        syncs: bool,
        onnx: Callable[..., Any] | None,
        declaration: Callable[P, R],
    ) -> None:
        self.shapes, self.kind, self.onnx = shapes, kind, onnx
        self.family, self.name = family, declaration.__name__.lstrip("_")
        self.declaration: Callable[..., R] = declaration
        self.parameters = tuple(inspect.signature(declaration).parameters)
        arguments, returns = torch.library.infer_schema(declaration, mutates_args=()).split(") -> ")
        schema = f"{arguments}, str backend) -> {returns}"
        self._backward: Callable[..., tuple[Any, ...]] = self._refuse_gradient
        self._setup_context: Callable[..., None] = lambda *_: None
        self.guarded = False
        OPERATORS[self.name] = self
        # A tag belongs to an overload, and the reference route waits for the device in any operator.
        self.overload = self._define("default", schema, syncs)
        self.host_overload = self._define("on_host", schema, True)
        self.types = tuple(argument.split()[0] for argument in arguments.removeprefix("(").split(", "))
        self.list_places = tuple(place for place, kind in enumerate(self.types) if kind == "Tensor[]")
        self._starts_with_list = 0 in self.list_places
        self._tensors_in = eager.tensor_picker(self.types)
        self.returns_list = returns == "Tensor[]"
        self._apply = eager.differentiable_call(self, self._backward, self._setup_context)
        self.differentiable = False
        self._launchers: dict[torch.device, Callable[..., R]] = {}

    def _define(self, variant: str, schema: str, syncs: bool) -> Any:
        name = self.name if variant == "default" else f"{self.name}.{variant}"
        _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag] + [torch.Tag.cudagraph_unsafe] * syncs)
        overload = getattr(getattr(torch.ops.tritonops, self.name), variant)
        run = hidden_from_dynamo(lambda *args: self.run(args[:-1], args[-1], device_of(args)))
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_autograd(
            overload,
            lambda ctx, *grads: self._backward(ctx, *grads),
            setup_context=lambda ctx, inputs, output: self._setup_context(ctx, inputs, output),
            lib=_library,
        )
        torch.library.register_fake(overload, lambda *args: self.declaration(*args[:-1]), lib=_library)
        torch.library.register_vmap(overload, transforms.one_at_a_time(self.name, overload), lib=_library)
        return overload

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not is_compiling() and eager.nothing_watches():
            tensors = self._tensors_in(args)
            device, needs_gradient = tensors[0].device, False
            for tensor in tensors:
                if tensor is not None:
                    if not eager.is_plain(tensor) or tensor.device != device:
                        break
                    needs_gradient |= tensor.requires_grad
            else:
                if needs_gradient and torch.is_grad_enabled():
                    return self._apply(*args)
                if is_profiling():
                    with profiled_as(f"tritonops::{self.name}"):
                        return self.run(args, routing.choice.name, device)
                return self.run(args, routing.choice.name, device)
        check_one_device(self.parameters, args)
        transforms.refuse_tracing(self.name)
        if not self.guarded:
            transforms.refuse_derivatives(self, args)
        if transforms.exports_to_onnx():
            if self.onnx is None:
                raise NotImplementedError(f"tritonops' {self.name} has no ONNX form")
            return self.onnx(*args)
        backend = routing.choice.name
        return (self.overload if backend in ("auto", "triton") else self.host_overload)(*args, backend, **kwargs)

    def register_autograd(self, backward: Callable[..., Sequence[Any]], setup_context: Callable[..., None]) -> None:
        """As in `torch.library`, but `backward` takes forward's route and may leave out trailing `None`s."""

        def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.backend = inputs[-1]
            setup_context(ctx, inputs[:-1], output)

        def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            if grads[0] is None and len(grads) == 1:
                return (None,) * (len(self.parameters) + 1)
            choice = routing.choice  # set by hand, because a context manager costs microseconds
            previous, choice.name = choice.name, ctx.backend
            try:
                results = tuple(backward(ctx, *grads))
            finally:
                choice.name = previous
            return results + (None,) * (len(self.parameters) + 1 - len(results))

        self.differentiable = True
        self._backward, self._setup_context = differentiate, setup
        self._apply = eager.differentiable_call(self, differentiate, setup_context)

    def _refuse_gradient(self, _ctx: Any, *_grads: Any) -> NoReturn:
        if self.kind == "backward":
            raise NotImplementedError(f"tritonops has no second derivative of {self.name.removesuffix('_backward')}")
        raise NotImplementedError(f"tritonops has no gradient of {self.name}")

    def run(self, args: Sequence[Any], backend: str, device: torch.device) -> R:
        """Where both doors lead."""
        if routing.uses_kernel(backend, device):
            return interceptors[-1](self, _with_lists(args)) if interceptors else self.on_kernel(args)
        return _private_backends.get(backend, Operator.on_reference)(self, _with_lists(args))

    def on_reference(self, args: Sequence[Any]) -> R:
        result = _load("tritonops_reference", self.family, self.name)(*map(bridge.to_numpy, args))
        return bridge.from_numpy(result, self.declaration(*args))

    def on_kernel(self, args: Sequence[Any]) -> R:
        device = (args[0][0] if self._starts_with_list else args[0]).device
        return (self._launchers.get(device) or self._find_launcher(device))(*args)

    def _find_launcher(self, device: torch.device) -> Callable[..., R]:
        require_triton(device.type)
        _require_float64(device)
        launch, index = _load("tritonops.kernels", self.family, self.name), device.index

        def on_its_device(*args: Any) -> R:
            if torch.accelerator.current_device_index() == index:
                return launch(*args)
            with torch.accelerator.device_index(index):  # Triton launches on the current device
                return launch(*args)

        self._launchers[device] = on_its_device if device.type in routing.GPU_TYPES else launch
        return self._launchers[device]


def operator(
    family: str, shapes: str, *, kind: Kind = "", syncs: bool = False, onnx: Callable[..., Any] | None = None
) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """Declares an operator. Its first parameter is a tensor or a non-empty list of them; calls are positional.

    Args:
        family: `domain.family`, where its launcher and its reference are.
        shapes: those of its tensor parameters, in order and between commas. A letter is one size wherever it stands,
            `_` is any size, a leading `*` is the same dimensions wherever it stands, and a leading `...` is any.
        kind: `"backward"` if it takes an upstream gradient first; `"roi"` if it takes maps and then RoIs; `"nms"` if it
            keeps boxes greedily; `"mesh"` if it returns vertices and faces.
        syncs: its launcher waits for the device, which keeps it out of CUDA graphs.
        onnx: takes the same arguments, and stands for it in `torch.onnx.export`.
    """
    return functools.partial(Operator, family, shapes, kind, syncs, onnx)


def _with_lists(args: Sequence[Any]) -> list[Any]:
    """As `torch.library` delivers them. A launcher takes any sequence, but these may be saved or compared."""
    return [list(arg) if isinstance(arg, tuple) else arg for arg in args]


def device_of(args: Sequence[Any]) -> torch.device:
    return (args[0][0] if isinstance(args[0], list) else args[0]).device


@contextlib.contextmanager
def intercepted(interceptor: Interceptor) -> Iterator[None]:
    """Inside, `interceptor(operator, args)` answers in the kernels' place, in eager and compiled code alike."""
    interceptors.append(interceptor)
    try:
        yield
    finally:
        interceptors.remove(interceptor)


@contextlib.contextmanager
def answered_by(interceptor: Interceptor) -> Iterator[None]:
    """Makes `interceptor` this thread's backend, and so also that of the backward passes of its calls."""
    name, previous = f"private-{threading.get_ident()}-{len(_private_backends)}", routing.choice.name
    _private_backends[name], routing.choice.name = interceptor, name
    try:
        yield
    finally:
        del _private_backends[name]
        routing.choice.name = previous


def unknown_size() -> Any:
    """For declarations: a length that depends on the data. It may be 0 or 1."""
    try:
        context = torch.library.get_ctx()
    except RuntimeError:
        context = None
    # Outside tracing only the reference route asks, and it takes the length from its result.
    return context.new_dynamic_size() if context else 0


@functools.cache
def _load(package: str, family: str, name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(f"{package}.{family}"), name)


def _require_float64(device: torch.device) -> None:
    """Thresholds reach the kernels in float64, whatever the tensors' type. Only some of Intel's GPUs lack it."""
    if device.type == "xpu" and not (properties := torch.xpu.get_device_properties(device)).has_fp64:
        raise RuntimeError(
            f"tritonops' kernels need float64 arithmetic, which {device} ({properties.name}) lacks. "
            "Compute in NumPy with TRITONOPS_BACKEND=reference or tritonops.backend('reference')"
        )


@functools.cache
def require_triton(device_type: str) -> None:
    try:
        import triton
    except ImportError as error:
        raise RuntimeError(
            "tritonops' kernels need the triton package (on Windows, triton-windows). Install it, "
            "or compute in NumPy with TRITONOPS_BACKEND=reference or tritonops.backend('reference')"
        ) from error
    # Triton's own library functions are built for the mode in force when it was imported.
    interprets = not isinstance(triton.language.cdiv, triton.JITFunction)
    if interprets != triton.knobs.runtime.interpret:
        raise RuntimeError("set TRITON_INTERPRET before triton is imported, which importing torchvision can do")
    if interprets or device_type in routing.GPU_TYPES:
        return
    try:
        driven = triton.runtime.driver.active.get_active_torch_device().type
    except RuntimeError:  # no driver at all
        driven = None
    if driven != device_type:
        raise RuntimeError(
            f"backend 'triton' can't run {device_type} tensors here. Move them to a GPU, set TRITON_INTERPRET=1 "
            "before triton is imported, or use backend 'auto'"
        )

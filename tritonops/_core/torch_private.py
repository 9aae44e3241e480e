"""Every private name of torch's that tritonops uses, each beside a slower way to the same result.

A release may drop or change any of them. `NAMES` lists those that are looked up at import, and `missing` those of them
that this torch lacks.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

NAMES: list[str] = []
missing: list[str] = []


def _private(name: str, otherwise: Any, works: Callable[[Any], object] = lambda found: True) -> Any:
    """What `module:attribute` names, if that exists and `works` neither raises nor says no."""
    NAMES.append(name)
    with contextlib.suppress(Exception):
        found = pkgutil.resolve_name(name)
        if works(found):
            return found
    missing.append(name)
    return otherwise


def _question(name: str, otherwise: Callable[[], bool]) -> Callable[[], Any]:
    return _private(name, otherwise, lambda ask: isinstance(ask(), int | None) or callable(ask()))


def _perhaps() -> bool:
    """Sends every call through `torch.library`, which is right whatever watches."""
    return True


class _Bare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        return args


def _refuses_bare_functions() -> bool:
    """`torch.func` takes no autograd function that lacks `setup_context`."""
    try:
        _Bare.apply()
    except RuntimeError:
        return True
    return False


def _makes_duals() -> bool:
    try:
        forward_ad.make_dual(_NOTHING, _NOTHING)
    except RuntimeError:
        return False
    return True


_NOTHING = torch.zeros(0, device="cpu")
in_dispatch_mode = _question("torch._C:_len_torch_dispatch_stack", _perhaps)
# True between two compiled graphs too, where Dynamo would trace the launchers.
dynamo_watches = _question("torch._C._dynamo.eval_frame:get_eval_frame_callback", _perhaps)
in_torch_func = _question("torch._C:_are_functorch_transforms_active", _refuses_bare_functions)
in_jit_trace = _question("torch._C:_is_tracing", getattr(getattr(torch, "jit", None), "is_tracing", bool))
in_forward_mode: Callable[[], bool] = (
    (lambda: forward_ad._current_level >= 0)
    if _private("torch.autograd.forward_ad:_current_level", None, lambda level: isinstance(level, int)) is not None
    else _makes_duals
)
is_profiling = _question("torch._C._autograd:_profiler_enabled", _perhaps)
_fx_traces = _question("torch.fx._symbolic_trace:is_fx_symbolic_tracing", _perhaps)


_tracer = _private("torch._C:_get_tracing_state", None, callable)
_set_tracer = _private("torch._C:_set_tracing_state", None, callable)


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    """Hides what runs inside from `torch.jit.trace`. Where it can't, our operators refuse the trace."""
    if not (_tracer and _set_tracer):  # a trace whose state isn't put back crashes the process
        yield
        return
    tracer = _tracer()
    _set_tracer(None)
    try:
        yield
    finally:
        _set_tracer(tracer)


def in_fx_trace(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `torch.fx` is tracing a call with these arguments."""
    if _fx_traces is not _perhaps:
        return _fx_traces()
    leaves: list[Any] = []
    torch.fx.node.map_aggregate((args, kwargs), leaves.append)
    return any(isinstance(leaf, torch.fx.Proxy) for leaf in leaves)


def _can_enter(make: Callable[[], Any]) -> bool:
    with make():
        return True


profiled_as = _private(
    "torch._C._profiler:_RecordFunctionFast",
    torch.profiler.record_function,
    lambda found: _can_enter(lambda: found("tritonops")),
)
# The public one imports Dynamo at once, which takes a second.
hidden_from_dynamo = _private("torch:_disable_dynamo", torch.compiler.disable, lambda found: callable(found(len)))


def _assert_now(holds: Any, message: str = "two sizes differ") -> None:
    if not holds:
        raise RuntimeError(message)


# The first takes a tensor and doesn't wait for it. Neither makes a compiled graph specific to the answer.
assert_later: Callable[[Tensor, str], None] = _private("torch:_assert_async", _assert_now)
assert_of_sizes: Callable[[Any], None] = _private("torch:_check", _assert_now, callable)  # a call would import SymPy

_base = _private("torch._C:_FunctionBase", None, lambda base: vars(base)["apply"].__get__(None, _Bare)(3) == (3,))
_node_of = _private("torch.autograd:Function._backward_cls", None, lambda node: callable(node.apply))


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, for calls that no transform sees. It skips what torch looks up anew in every pass."""
    if _node_of:
        function._backward_cls.apply = function.backward
    return vars(_base)["apply"].__get__(None, function) if _base else function.apply


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it may do more than its `forward`."""
    return bool(getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True))


@contextlib.contextmanager
def keeping_compiled_graphs() -> Iterator[None]:
    """`torch.compile` would let a backward pass overwrite what forward saved, and then refuse to repeat it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):
            stack.enter_context(pkgutil.resolve_name("torch._functorch.config:patch")(donated_buffer=False))
        yield

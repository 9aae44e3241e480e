"""A seam on code that we haven't read. It must pass its probes, and then keep agreeing on the user's own calls."""

import contextlib
import copy
import functools
import inspect
import itertools
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from tritonops._core.routing import backend
from tritonops._core.tensors import map_tensors, tensors_in
from tritonops.patches._engine.agreement import TOLERANCE, agree, shaken, tolerance_for
from tritonops.patches._engine.parts import Arguments, Function, Part, Refusal, Rule, Seam

PERIOD = 128  # calls 1, 2, 4 and so on are checked, up to this, and then its multiples
LONG_LIVED = 16  # an object with this many calls is also checked on a count of its own
SHAKES = 2  # so that a new near-tie in a shaken copy is no verdict

_turned_off: dict[tuple[Any, Function], str] = {}  # for the process, whatever is patched again


class _Checking(threading.local):
    def __init__(self) -> None:
        self.runs_original = False  # then the other parts that it calls are the library's too


checking = _Checking()


class Trial:
    """`changes` says, for messages, how the code differs from what we know."""

    def __init__(self, name: str, part: Part, seam: Seam, owner: Any, original: Function, changes: str) -> None:
        self.name, self.part, self.seam, self.changes = name, part, seam, changes
        self.owner, self.original = owner, original
        self.signature = inspect.signature(original)
        self.rule: Rule | None = None
        self._failure: str | None = None
        self._understood: set[str] = set()
        self._calls, self._unchecked = itertools.count(1), 0
        self._calls_of: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()
        self._has_named_arguments = False

    @property
    def objection(self) -> str | None:
        return self._failure or _turned_off.get((self.owner, self.original))

    def probe(self) -> None:
        """Settles on a rule or an objection. It may import, so the engine's lock mustn't be held."""
        if self.rule or self.objection:
            return
        try:
            with _on_our_own():
                self.rule = next(self.matching_rules(), None)
            reason = "its results on our probes are those of no release that we know"
        except Exception as error:  # unread code may raise anything
            reason = f"our probes can't use it ({type(error).__name__}: {error})"
        if not self.rule:
            self._failure = f"{self.changes}, and {reason}"

    def matching_rules(self) -> Iterator[Rule]:
        self._understood = {name for case in self.seam.probes(self.owner) for name in case}
        self._refuse_memory()
        expected = [self._outcome(self._original_by_name, case) for case in self._cases()]
        for rule in Rule(self.part.replacement, self.part.applies), *self.seam.earlier:
            with contextlib.suppress(AttributeError):  # a rule may need a setting that this release lacks
                verdicts = [
                    agree(self._outcome(functools.partial(self._ours, rule), case), outcome)
                    for case, outcome in zip(self._cases(), expected, strict=True)
                    if _applies(rule, case)
                ]
                if verdicts and all(verdicts):
                    yield rule

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """The result, and whether it is also ours."""
        if not (self.rule or self.objection):
            self.probe()
            if self.objection:
                warnings.warn(f"tritonops left {self.name} alone: {self.objection}", stacklevel=4)
        if self.objection or not self.rule:
            raise Refusal
        try:
            arguments, ignored = self._named(args, kwargs)
            if not _applies(self.rule, arguments) or _cannot_be_checked(arguments):
                raise Refusal
            if ignored:
                has_warned, self._has_named_arguments = self._has_named_arguments, True
                raise Refusal("" if has_warned else f"it uses {' and '.join(ignored)}, which we would ignore")
            if not self._is_due(arguments.get("self")):
                result = self._ours(self.rule, **arguments)
                self._unchecked += 1
                return result, True
            with torch.no_grad():
                ours = self._ours(self.rule, **arguments)
                untouched = self.seam.changing(arguments, torch.clone)  # some originals write to their inputs
        except Refusal:
            raise
        except Exception as error:  # such as an attribute that this release has renamed
            raise Refusal(str(error)) from None
        return self._checked(self.rule, ours, untouched, functools.partial(self.original, *args, **kwargs))

    def _is_due(self, thing: Any) -> bool:
        """Two heads that take turns would otherwise leave every check to the second."""
        own = 0 if thing is None else next(self._calls_of.setdefault(thing, itertools.count(1)))
        return _is_checked(next(self._calls)) or (own >= LONG_LIVED and _is_checked(own))

    def _checked(self, rule: Rule, ours: Any, arguments: Arguments, original: Function) -> tuple[Any, bool]:
        try:
            with _running_original():
                theirs = original()
        except Exception as error:
            self._turn_off(f"raised {type(error).__name__} where we gave a result")
            raise
        agreed = False
        with contextlib.suppress(Exception), torch.no_grad():  # what can't be compared doesn't agree
            agreed = self._agree(ours, theirs, tolerance_for(arguments)) or self._agree_when_shaken(rule, arguments)
        if not agreed:
            self._turn_off("gave another result than ours")
        self._unchecked = 0
        return theirs, agreed

    def _agree(self, ours: Any, theirs: Any, tolerance: float = TOLERANCE) -> bool:
        return agree(self.seam.determined(ours), self.seam.determined(theirs), tolerance, self.seam.strays)

    def _agree_when_shaken(self, rule: Rule, arguments: Arguments) -> bool:
        """A difference that comes from ties or rounding is gone in float64, once the values have moved a little."""
        seeds, arguments = itertools.count(), self.seam.untied(arguments)
        for _ in range(SHAKES):
            moved = self.seam.changing(arguments, lambda tensor: shaken(next(seeds), tensor))
            if self._agree(self._ours(rule, **moved), self._original_by_name(**moved)):
                return True
        return False

    def _turn_off(self, what: str) -> None:
        calls = f"{self._unchecked} call{'s' * (self._unchecked != 1)}"
        reason = f"{self.changes}, and it {what}, after {calls} that we had served since the last check"
        if _turned_off.setdefault((self.owner, self.original), reason) is reason:
            warnings.warn(f"tritonops leaves {self.name} alone from now on: {reason}", stacklevel=6)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, list[str]]:
        """The arguments that we take, with the original's defaults, and the names of the others that are in use."""
        bound, parameters = self.signature.bind(*args, **kwargs), self.signature.parameters
        ignored = [
            key
            for name, value in bound.arguments.items()
            if name not in self._understood and not _is_default(value, parameters[name].default)
            for key in (value if parameters[name].kind is inspect.Parameter.VAR_KEYWORD else [name])
        ]
        bound.apply_defaults()
        return {name: value for name, value in bound.arguments.items() if name in self._understood}, ignored

    def _cases(self) -> Iterator[Arguments]:
        """As a caller of this release would pass them."""
        return (self._named((), self._its_own(case))[0] for case in self.seam.probes(self.owner))

    def _its_own(self, arguments: Arguments) -> Arguments:
        return {name: value for name, value in arguments.items() if name in self.signature.parameters}

    def _ours(self, rule: Rule, /, **arguments: Any) -> Any:
        return rule.replacement(*[self._original_by_name] * self.part.takes_original, **arguments)

    def _original_by_name(self, /, **arguments: Any) -> Any:
        with _running_original():
            return self.original(**self._its_own(arguments))

    def _outcome(self, function: Function, case: Arguments) -> tuple[Any, ...]:
        """What is determined of the result, its types, and its gradients."""
        result = self.seam.determined(function(**case))
        leaves = [tensor for tensor in tensors_in(case) if tensor.requires_grad]
        rng = torch.Generator().manual_seed(0)
        terms = [(t * torch.rand(t.shape, generator=rng)).sum() for t in tensors_in(result) if t.requires_grad]
        slopes = torch.autograd.grad(terms, leaves, allow_unused=True, materialize_grads=True) if terms else ()
        return result, [tensor.dtype for tensor in tensors_in(result)], slopes

    def _refuse_memory(self) -> None:
        """What a call leaves on its object, for itself or for others, would be missing after those that we serve."""
        case = next(self._cases())
        if "self" in case:
            before = _state(case["self"])
            self._original_by_name(**case)
            changed = {name for name, value in _state(case["self"]).items() if before.get(name, ...) != value}
            if changed := changed - {*self.seam.scratch}:
                raise RuntimeError(f"a call changes its object's {' and '.join(sorted(changed))}")


def _is_checked(number: int) -> bool:
    return number % PERIOD == 0 or (number < PERIOD and number & (number - 1) == 0)


def _state(thing: Any) -> dict[str, Any]:
    """Its attributes, as values that later changes don't reach."""
    held = {
        name: copy.copy(value) if isinstance(value, list | dict | set) else value for name, value in vars(thing).items()
    }
    return map_tensors(torch.Tensor.tolist, held)


def _applies(rule: Rule, arguments: Arguments) -> bool:
    return rule.applies is None or rule.applies(**arguments)


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, list | tuple) and isinstance(default, list | tuple):
        return not value and not default
    return value is default or (isinstance(value, int | float | str) and value == default)


def _cannot_be_checked(arguments: Arguments) -> bool:
    """A CUDA graph replays without us. A checkpoint's second run must save what its first did, checked or not."""
    if any(tensor.untyped_storage().device.type == "meta" for tensor in tensors_in(arguments)):  # fake ones too
        return True
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(arguments))):
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # which refuses if some are in force
            return False
    except RuntimeError:
        return True


@contextlib.contextmanager
def _running_original() -> Iterator[None]:
    before, checking.runs_original = checking.runs_original, True
    try:
        yield
    finally:
        checking.runs_original = before


@contextlib.contextmanager
def _on_our_own() -> Iterator[None]:
    """Probes may run in the middle of a user's step, whose modes and random numbers have no part in them."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
        backend("reference"),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield

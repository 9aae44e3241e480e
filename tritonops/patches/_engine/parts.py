"""How a library's patch is declared."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tritonops._core.tensors import map_tensors

Function = Callable[..., Any]
Arguments = dict[str, Any]
Change = Callable[[Tensor], Tensor]


class Refusal(Exception):
    """A replacement raises it to leave a call to the original. The message, if any, is worth a warning."""


class Rule(NamedTuple):
    """One way in which releases have done a seam's job. The fields mean what they do in `Part`."""

    replacement: Function
    applies: Callable[..., bool] | None = None


def changing_all(arguments: Arguments, change: Change) -> Arguments:
    return map_tensors(lambda tensor: change(tensor) if tensor.is_floating_point() else tensor, arguments)


@dataclass(frozen=True)
class Seam:
    """How a part earns its place on code that we haven't read. Its replacement then gets all arguments by name.

    Attributes:
        probes: takes the class or module that has the part, and yields seeded calls on the CPU, free of ties. Between
            them they use each argument that we serve, and tell all rules apart. Gradients are compared where a tensor
            asks for one.
        earlier: the rules of other releases, which are tried in turn if the part's own replacement doesn't agree.
        determined: from a result, nested tensors that don't depend on a choice among zeros or other padding.
        changing: gives the arguments after a change to each tensor of measured values, as opposed to labels.
        untied: gives arguments without the ties that remain when those values move a little.
        strays: the share of a mask's pixels that may differ in a user's call, if the original can't run in float64.
        scratch: the attributes that the original may set on its object, since nothing reads them after the call.
    """

    probes: Callable[[Any], Iterator[Arguments]]
    earlier: tuple[Rule, ...] = ()
    _: KW_ONLY
    determined: Function = lambda result: result
    changing: Callable[[Arguments, Change], Arguments] = changing_all
    untied: Callable[[Arguments], Arguments] = lambda arguments: arguments
    strays: float = 0.0
    scratch: tuple[str, ...] = ()


@dataclass(frozen=True)
class Part:
    """One thing that is replaced. Names are relative to the library's package, unless they start with a companion.

    Attributes:
        kind: its short name, one of the library's `kinds`. A repair has none, and is neither chosen nor counted.
        name: `module.function` or `module.Class.method`, which may be a static, class or inherited method. An autograd
            function's `apply` is replaced in its class and under this name, but not in a subclass.
        replacement: takes the same arguments. It doesn't inherit the original's decorators.
        covers: the other code whose job the replacement does. If a user replaces some of that, at any time, or
            overrides it in the object whose method `name` is, the original runs. A seam also covers the library's
            functions that any of these call by a global name.
        includes: the other kinds whose job it does, so that skipping one of them skips it.
        seam: without one it is a rewrite, and needs known fingerprints for `name` and `covers`.
        applies: takes the call's arguments, and says whether the replacement is right for them.
        occasional: `applies` only says whether the call has a job for us, so a no isn't counted as stepping aside.
        slower_on_cpu: takes the call's arguments, and says whether the original is quicker than the reference.
        like: in place of fingerprints, for a documented function: one whose first parameters and defaults it must have.
        wraps: in place of fingerprints: the replacement only surrounds the original, and so suits any version.
        takes_original: the replacement gets the original before the call's arguments.
        retries: after a `TypeError` or `ValueError` the original gets the call. Turn it off where the replacement may
            by then have drawn random numbers or run a user's module.
        held_as: `module.Class.attribute`s in which objects keep the function. It's then replaced only where they read
            it from there, so objects of any age use ours and pickle as before.
        spares: modules in which the function keeps its name, because pickles look for it there.
        sole: the original can't run here, so the replacement gets every call, whatever transforms it.
        optional: some supported versions lack it, which is worth no warning.
    """

    kind: str | None
    name: str
    replacement: Function
    _: KW_ONLY
    covers: tuple[str, ...] = ()
    includes: tuple[str, ...] = ()
    seam: Seam | None = None
    applies: Callable[..., bool] | None = None
    occasional: bool = False
    slower_on_cpu: Callable[..., bool] | None = None
    like: Function | None = None
    wraps: bool = False
    takes_original: bool = False
    retries: bool = True
    held_as: tuple[str, ...] = ()
    spares: tuple[str, ...] = ()
    sole: bool = False
    optional: bool = False


def always(*_args: Any, **_kwargs: Any) -> bool:
    return True


def within(owner: str, names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names.split())

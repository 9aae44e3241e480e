"""Whether the installed library's code is what a replacement was written for, or may be tried."""

import inspect
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tritonops.patches._engine.fingerprint import fingerprint, known_in, known_releases
from tritonops.patches._engine.guard import unpatched
from tritonops.patches._engine.parts import Function, Part
from tritonops.patches._engine.places import Place, autograd_function_of, places_of
from tritonops.patches._engine.trial import Trial
from tritonops.patches._libraries import Library

_BUILT_ON = {"torch", "numpy", "scipy", *sys.stdlib_module_names}
LACKING = "this version lacks it"


@dataclass
class Verdict:
    """What became of one part. A seam on unread code has a `trial`, which may still object."""

    part: Part
    places: dict[str, Place]
    covered: list[Place] = field(default_factory=list)
    unread: list[Place] = field(default_factory=list)  # guarded like `covered`, but without fingerprints
    refusal: str | None = None
    trial: Trial | None = None

    @property
    def objection(self) -> str | None:
        return self.trial.objection if self.trial else self.refusal

    @property
    def is_surprise(self) -> bool:
        """Whether a user should hear of the objection."""
        return bool(self.objection) and not (self.part.optional and self.objection == LACKING)


def judge(library: Library, part: Part) -> Verdict:
    places, errors = places_of(library, part)
    verdict = Verdict(part, places)
    if error := errors.get(part.name):
        is_missing = f".{getattr(error, 'name', None)}." in f".{library.full(part.name)}."
        verdict.refusal = LACKING if is_missing else f"it can't be imported ({type(error).__name__}: {error})"
        return verdict
    try:
        verdict.refusal = _refusal(library, verdict)
    except Exception:  # in another version, the name may stand for anything
        verdict.refusal = "its source code can't be found"
    return verdict


def _refusal(library: Library, verdict: Verdict) -> str | None:
    part, places = verdict.part, verdict.places
    if any(name not in places for name in part.held_as):
        return LACKING
    place = places[part.name]
    if part.wraps:
        return None
    if part.like:
        theirs = _parameters(place.get())
        return None if theirs == _parameters(part.like)[: len(theirs)] else "its arguments differ"

    verdict.covered = [places[name] for name in part.covers if name in places]
    if part.seam:
        verdict.covered += _called_by(library, [place, *verdict.covered])
    functions = functions_of(verdict)
    if any(_is_anothers(library, wrapper) for function in functions.values() for wrapper in _chain(function)[:-1]):
        return "other code has wrapped it"
    known = known_in(library.package)["functions"]
    changed = [at for at, code in functions.items() if digest(library, code) not in known.get(at.full_name, ())]
    names = [*(at.short_name for at in changed), *(_short(name) for name in part.covers if name not in places)]
    if not names:
        return None
    if foreign := [at.short_name for at in changed if _is_put_in(library, inspect.unwrap(functions[at]))]:
        return f"other code has replaced {foreign[0]}"
    changes = f"{_listed(names)} from {known_releases(library)}"
    if not part.seam:
        return changes
    verdict.unread = _methods(library, place)
    verdict.trial = Trial(library.full(part.name), part, part.seam, place.owner, unpatched(place.get()), changes)
    return None


def functions_of(verdict: Verdict) -> dict[Place, Any]:
    """Those that need a fingerprint."""
    return {place: unpatched(place.get()) for place in (verdict.places[verdict.part.name], *verdict.covered)}


def digest(library: Library, function: Any) -> str:
    """Of the function, and of the wrappers that the library has put around it."""
    *wrappers, inner = _chain(getattr(function, "__func__", function))
    own = [wrapper for wrapper in wrappers if _home_of(wrapper) in _packages(library)]
    return "+".join(fingerprint(code) if inspect.isfunction(code) else "compiled" for code in (*own, inner))


def _short(name: str) -> str:
    *_, owner, key = name.split(".")
    return f"{owner}.{key}" if owner[0].isupper() else key


def _listed(names: list[str], most: int = 4) -> str:
    names = [*dict.fromkeys(names)]
    *others, last = [*names[:most], f"{len(names) - most} more"] if len(names) > most + 1 else names
    return f"{', '.join(others)} and {last} differ" if others else f"{last} differs"


def _called_by(library: Library, places: list[Place]) -> list[Place]:
    """The functions that these reach by global names, directly or not: the library's, and any that a user put there."""
    reached = list(places)
    for place in reached:
        function = inspect.unwrap(place.get())
        if _package_of(function) not in _packages(library):
            continue
        module = sys.modules[function.__module__]
        for name in _names_in(function.__code__):
            if _may_change(vars(module).get(name)) and Place(module, name) not in reached:
                reached.append(Place(module, name))
    return reached[len(places) :]


def _may_change(value: Any) -> bool:
    is_foundation = inspect.isroutine(value) and _package_of(value) in _BUILT_ON
    return callable(value) and not (inspect.isclass(value) or is_foundation)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _methods(library: Library, place: Place) -> list[Place]:
    """Unread code may call any of its class's methods, so a subclass mustn't override one."""
    bases = [base for base in getattr(place.owner, "__mro__", ()) if _package_of(base) in _packages(library)]
    names = {name for base in bases for name in vars(base) if inspect.isroutine(getattr(base, name, None))}
    return [Place(place.owner, name) for name in sorted(names - {place.key, "__init__"})]


def _parameters(function: Function) -> list[tuple[str, Any]]:
    kind = autograd_function_of(function)
    parameters = list(inspect.signature(kind.forward if kind else function).parameters.values())
    return [(parameter.name, parameter.default) for parameter in parameters[1 if kind else 0 :]]


def _chain(function: Any) -> list[Any]:
    """From the outermost wrapper to what it wraps."""
    return [function, *(_chain(function.__wrapped__) if hasattr(function, "__wrapped__") else ())]


def _is_anothers(library: Library, function: Any) -> bool:
    """A wrapper made with `functools.wraps` shows the source of what it wraps, but keeps its own globals."""
    return _home_of(function) not in {"torch", *_packages(library)}


def _is_put_in(library: Library, function: Any) -> bool:
    return not inspect.isroutine(function) or _is_anothers(library, function)


def _home_of(function: Any) -> str:
    return function.__globals__.get("__name__", "").partition(".")[0] if inspect.isfunction(function) else "torch"


def _package_of(thing: Any) -> str:
    return (getattr(thing, "__module__", None) or "").partition(".")[0]


def _packages(library: Library) -> set[str]:
    return {library.name, *library.companions}

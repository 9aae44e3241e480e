"""Noticing that a user has changed the code that a replacement stands for."""

import types
import weakref
from collections.abc import Iterable
from typing import Any

from tritonops.patches._engine.places import Place

stand_ins: weakref.WeakSet[Any] = weakref.WeakSet()


def is_stock(thing: Any, kind: type, *methods: str) -> bool:
    """Whether `thing` is a `kind` in which neither a subclass nor an attribute overrides any of `methods`."""
    return isinstance(thing, kind) and all(
        name not in thing.__dict__ and _function(getattr(type(thing), name)) is _function(getattr(kind, name))
        for name in methods
    )


def _function(method: Any) -> Any:
    """A class method is bound anew at each look-up."""
    return method.__func__ if isinstance(method, types.MethodType) else method


def unpatched(function: Any) -> Any:
    """The original, if this is a stand-in of ours."""
    is_ours = isinstance(function, types.FunctionType) and function in stand_ins
    return function.__wrapped__ if is_ours else function


class Guard:
    """Holds while it is armed and the code that a replacement stands for is what it was."""

    def __init__(self, owner: Any, covered: Iterable[Place]) -> None:
        self.armed = True
        self.covered = [(place, _function(place.get())) for place in covered]
        bases = getattr(owner, "__mro__", ())
        self.methods = [(owner, place.key) for place, _ in self.covered if place.owner in bases]

    def accept_stand_ins(self) -> None:
        """One part may cover another, whose coming and going is no change."""
        for index, (place, before) in enumerate(self.covered):
            now = _function(getattr(*place, None))
            if unpatched(now) is unpatched(before):
                self.covered[index] = place, now

    def disarm(self) -> None:
        self.armed = False

    def holds(self, args: tuple[Any, ...]) -> bool:
        if not self.armed:
            return False
        for place, function in self.covered:
            if _function(place.get()) is not function:
                return False
        return all(is_stock(args[0], kind, name) for kind, name in self.methods if args and isinstance(args[0], kind))

"""Finding what a dotted name stands for, and putting something else there."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from tritonops.patches._engine.parts import Function, Part
from tritonops.patches._libraries import Library

Undo = Callable[[], None]


class Place(NamedTuple):
    """An attribute of a module or a class."""

    owner: Any
    key: str

    def get(self) -> Any:
        return getattr(self.owner, self.key)

    @property
    def short_name(self) -> str:
        return f"{self.owner.__qualname__}.{self.key}" if inspect.isclass(self.owner) else self.key

    @property
    def full_name(self) -> str:
        return f"{self.owner.__module__ if inspect.isclass(self.owner) else self.owner.__name__}:{self.short_name}"


def locate(name: str) -> Place:
    """Raises `ImportError` or `AttributeError` if its owner doesn't exist."""
    path, _, key = name.rpartition(".")
    package, *steps = path.split(".")
    owner = importlib.import_module(package)
    for step in steps:
        # A package may bind a submodule's name to the function in it.
        if hasattr(owner, "__path__") and (not hasattr(owner, step) or f"{owner.__name__}.{step}" in sys.modules):
            owner = importlib.import_module(f"{owner.__name__}.{step}")
        else:
            owner = getattr(owner, step)
    return Place(owner, key)


def places_of(library: Library, part: Part) -> tuple[dict[str, Place], dict[str, Exception]]:
    """Where each of the part's names leads, or else what looking for it has raised."""
    found, errors = {}, {}
    for name in part.name, *part.covers, *part.held_as:
        try:
            place = locate(library.full(name))
            if name not in part.held_as:  # those are attributes of objects, which their class lacks
                place.get()
            found[name] = place
        except Exception as error:  # a module of another version may raise anything on import
            errors[name] = error
    return found, errors


def autograd_function_of(function: Any) -> Any:
    """The class whose `apply` this is, or None."""
    owner = getattr(function, "__self__", None)
    return owner if inspect.isclass(owner) and issubclass(owner, torch.autograd.Function) else None


def put_in_class(place: Place, new: Any) -> Undo:
    owner, key = place
    old = vars(owner).get(key)
    setattr(owner, key, new)

    def undo() -> None:
        if vars(owner).get(key) is not new:  # the user has put their own there since
            return
        if old is None:
            delattr(owner, key)
        else:
            setattr(owner, key, old)

    return undo


def put_as_apply(kind: Any, new: Function) -> Undo:
    """A subclass has a `forward` or `backward` of its own, and so keeps torch's `apply`."""

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return new(*args, **kwargs) if cls is kind else super(kind, cls).apply(*args, **kwargs)

    return put_in_class(Place(kind, "apply"), classmethod(apply))


def put_in_modules(place: Place, new: Function, importers: Collection[str], spared: Collection[str]) -> Undo:
    """Follows a function into every module that imported it by name. Undoing covers those imported since, too."""
    old, prefixes = place.get(), tuple(f"{name}." for name in (place.owner.__name__, *importers))

    def swap(before: Function, after: Function) -> None:
        for module_name, module in list(sys.modules.items()):
            if f"{module_name}.".startswith(prefixes) and module_name not in spared and inspect.ismodule(module):
                for name, value in list(vars(module).items()):
                    if value is before:
                        setattr(module, name, after)

    swap(old, new)
    return functools.partial(swap, new, old)


def put_over_attribute(place: Place, old: Function, new: Function) -> Undo:
    """Objects of the class that hold `old` give `new` when asked for it. What they hold, and pickle, stays `old`."""
    owner, key = place

    def read(holder: Any) -> Any:
        # Compiling with torch 2.11 turns a plain `holder.__dict__[key]` into a call of this property.
        attributes = super(owner, holder).__getattribute__("__dict__")
        if key not in attributes:
            raise AttributeError(key)  # a Module then looks among its children
        held = attributes[key]
        return new if held is old else held

    def write(holder: Any, value: Any) -> None:
        holder.__dict__[key] = old if value is new else value

    def delete(holder: Any) -> None:
        del holder.__dict__[key]

    return put_in_class(place, property(read, write, delete))

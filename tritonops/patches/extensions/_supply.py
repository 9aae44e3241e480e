"""Answering imports with the stand-ins, and mending the packages that have asked too early."""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from typing import Any

from tritonops.patches._engine.aside import counting
from tritonops.patches._engine.installation import Installation
from tritonops.patches._engine.parts import Part
from tritonops.patches._engine.recognition import Verdict
from tritonops.patches._engine.survey import Verdicts
from tritonops.patches._libraries import CLAIMS, SUPPLIED, Library, Selection
from tritonops.patches._run.startup._tritonops_claims import Spec, is_claimed
from tritonops.patches.extensions import _dcnv3_version, _old_names
from tritonops.patches.extensions._stand_ins import StandIn, stand_in_for

LOADS = "the compiled one loads"
# Modules that catch the failed import, by the end of their name, and what they would have called the extension.
_CATCHERS = {
    "groundingdino._C": (".GroundingDINO.ms_deform_attn", "_C"),
    "MultiScaleDeformableAttention": (".ms_deform_attn_func", "MSDA"),
}


class Supply(Installation):
    """It is also the finder on `sys.meta_path`."""

    def __init__(self, library: Library, selection: Selection) -> None:
        super().__init__(library, selection)
        self.verdicts = {name: Verdict(Part(name, name, stand_in_for), {}) for name in SUPPLIED}
        self.count = {name: counting(self.tally.served, name) for name in SUPPLIED}
        self._displaced: dict[str, types.ModuleType] = {}

    def update(self, selection: Selection, verdicts: Verdicts) -> None:
        self.selection = selection
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for name in SUPPLIED:
            if not (selection.has(name) and (self._is_named(name) or name not in self._displaced)):
                self._withdraw(name)

    def remove(self) -> None:
        sys.meta_path.remove(self)
        for name in SUPPLIED:
            self._withdraw(name)

    def catch_up(self) -> None:
        for name, verdict in self.chosen.items():
            present = sys.modules.get(name)
            if present is None:
                self._mend_catchers(name)
            elif not isinstance(present, StandIn):
                word = CLAIMS[name][1]
                if word and not hasattr(present, word):
                    continue  # another package's module of that name
                takes_over = self._is_named(name)
                verdict.refusal = None if takes_over else LOADS
                if takes_over:
                    self._displaced[name] = present
                    _swap(name, present, stand_in_for(name))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        extension, word = CLAIMS.get(name, (None, None))
        if not (extension and self.selection.has(extension) and is_claimed(name, path, word)):
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        found = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        real = found if found and found.loader else None  # a folder that merely has the name has none
        if name == extension:
            return _spec(name, real, functools.partial(self._provide, found))
        if name == "pkg_resources":
            return None if real else _spec(name, None, _dcnv3_version.in_place_of_pkg_resources)
        if name == "pcdet.version":  # the build writes that file
            return real or _spec(name, None, lambda module: vars(module).update(__version__="0+unbuilt"))
        if name in _old_names.LENT:
            return real and _spec(name, real, lambda _: _load_as_of_old(real))
        return real and _spec(name, real, functools.partial(_load_evaluation, extension, real))

    def _provide(self, found: ModuleSpec | None, placeholder: Any) -> None:
        """`import` returns what is then in `sys.modules`."""
        name = placeholder.__name__
        if found and found.loader and not self._is_named(name):
            try:
                _load(found)
            except Exception:  # a build for another torch raises almost anything
                pass
            else:
                self.verdicts[name].refusal = LOADS
                return
        sys.modules[name] = module = stand_in_for(name)
        module.__spec__ = placeholder.__spec__
        placeholder.__spec__.is_private = CLAIMS[name][1] is not None
        if found and not found.loader:  # that folder's modules stay importable
            module.__path__ = list(found.submodule_search_locations or ())
        if name == _dcnv3_version.NAME:
            _dcnv3_version.announce()

    def _mend_catchers(self, name: str) -> None:
        if name == "detectron2._C" and "detectron2.layers" in sys.modules:
            importlib.import_module(name)  # for its operators; the layers that it had replaced by dummies stay so
        ending, alias = _CATCHERS.get(name, ("", ""))
        for module_name, module in list(sys.modules.items()) if ending else ():
            package = name.rpartition(".")[0]
            if module_name.startswith(package) and module_name.endswith(ending) and alias not in vars(module):
                setattr(module, alias, importlib.import_module(name))

    def _withdraw(self, name: str) -> None:
        present, real = sys.modules.get(name), self._displaced.pop(name, None)
        if isinstance(present, StandIn) and real:
            _swap(name, present, real)
        elif isinstance(present, StandIn):
            del sys.modules[name]
            package, _, child = name.rpartition(".")
            getattr(sys.modules.get(package), "__dict__", {}).pop(child, None)

    def _is_named(self, name: str) -> bool:
        return name in (self.selection.only or ())


class _Running(Loader):
    def __init__(self, run: Callable[[types.ModuleType], None]) -> None:
        self._run = run

    def exec_module(self, module: types.ModuleType) -> None:
        self._run(module)


def _spec(name: str, real: ModuleSpec | None, run: Callable[[types.ModuleType], None]) -> ModuleSpec:
    return Spec(name, _Running(run), origin=real.origin if real else "tritonops")


def _load(spec: Any) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _load_evaluation(extension: str, real: ModuleSpec, placeholder: types.ModuleType) -> None:
    """detectron2 takes pycocotools' own class as its cue to do without compiled code. Its projects import that name."""
    if isinstance(importlib.import_module(extension), StandIn):
        vars(placeholder)["COCOeval_opt"] = importlib.import_module("pycocotools.cocoeval").COCOeval
    else:
        _load(real)


def _load_as_of_old(real: Any) -> None:
    with _old_names.LENT[real.name]():
        _load(real)


def _swap(name: str, before: types.ModuleType, after: types.ModuleType) -> None:
    """Also in the modules that have imported it, under any name."""
    sys.modules[name] = after
    for module in list(sys.modules.values()):
        for alias, value in list(vars(module).items()) if isinstance(module, types.ModuleType) else ():
            if value is before:
                vars(module)[alias] = after

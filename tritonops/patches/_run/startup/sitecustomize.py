"""Python runs this at startup under `python -m tritonops run`. It patches each module when that is first imported.

Until then it imports neither torch nor tritonops, so a script can still set their environment variables.
"""

import functools
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import _tritonops_claims
import _tritonops_summary


class PatchOnImport:
    def __init__(self, patches: dict[str, Any], selection: dict[str, Any]) -> None:
        self.patches, self.selection = patches, selection
        self.library_of = {
            module: name for name, patch in patches.items() for module in (name, *patch["sections"], *patch["guided"])
        }
        self.imported: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Libraries also ask this only to learn what is installed, so nothing is patched yet."""
        if name not in self.library_of:
            return None
        finders = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:  # a folder that merely has the name has none
            spec.loader = Watched(spec.loader, functools.partial(self.execute, name))  # type: ignore[assignment]
        return spec

    def execute(self, module: str, run_its_code: Callable[[], None]) -> None:
        """A broken library gives the script the error that it would get alone."""
        name = self.library_of[module]
        patch = self.patches[name]
        guide = module in patch["guided"] and ours(f"{patch['package']}._imports")
        guide.load(module, run_its_code) if guide else run_its_code()
        self.imported.add(module)
        # A section waits for its library, which may be importing it.
        due = [section for section in patch["sections"] if section in self.imported and module in (name, section)]
        if due and name in self.imported and (following := ours(_tritonops_summary.FOLLOWING)):
            following.follow(name, due, **self.selection)


class SupplyOnImport(Loader):
    """Waits for the first import that concerns `patch_extensions`, whose own finder then takes over."""

    def __init__(self, claims: dict[str, str | None], selection: dict[str, Any]) -> None:
        self.claims, self.selection = claims, selection

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """It imports nothing, since all other imports wait for it."""
        is_claimed = name in self.claims and _tritonops_claims.is_claimed(name, path, self.claims[name])
        return _tritonops_claims.Spec(name, self) if is_claimed else None

    def exec_module(self, module: Any) -> None:
        """`import` returns what is then in `sys.modules`."""
        name = module.__name__
        del sys.modules[name]
        self.hand_over_to_tritonops()
        imported = importlib.import_module(name)
        module.__spec__.is_private = name not in sys.modules
        sys.modules[name] = imported

    def hand_over_to_tritonops(self) -> None:
        if self.claims and (following := ours(_tritonops_summary.FOLLOWING)):
            following.supply_extensions(**self.selection)
        self.claims = {}


class Watched:
    """A module's own loader, which it gets back before its code runs."""

    def __init__(self, loader: Any, around: Callable[[Callable[[], None]], None]) -> None:
        self._loader, self._around = loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._around(functools.partial(self._loader.exec_module, module))


def ours(module: str) -> ModuleType | None:
    try:
        importlib.import_module("tritonops")  # threads that began inside it would wait for each other
        return importlib.import_module(module)
    except Exception as error:  # such as a torch that is too old for us
        warnings.warn(f"tritonops can't be imported, and patches nothing: {error!r}", stacklevel=1)
        return None


def run_the_one_that_this_hides() -> None:
    spec = PathFinder.find_spec(__name__, [folder for folder in sys.path if folder != os.path.dirname(__file__)])
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


settings = json.loads(os.environ.get("TRITONOPS_RUN", "{}"))
if settings.get("prefix") == sys.prefix:  # a child in another environment may not have tritonops
    sys.meta_path.insert(0, PatchOnImport(settings["patches"], settings["selection"]))
    sys.meta_path.insert(0, SupplyOnImport(settings["claims"], settings["selection"]))
    _tritonops_summary.tell_at_exit(settings)
run_the_one_that_this_hides()

"""InternImage asks `pkg_resources` for DCNv3's version, to learn which arguments it takes."""

import importlib
import importlib.metadata
import importlib.util
import types
import warnings
from pathlib import Path
from typing import Any

NAME, VERSION = "DCNv3", "1.1"


def announce() -> None:
    """To a real `pkg_resources`. A build that is installed keeps its own version, and we take either's arguments."""
    if importlib.util.find_spec("pkg_resources") is None:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated
        real = importlib.import_module("pkg_resources")
    if hasattr(real, "working_set"):
        real.working_set.add(real.Distribution(str(Path(__file__).parent), project_name=NAME, version=VERSION))


def in_place_of_pkg_resources(module: Any) -> None:
    """For setuptools 82 and later. It is private, since other code would take it for the real one."""
    module.__spec__.is_private = True
    module.get_distribution = lambda name: (
        types.SimpleNamespace(version=VERSION) if name == NAME else importlib.metadata.distribution(name)
    )

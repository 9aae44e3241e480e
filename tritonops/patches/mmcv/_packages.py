"""MMEngine finds `mmdet::` configs through `pkg_resources`, which setuptools no longer has."""

import importlib.util
from pathlib import Path


def lacks_pkg_resources(package: str) -> bool:
    return importlib.util.find_spec("pkg_resources") is None


def is_installed(package: str) -> bool:
    return getattr(importlib.util.find_spec(package), "origin", None) is not None


def get_installed_path(package: str) -> str:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"package {package!r} is not installed", name=package)
    return str(Path(spec.origin).parent)

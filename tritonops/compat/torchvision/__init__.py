"""Swapping tritonops into torchvision. torchvision itself is imported only when the patch is made."""

import importlib
import warnings
from types import TracebackType


class Patch:
    """What `patch_torchvision` did. As a context manager, it leaves torchvision as it found it.

    Attributes:
        replaced: the dotted names of the functions and methods that now lead to tritonops.
        skipped: for each one that was left alone, why.
    """

    def __init__(self, replaced: tuple[str, ...], skipped: dict[str, str], was_patched: bool) -> None:
        self.replaced, self.skipped, self._was_patched = replaced, skipped, was_patched

    def undo(self) -> None:
        """Restores torchvision, however often it was patched."""
        from tritonops.compat.torchvision import _install

        _install.uninstall()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, _kind: type | None, _error: BaseException | None, _traceback: TracebackType | None) -> None:
        if not self._was_patched:
            self.undo()

    def __repr__(self) -> str:
        lines = [f"tritonops replaced {len(self.replaced)} parts of torchvision", *(f"  {n}" for n in self.replaced)]
        return "\n".join(lines + [f"  left alone: {name} ({reason})" for name, reason in self.skipped.items()])


def patch_torchvision() -> Patch:
    """Makes torchvision's operators and detectors use tritonops, in models built before or after the call.

    Weights and `state_dict`s are untouched. A part whose torchvision code isn't the code that its replacement was
    written for is left alone, with a warning. Patching again changes nothing.
    """
    try:
        version = importlib.import_module("torchvision").__version__
    except ImportError as error:
        raise ImportError("patch_torchvision needs torchvision to be installed") from error
    from tritonops.compat.torchvision import _install

    patch = Patch(*_install.install())
    if patch.skipped:
        parts = "; ".join(f"{name} ({reason})" for name, reason in patch.skipped.items())
        warnings.warn(f"tritonops left these parts of torchvision {version} alone: {parts}", stacklevel=2)
    return patch

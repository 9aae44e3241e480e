"""Takes a machine's paths and name out of text, since result files are published."""

import os
import platform
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
FOLDERS = re.compile(r"(?<![\w.)\]])(?:\.\.)?/(?:[\w.@+~-]+/)+")
# Their names often have spaces, and `repr` doubles the backslashes.
WINDOWS_FOLDERS = re.compile(r"\b[A-Za-z]:[\\/]+(?:[\w.@+~() -]+[\\/]+)+")


def anonymous(text: str) -> str:
    """A path in the checkout or the installation becomes relative, and any other keeps its last part."""
    text = FOLDERS.sub(".../", WINDOWS_FOLDERS.sub(".../", text.replace(f"{ROOT}{os.sep}", "")))
    host = platform.node()
    return re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", "<host>", text) if host else text

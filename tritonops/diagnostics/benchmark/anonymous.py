"""Takes a machine's paths and name out of text, since result files are published."""

import platform
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
FOLDERS = re.compile(r"(?<![\w.)\]])(?:\.\.)?/(?:[\w.@+~-]+/)+")


def anonymous(text: str) -> str:
    """A path in the checkout or the installation becomes relative, and any other keeps its last part."""
    text = FOLDERS.sub(".../", text.replace(f"{ROOT}/", ""))
    host = platform.node()
    return re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", "<host>", text) if host else text

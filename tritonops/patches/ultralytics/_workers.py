"""For several GPUs, Ultralytics writes a script and starts it once for each. Those processes must patch too."""

import sys
from pathlib import Path
from typing import Any

from tritonops.patches._engine.parts import Function

_PREAMBLE = """\
if __name__ == "__main__":
    import sys

    sys.path[:] = {path!r}
    import tritonops

    tritonops.patch_ultralytics()
"""


def write_script(original: Function, trainer: Any) -> str:
    name = original(trainer)
    script = Path(name)
    preamble = _PREAMBLE.format(path=[str(folder) for folder in sys.path])
    script.write_text(preamble + script.read_text(encoding="utf-8"), encoding="utf-8")
    return name

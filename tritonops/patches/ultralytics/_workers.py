"""For several GPUs, Ultralytics writes a script and starts it once for each. Those processes must patch too."""

import sys
from pathlib import Path
from typing import Any

from tritonops.patches._engine.parts import Function
from tritonops.patches._engine.patch import installed

_PREAMBLE = """\
if __name__ == "__main__":
    import sys

    sys.path[:] = {path!r}
    import tritonops

    tritonops.patch_ultralytics(only={only!r}, skip={skip!r})
"""


def write_script(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    name = original(*args, **kwargs)
    if isinstance(name, str | Path) and (script := Path(name)).suffix == ".py":
        selection = installed["ultralytics"].selection._asdict()
        preamble = _PREAMBLE.format(path=[str(folder) for folder in sys.path], **selection)
        script.write_text(preamble + script.read_text(encoding="utf-8"), encoding="utf-8")
    return name

"""The package imports this first, so that `python -m tritonops run` starts its script without having loaded torch."""

import re
import sys

# Until Python has found the module of `-m`, that flag stands in the place of its name.
if sys.argv[:1] == ["-m"] and re.fullmatch(r"(-\w*m)?tritonops", sys.orig_argv[-len(sys.argv)]):
    from tritonops.patches import _run

    if _run.is_asked_for(sys.argv[1:]):
        _run.start(sys.argv[1:])

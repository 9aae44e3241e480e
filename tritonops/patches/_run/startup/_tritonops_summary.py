"""The line that ends `python -m tritonops run`. The script's children leave their counts in a file for it."""

import atexit
import contextlib
import json
import os
import sys
from typing import Any

FOLLOWING = "tritonops.patches._engine.following"
_HEADINGS = {"served": "served", "stepped_aside": "stepped aside for", "left_alone": "left alone"}


def tell_at_exit(settings: dict[str, Any]) -> None:
    if not settings["quiet"]:
        os.environ["TRITONOPS_RUN"] = json.dumps(settings | {"is_child": True})
        atexit.register(_tell, settings, os.getpid())


def _tell(settings: dict[str, Any], process: int) -> None:
    if os.getpid() != process:  # a fork has a copy of its parent's counts
        return
    outcomes = [sys.modules[FOLLOWING].outcome()] if FOLLOWING in sys.modules else []
    if settings.get("is_child"):
        if any(outcome["served"] or outcome["stepped_aside"] for outcome in outcomes):
            with contextlib.suppress(OSError), open(settings["outcomes"], "a", encoding="utf-8") as file:
                file.write(json.dumps(outcomes[0]) + "\n")
        return
    with contextlib.suppress(OSError, ValueError):
        with open(settings["outcomes"], encoding="utf-8") as file:
            outcomes += map(json.loads, file)
        os.remove(settings["outcomes"])
    print(summary(outcomes, settings["verbose"]), file=sys.stderr)


def summary(outcomes: list[dict[str, Any]], verbose: bool) -> str:
    lists = {key: _listed([outcome[key] for outcome in outcomes]) for key in _HEADINGS}
    hint = " (--verbose says why)" if lists["left_alone"] and not verbose else ""
    lists["served"] = lists["served"] or "nothing"
    line = "; ".join(f"{heading} {lists[key]}" for key, heading in _HEADINGS.items() if lists[key])
    details = dict.fromkeys(f"  {detail}" for outcome in outcomes for detail in outcome["details"] if verbose)
    return "\n".join([*details, f"tritonops: {line}{hint}"])


def _listed(counts: list[dict[str, int]]) -> str:
    """Such as `ultralytics (assigner 12, nms 3)`."""
    by_library: dict[str, list[str]] = {}
    for name in sorted({name for count in counts for name in count}):
        (library, kind), calls = name.split(" ", 1), sum(count.get(name, 0) for count in counts)
        by_library.setdefault(library, []).append(f"{kind} {calls}" if calls else kind)
    return " and ".join(f"{library} ({', '.join(kinds)})" for library, kinds in by_library.items())

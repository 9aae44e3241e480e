"""What `python -m tritonops patches` prints. It replaces nothing."""

from tritonops.patches._engine.recognition import LACKING
from tritonops.patches._engine.survey import installed_version, is_absent, notes_of, run_probes, survey_all
from tritonops.patches._libraries import LIBRARIES, Selection


def describe(name: str) -> str:
    library = LIBRARIES[name]
    try:
        version = installed_version(name)
    except Exception as error:  # a build for another torch raises almost anything
        absent = is_absent(name, error)
        return f"{name}: not installed" if absent else f"{name}: installed, but can't be imported ({error})"
    verdicts = survey_all(library, Selection())
    run_probes(verdicts.values())
    present = {part: v for part, v in verdicts.items() if v.is_surprise or v.objection != LACKING}
    tried = [part for part, verdict in present.items() if verdict.trial and not verdict.objection]
    objections = {part: verdict.objection for part, verdict in present.items() if verdict.objection}
    lines = [
        f"{name} {version}: patch_{name}() replaces {len(present) - len(objections)} of {len(present)} parts",
        f"  names for only and skip: {', '.join(library.kinds)}",
        *(f"  matched by behaviour: {part}" for part in tried),
        *(f"  left alone: {part} ({why})" for part, why in objections.items()),
        *(f"  {note}" for note in notes_of(library)),
    ]
    return "\n".join(lines)

"""What `python -m tritonops patches` prints. It replaces nothing."""

from tritonops.patches._engine.parts import declared, installed_version, is_absent
from tritonops.patches._engine.places import places_of
from tritonops.patches._engine.recognition import objections_to


def describe(name: str) -> str:
    try:
        version = installed_version(name)
    except Exception as error:  # a build for another torch raises almost anything
        absent = is_absent(name, error)
        return f"{name}: not installed" if absent else f"{name}: installed, but can't be imported ({error})"
    try:
        library = declared(name)
    except Exception as error:
        return f"{name} {version}: patch_{name}() can't work with it ({error})"
    objections = objections_to(library, places_of(library))
    known = sum(not why for why in objections.values())
    lines = [f"  left alone  {part}: {why}" if why else f"  known       {part}" for part, why in objections.items()]
    lines += [f"  left alone  {part}: {why}" for part, why in library.unsupported.items()]
    return "\n".join(
        [f"{name} {version}: patch_{name}() knows {known} of {len(objections)} parts", *lines, *library.notes]
    )

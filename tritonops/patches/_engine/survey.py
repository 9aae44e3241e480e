"""Finding a library's parts and judging them. This is where a patch imports, so it holds no lock."""

import functools
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Collection, Iterable

from tritonops.patches._engine.parts import Part
from tritonops.patches._engine.recognition import Verdict, judge
from tritonops.patches._libraries import Library, Selection

Verdicts = dict[str, Verdict]  # by their parts' full names


def is_absent(name: str, error: Exception) -> bool:
    """Whether `error`, from importing the library, means that it isn't installed rather than broken."""
    return isinstance(error, ModuleNotFoundError) and error.name == name


def installed_version(name: str) -> str:
    """Imports the library."""
    if version := getattr(importlib.import_module(name), "__version__", None):
        return version
    return next((found.version for found in importlib.metadata.distributions(name=name)), "of unknown version")


def is_chosen(part: Part, selection: Selection) -> bool:
    return part.kind is None or selection.has(part.kind, part.includes)


def notes_of(library: Library) -> tuple[str, ...]:
    return tuple(importlib.import_module(f"{library.package}._imports").notes.values()) if library.guided else ()


def survey(library: Library, sections: Iterable[str], selection: Selection, judged: Collection[str] = ()) -> Verdicts:
    """On the chosen parts of those `sections`, but for the ones that are `judged` already. No probe is run."""
    verdicts: Verdicts = {}
    for section in sections:
        try:
            declaration = importlib.import_module(f"{library.package}._parts")
            late = getattr(declaration, "LATE_PARTS", {})
            parts = late[section]() if section in late else declaration.PARTS
        except Exception as error:  # an old release lacks what our replacements import
            verdicts |= all_left_alone(section, error)
            continue
        for part in parts:
            name = library.full(part.name)
            if name.startswith(f"{section}.") and is_chosen(part, selection) and name not in judged:
                verdicts[name] = judge(library, part)
    return verdicts


def survey_all(library: Library, selection: Selection, judged: Collection[str] = ()) -> Verdicts:
    """Imports every module that has parts, in the library and in those of its companions that are installed."""
    absent = {package for package in library.companions if importlib.util.find_spec(package) is None}
    broken: Verdicts = {}
    for module in (*library.guided, *library.sections):
        package = module.partition(".")[0]
        if package in absent or (package == library.name and module not in library.guided):
            continue  # a module that the library lacks only means that it lacks those parts
        try:
            _load(library, module)
        except Exception as error:  # the user may not need this one, and if so will meet the error again
            absent.add(package)
            broken |= all_left_alone(package, error)
    sections = [section for section in library.sections if section.partition(".")[0] not in absent]
    return survey(library, sections, selection, judged) | broken


def _load(library: Library, module: str) -> None:
    load = functools.partial(importlib.import_module, module)
    importlib.import_module(f"{library.package}._imports").load(module, load) if module in library.guided else load()


def all_left_alone(module: str, error: Exception) -> Verdicts:
    reason = f"it is broken, or of a version that tritonops can't work with ({type(error).__name__}: {error})"
    return {f"{module}.*": Verdict(Part(None, f"{module}.*", id), {}, refusal=reason)}


def run_probes(verdicts: Iterable[Verdict]) -> None:
    for verdict in verdicts:
        if verdict.trial:
            verdict.trial.probe()

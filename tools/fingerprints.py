"""Adds the installed release of a library to those that its patch knows: python -m tools.fingerprints LIBRARY

First read each function that it lists, beside the code that replaces it. Then run it again with --write.
"""

import argparse
import json
from pathlib import Path

import tritonops
from tritonops.patches._engine.fingerprint import FILE, known_in
from tritonops.patches._engine.recognition import digest, functions_of
from tritonops.patches._engine.survey import installed_version, survey_all
from tritonops.patches._libraries import LIBRARIES, Selection


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    library = LIBRARIES[options.library]
    known = known_in(library.package)
    for name, verdict in survey_all(library, Selection()).items():
        part = verdict.part
        if part.like or part.wraps or part.name not in verdict.places:
            continue
        package = name.partition(".")[0]
        _add(known["releases"], package, installed_version(package).partition("+")[0])
        for place, function in functions_of(verdict).items():
            if _add(known["functions"], place.full_name, digest(library, function)):
                print(place.full_name)
    if options.write:
        tables = (
            f' "{title}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(table[key])}' for key in sorted(table)) + "\n }"
            for title, table in known.items()
        )
        Path(tritonops.__file__).with_name("patches").joinpath(library.name, FILE).write_text(
            "{\n" + ",\n".join(tables) + "\n}\n"
        )


def _add(table: dict[str, list[str]], key: str, value: str) -> bool:
    is_new = value not in table.setdefault(key, [])
    table[key] += [value] * is_new
    return is_new


if __name__ == "__main__":
    main()

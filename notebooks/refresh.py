"""Runs the notebooks, or those named, and stores their outputs in them: `make notebooks`."""

import base64
import hashlib
import io
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image

from tritonops.diagnostics.benchmark.anonymous import anonymous

FOLDER = Path(__file__).resolve().parent
MAX_BYTES, MAX_PNG_CHARACTERS = 400_000, 150_000
SMALL_FIGURES = "--InlineBackend.rc={'figure.dpi': 80}"


def code_cells(notebook: dict[str, Any]) -> list[dict[str, Any]]:
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def digest(notebook: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(["".join(cell["source"]) for cell in code_cells(notebook)]).encode()).hexdigest()


def objection(notebook: dict[str, Any]) -> str | None:
    """Why its outputs aren't fit to commit."""
    outputs = [output for cell in code_cells(notebook) for output in cell["outputs"]]
    if not outputs or notebook["metadata"].get("outputs_of") != digest(notebook):
        return "its outputs are not those of its code: run `make notebooks`"
    for output in outputs:
        texts = [output.get("text", ""), *(data for kind, data in output.get("data", {}).items() if "text" in kind)]
        text = "".join(map("".join, texts))
        if output.get("name") == "stderr" or anonymous(text) != text:
            return f"an output holds a warning, a path or this machine's name: {text:.300}"
    size = len(json.dumps(notebook))
    return f"it takes {size:,} bytes, and the limit is {MAX_BYTES:,}" if size > MAX_BYTES else None


def refresh(path: Path) -> None:
    import nbformat  # the tests use this file without Jupyter
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    options = {"extra_arguments": [SMALL_FIGURES], "record_timing": False, "coalesce_streams": True}
    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel")  # so that it opens no port
        client = NotebookClient(notebook, manager, resources={"metadata": {"path": path.parent}}, **options)
        client.execute(cleanup_kc=True)
    for output in (output for cell in code_cells(notebook) for output in cell["outputs"]):
        _tidy(output)
    notebook.metadata.update(language_info={"name": "python"}, outputs_of=digest(notebook))
    if problem := objection(notebook):
        sys.exit(f"{path.name} is left as it was: {problem}")
    nbformat.write(notebook, path)


def _tidy(output: dict[str, Any]) -> None:
    """A peer's error may hold a path, and a photograph is large as a PNG."""
    data = output.get("data", {})
    data.update({kind: anonymous(text) for kind, text in data.items() if kind.startswith("text/")})
    if len(data.get("image/png", "")) > MAX_PNG_CHARACTERS:
        image, smaller = Image.open(io.BytesIO(base64.b64decode(data.pop("image/png")))), io.BytesIO()
        image.convert("RGB").save(smaller, "JPEG", quality=85, subsampling=0)
        data["image/jpeg"] = base64.b64encode(smaller.getvalue()).decode()


if __name__ == "__main__":
    known = {path.stem: path for path in sorted(FOLDER.glob("*.ipynb"))}
    if unknown := [name for name in sys.argv[1:] if name not in known]:
        sys.exit(f"A notebook must be one of {', '.join(known)}; got {unknown[0]!r}")
    for name in sys.argv[1:] or known:
        print(name, flush=True)
        refresh(known[name])

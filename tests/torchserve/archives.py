import json
import subprocess
import sys
import zipfile
from pathlib import Path

FUNCTION = """
from helper import NAME

calls = []

def answer(data, context):
    calls.append(data is None)
    return data and [[NAME, calls[0]] for _ in data]
"""


def by_archiver(folder, name, handler, files, *options):
    """`files` maps names to text; the archiver takes the handler from among them."""
    source = folder / f"{name}-source"
    source.mkdir()
    for file, text in files.items():
        (source / file).write_text(text)
    extras = ",".join(file for file in files if not handler.startswith(file))
    command = [Path(sys.executable).with_name("torch-model-archiver"), f"--model-name={name}"]
    command += [f"--handler={handler}", f"--export-path={folder}", "--version=2.5", *options]
    subprocess.run(
        [*command, *(["--extra-files", extras] if extras else [])], cwd=source, check=True
    )


def by_hand(path, files=(), **model):
    """For archives that the archiver would not make."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "MAR-INF/MANIFEST.json", json.dumps({"model": {"handler": "h.py", **model}})
        )
        for name, content in dict(files).items():
            archive.writestr(name, content)
    return path

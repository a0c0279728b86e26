"""Writes the folder that `--output` names. It removes and replaces only files of its own."""

import os
import shutil
import tempfile
from pathlib import Path

from pixrelay.errors import StartupError, first_line
from pixrelay.model.text_files import read_json
from pixrelay_predictor.openvino import folder
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.text_tower import TEXT_FILES

_DRAFT = ".partial-"


def check_output(output: Path) -> None:
    """Checks the output folder up front, since the search takes minutes."""
    try:
        nearest = next(each for each in (output, *output.absolute().parents) if each.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise StartupError(f"can't write to {output}: {nearest} is no writable folder")
        if not output.exists() or all(map(_is_draft, output.iterdir())):
            return
    except OSError as error:
        raise StartupError(f"can't write to {output}: {first_line(error)}") from None
    manifest = output / folder.MANIFEST
    if not (manifest.is_file() and {"version", "crc32"} <= read_json(manifest).keys()):
        raise StartupError(f"{output} is not empty, and pixrelay optimize did not write it")


def write_output(conversion: Conversion, name: str, output: Path) -> None:
    # File by file: the folder may be a mount, and a server may have the old weights mapped.
    try:
        output.mkdir(parents=True, exist_ok=True)
        for abandoned in filter(_is_draft, [*output.iterdir()]):  # by a run that was killed
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=output, prefix=_DRAFT) as draft:
            folder.write(conversion, name, Path(draft))
            # The manifest goes first, so that the next run knows the folder if this one is killed.
            for file in sorted(Path(draft).iterdir(), key=lambda f: f.name != folder.MANIFEST):
                file.replace(output / file.name)
    except (OSError, RuntimeError) as error:
        raise StartupError(f"can't write to {output}: {first_line(error)}") from None


def _is_draft(path: Path) -> bool:
    if not (path.name.startswith(_DRAFT) and path.is_dir()):
        return False
    return all(file.name in (*folder.FILES, *TEXT_FILES) for file in path.iterdir())

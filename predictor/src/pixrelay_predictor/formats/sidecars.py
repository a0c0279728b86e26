"""The files that lie beside an exported model and say how it is used."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from pixrelay.model.facts import Facts
from pixrelay_predictor.spec import ModelSpec
from pixrelay_predictor.storage import RECIPE_FILES


def files_beside(path: Path) -> tuple[Path, ...]:
    """Those that exist. The hub keeps exports in onnx/, and these files above it."""
    folder = Path(os.path.normpath(path)).parent  # for a link, its own folder counts
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return tuple(each / name for each in folders for name in RECIPE_FILES if (each / name).exists())


def described_by_files(
    facts: Facts, spec: ModelSpec, outputs: Collection[str] = ()
) -> Facts | None:
    """None if no file describes it. `outputs` are the names that the export gives them."""
    if not (files := files_beside(Path(spec.location))):
        return None
    return replace(facts, recipe_problem=f"its {files[0].name} is not read: state its recipe")

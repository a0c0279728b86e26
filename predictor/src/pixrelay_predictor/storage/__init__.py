"""How models are laid out in a store, and our local copies of them."""

from pathlib import PurePath
from typing import TypeVar

P = TypeVar("P", bound=PurePath)

# The files beside an export in which its author states how it is used.
RECIPE_FILES = ("preprocessor_config.json", "processor_config.json", "config.json", "modules.json")


def sidecars_of(export: P) -> list[P]:
    """The paths where those files may be. The hub keeps them one level above its onnx/ folder."""
    is_inside = export.parent.name == "onnx" and export.suffix.lower() == ".onnx"
    return [folder / name for folder in export.parents[: 1 + is_inside] for name in RECIPE_FILES]

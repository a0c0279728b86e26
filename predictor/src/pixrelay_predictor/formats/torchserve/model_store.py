"""KServe's layout for TorchServe: `model-store/*.mar`, and `config/config.properties` beside it."""

import json
import re
from pathlib import Path

from pixrelay.errors import StartupError, first_line


def stored_archives(folder: Path) -> dict[str, Path]:
    """The archives that the snapshot lists, or else all, by name. Empty for any other layout."""
    store, properties = folder / "model-store", folder / "config" / "config.properties"
    try:
        archives = {file.stem: file for file in sorted(store.glob("*.mar"))}
        listed = _snapshot(properties) if archives and properties.is_file() else {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"can't read {properties}: {first_line(error)}") from None
    if missing := [file for file in listed.values() if not (store / file).is_file()]:
        raise StartupError(f"{properties} lists {missing[0]}, which is not in {store}")
    return {name: store / file for name, file in listed.items()} or archives


def _snapshot(properties: Path) -> dict[str, str]:
    """Each model's name, and the file of its default version."""
    # In Java's format, a backslash continues a line or escapes a character.
    text = re.sub(r"\\\n\s*", "", properties.read_text("latin-1"))
    if not (line := re.search(r"^\s*model_snapshot\s*[=:](.*)", text, re.MULTILINE)):
        return {}
    models = json.loads(re.sub(r"\\(.)", r"\1", line[1]))["models"]
    return {
        name: max(versions.values(), key=lambda v: bool(v.get("defaultVersion")))["marName"]
        for name, versions in models.items()
    }

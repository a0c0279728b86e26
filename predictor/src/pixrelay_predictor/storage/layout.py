"""Sorts a repository's files into models and versions."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from pixrelay.stores import Entry
from pixrelay_predictor.spec import MODEL_NAME

CONFIG, TRITON_CONFIG = "config.yaml", "config.pbtxt"
VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_TRAINING_LOG = re.compile(r"\.log$|\.tfevents\.")  # it may grow for as long as a model serves


@dataclass
class Listing:
    """One model's files."""

    shared: list[Entry] = field(default_factory=list)  # beside the versions' folders
    versions: dict[str, list[Entry]] = field(default_factory=dict)
    fault: str = ""  # why its folder can't be listed

    @property
    def is_model(self) -> bool:
        """False for a folder of other files, such as notes. An unreadable one counts as a model."""
        configs = self.shared_file(CONFIG), self.shared_file(TRITON_CONFIG)
        return bool(self.versions or self.fault or any(configs))

    def shared_file(self, name: str) -> Entry | None:
        return next((each for each in self.shared if each.path.endswith(f"/{name}")), None)


def group_by_model(entries: Iterable[Entry]) -> tuple[dict[str, Listing], set[str]]:
    """Returns each model's files by its name, and a warning for each folder that is ignored."""
    models: dict[str, Listing] = {}
    warnings = set()
    for entry in entries:
        if _TRAINING_LOG.search(entry.path):
            continue
        match entry.path.split("/"):
            case [file] if file in (CONFIG, TRITON_CONFIG):
                warnings.add(f"{file} is ignored: it belongs in a model's folder")
            case [name, _, *_] if not MODEL_NAME.fullmatch(name):
                warnings.add(f"{name}/ is ignored: a name has letters, digits, '_', '.' and '-'")
            case [name, ""]:
                models.setdefault(name, Listing()).fault = entry.fault
            case [name, file, ""] if entry.fault and file in (CONFIG, TRITON_CONFIG):
                # It must not count as deleted, or the newest version would get all the traffic.
                models.setdefault(name, Listing()).fault = f"{file}: {entry.fault}"
            case [name, _]:
                models.setdefault(name, Listing()).shared.append(entry)
            case [name, version, _, *_] if VERSION.fullmatch(version):
                models.setdefault(name, Listing()).versions.setdefault(version, []).append(entry)
            case [name, folder, _, *_]:
                models.setdefault(name, Listing())
                warnings.add(f"{name}/{folder}/ is ignored: a version is a number, as 1 or 20")
    return models, warnings

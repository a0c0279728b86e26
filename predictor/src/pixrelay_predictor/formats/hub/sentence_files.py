"""Reads the modules that a sentence-transformers folder lists. No framework is imported."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pixrelay.errors import StartupError, first_line
from pixrelay.model.text_files import read_json
from pixrelay_predictor.formats.hub.sources import Folder

MODULES = "modules.json"
WAY_OUT = "build it with sentence-transformers in FILE.py"
_SETTINGS, _BACKBONE_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
_BACKBONES = ("Transformer", "CLIPModel")
_WITH_WEIGHTS = ("Dense", "LayerNorm")
_STEPS = ("Pooling", "Normalize", "Dropout", *_WITH_WEIGHTS)


@dataclass(frozen=True)
class Module:
    kind: str  # the name of its class
    config: dict[str, Any]
    weights: Path | None = None


@dataclass(frozen=True)
class Modules:
    subfolder: str  # of the transformers model, with its slash
    backbone: Module
    steps: tuple[Module, ...]
    truncate_dim: int | None
    files: tuple[Path, ...]  # apart from the weights
    has_prompt: bool  # its library puts a default prompt before every text

    @property
    def keeps_directions(self) -> bool:
        """Whether its steps leave the cosines between the backbone's vectors unchanged."""
        return not self.truncate_dim and all(step.kind == "Normalize" for step in self.steps)


def read_modules(listing: Path, source: Folder) -> Modules:
    files = [listing]

    def config_in(path: Path | None) -> dict[str, Any]:
        files.extend(filter(None, [path]))
        return read_json(path) if path else {}

    settings = config_in(source.find(_SETTINGS))
    if (kind := settings.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise StartupError(f"its {_SETTINGS} describes a {kind}, not an embedder; {WAY_OUT}")
    (first, subfolder), *others = _listed(listing)
    backbone = Module(first, config_in(source.find(subfolder + _BACKBONE_SETTINGS)))
    steps = []
    for kind, folder in others:
        read = source.find if kind in ("Normalize", "Dropout") else source.fetch
        config, weights = config_in(read(f"{folder}config.json")), None
        if kind in _WITH_WEIGHTS:
            weights = source.find(f"{folder}model.safetensors")
            weights = weights or source.fetch(f"{folder}pytorch_model.bin")
        steps.append(Module(kind, config, weights))
    width, prompt = settings.get("truncate_dim"), settings.get("default_prompt_name")
    has_prompt = bool((settings.get("prompts") or {}).get(prompt))
    return Modules(subfolder, backbone, tuple(steps), width, tuple(files), has_prompt)


def _listed(listing: Path) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    try:
        entries = json.loads(listing.read_bytes())
        first, *others = ((str(each["type"]), PurePosixPath(each["path"])) for each in entries)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StartupError(f"can't read {listing}: {first_line(error)}") from None
    modules: list[tuple[str, str]] = []
    for name, path in (first, *others):
        kind, known = name.rpartition(".")[2], _STEPS if modules else _BACKBONES
        if not (name.startswith("sentence_transformers.") and kind in known):
            raise StartupError(f"its {MODULES} lists {name}, which we can't apply; {WAY_OUT}")
        if path.is_absolute() or ".." in path.parts:
            raise StartupError(f"its {MODULES} names {path}, which is outside its folder")
        modules.append((kind, "".join(f"{part}/" for part in path.parts)))
    return modules

"""Which models the settings ask for, and what each is called. No framework, no network."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from pixrelay.errors import StartupError, first_line
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.config import (
    Weights,
    asked_of,
    default_recipe,
    weights_for,
)
from pixrelay.model.info import ModelInfo
from pixrelay.process.user_code import split_name
from pixrelay.settings import DEFAULT_MODEL, BoxLayout, ModelSettings, TaskName
from pixrelay_predictor.model_store import stored_archives

OPTIMIZED_MANIFEST = "pixrelay.json"
ARCHIVE_MANIFEST = "MAR-INF/MANIFEST.json"
_MODEL_SUFFIXES = (".pt2", ".pt", ".pth", ".ts", ".jit", ".torchscript", ".mar")
_ONNX = ".onnx"
_OTHER_SUFFIXES = (".safetensors", ".bin", ".ckpt", _ONNX, ".gz", ".zip")
MODEL_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_SPECS = (
    "owner/name, a folder, torchvision:NAME, FILE.pt2, TorchScript, FILE.py:CALLABLE, FILE.mar, "
    "FILE.onnx, a URL"
)


class Kind(Enum):
    HUB = auto()
    HUB_FOLDER = auto()
    TORCHVISION = auto()
    EXPORTED = auto()
    TORCHSCRIPT = auto()
    PYTHON = auto()
    ARCHIVE = auto()
    OPTIMIZED = auto()
    ONNX = auto()


_HOLD_WEIGHTS = (Kind.EXPORTED, Kind.ARCHIVE, Kind.OPTIMIZED, Kind.ONNX)


@dataclass(frozen=True)
class ModelSource:
    name: str
    spec: str
    kind: Kind
    weights: Weights | None = None  # in place of its own
    task: TaskName = "raw"  # as the user asked, which may decide how the model is built
    box_layout: BoxLayout | None = None
    labels: tuple[str, ...] = ()  # the user's: a two-tower model encodes them
    is_alone: bool = False  # in its process, for good
    joins_others: bool = False  # it is loaded while they serve
    input_names: tuple[str, ...] = ()  # from config.pbtxt, where they may be `forward`'s

    @property
    def embeds(self) -> bool:
        """A classifier is then built without its head."""
        return self.task == "embedding"

    def default_recipe(self, stated: ModelInfo) -> Recipe | None:
        return default_recipe(replace(stated, task=self.task, box_layout=self.box_layout))


def model_sources(settings: ModelSettings) -> list[ModelSource]:
    texts = settings.model or (storage_path() or DEFAULT_MODEL,)
    texts = tuple(each for text in texts for each in _expanded(text, settings.model_name))
    if len(texts) > 1 and settings.model_name:
        raise StartupError("--model-name names one model; name several with --model NAME=SPEC")
    if len(texts) > 1 and settings.weights:
        raise StartupError("--weights needs exactly one --model; in --config, each has its weights")
    sources: dict[str, ModelSource] = {}
    for text in texts:
        source = _source(text, settings.model_name)
        asked = asked_of(source.name, settings)
        source = replace(
            source,
            weights=weights_for(source.name, settings),
            task=asked.task,
            box_layout=asked.box_layout,
            labels=asked.labels or (),
            is_alone=len(texts) == 1,
        )
        if source.weights and source.kind in _HOLD_WEIGHTS:
            given = "--weights" if settings.weights else "the config's weights"
            raise StartupError(f"{source.spec} holds its own weights; leave {given} out")
        if source.name in sources:
            raise StartupError(
                f"{sources[source.name].spec} and {source.spec} are both called "
                f"{source.name!r}; name them with --model NAME=SPEC"
            )
        sources[source.name] = source
    return list(sources.values())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read {path}: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def storage_path() -> str | None:
    uri = os.environ.get("STORAGE_URI", "").removeprefix("file://")
    return str(Path(uri).absolute()) if uri else None


def _expanded(text: str, name: str | None) -> Iterator[str]:
    """A folder in KServe's layout for TorchServe stands for its archives."""
    prefix, spec = split_name(text)
    archives = stored_archives(Path(spec).expanduser()) if spec else {}
    if prefix and len(archives) > 1:
        raise StartupError(f"--model {text}: it holds several archives, which keep their own names")
    for own, archive in archives.items():
        yield f"{prefix or name or own}={archive}"
    if not archives:
        yield text


def _source(text: str, name: str | None) -> ModelSource:
    prefix, rest = split_name(text)
    if prefix is not None:
        if name not in (None, prefix):
            raise StartupError(f"--model-name {name} contradicts --model {text}")
        name = prefix
    spec, kind = _identify(rest)
    if name is None:
        name = re.sub(r"[^\w.-]+", "-", _short_name(spec, kind), flags=re.ASCII).strip(".-")
        name = name or "model"
    if not MODEL_NAME.fullmatch(name):
        raise StartupError(f"{name!r} can't name a model: use letters, digits, '_', '.' and '-'")
    return ModelSource(name, spec, kind)


def _identify(spec: str) -> tuple[str, Kind]:
    if spec.startswith("torchvision:"):
        return spec, Kind.TORCHVISION
    file, _, function = spec.rpartition(":")
    if spec.endswith(".py") or (file.endswith(".py") and not function):
        raise StartupError(f"--model {spec}: name the function that builds it, as FILE.py:CALLABLE")
    if file.endswith(".py"):
        if not Path(file).expanduser().is_file():
            raise StartupError(f"--model {spec}: there is no file {file}")
        return f"{Path(file).expanduser().absolute()}:{function}", Kind.PYTHON
    path = Path(spec).expanduser().absolute()  # an archive changes the working folder
    if spec and path.is_dir():
        return _identify_folder(path)
    if path.is_file():
        return str(path), _file_kind(path)
    if _HUB_ID.fullmatch(spec) and ".." not in spec and not _is_file_name(spec):
        return spec, Kind.HUB
    raise StartupError(f"--model {spec!r}: no such file or folder. A model is one of: {_SPECS}")


def is_model_file(path: Path) -> bool:
    return path.suffix in _MODEL_SUFFIXES or path.suffix.lower() == _ONNX


def _is_file_name(spec: str) -> bool:
    return spec.endswith(_MODEL_SUFFIXES + _OTHER_SUFFIXES)


def kind_of_folder(folder: Path) -> Kind | None:
    """None unless the folder as a whole is a model."""
    markers = {
        OPTIMIZED_MANIFEST: Kind.OPTIMIZED,
        ARCHIVE_MANIFEST: Kind.ARCHIVE,
        "config.json": Kind.HUB_FOLDER,
    }
    return next((kind for file, kind in markers.items() if (folder / file).is_file()), None)


def _identify_folder(folder: Path) -> tuple[str, Kind]:
    if kind := kind_of_folder(folder):
        return str(folder), kind
    # A storage initializer leaves the model inside the folder that it mounts.
    try:
        visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise StartupError(f"can't read {folder}: {first_line(error)}") from None
    found = [
        path
        for path in visible
        if path.suffix in _MODEL_SUFFIXES or (os.access(path, os.X_OK) and kind_of_folder(path))
    ]
    # An export often lies beside the model that it was made from.
    found = found or [path for path in visible if path.suffix.lower() == _ONNX]
    if len(found) != 1:
        held = f"several models ({', '.join(path.name for path in found)})" if found else "no model"
        raise StartupError(f"{folder} holds {held}; choose one with --model")
    return _identify(str(found[0]))


def _file_kind(path: Path) -> Kind:
    if path.name.endswith((".mar", ".tar.gz")):
        return Kind.ARCHIVE
    if path.suffix.lower() == _ONNX:
        return Kind.ONNX
    # Suffixes say little: .pt is used for programs, TorchScript and bare weights alike.
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        members = set()
    except OSError as error:
        raise StartupError(f"can't read {path}: {first_line(error)}") from None
    if members & {"archive_format", "serialized_exported_program.json"}:
        return Kind.EXPORTED
    if "constants.pkl" in members:
        return Kind.TORCHSCRIPT
    raise StartupError(
        f"{path} is neither a torch.export program nor TorchScript. If it holds weights, pass it "
        "as --weights, with --model torchvision:NAME or FILE.py:CALLABLE for the architecture"
    )


def _short_name(spec: str, kind: Kind) -> str:
    path = Path(spec)
    match kind:
        case Kind.HUB:
            owner, name = spec.partition("@")[0].split("/")
            return name.partition(".")[0] if owner == "timm" else name  # without the weights' tag
        case Kind.TORCHVISION:
            return spec.partition(":")[2]
        case Kind.PYTHON:
            return Path(spec.rpartition(":")[0]).stem
        case Kind.HUB_FOLDER:
            stated = read_json(path / "config.json").get("architecture")
        case Kind.OPTIMIZED:
            stated = read_json(path / OPTIMIZED_MANIFEST).get("name")
        case Kind.ARCHIVE if path.is_dir():
            model = read_json(path / ARCHIVE_MANIFEST).get("model")
            stated = model.get("modelName") if isinstance(model, dict) else None
        case _:
            return Path(path.name.removesuffix(".gz")).stem
    return str(stated or path.resolve().name)

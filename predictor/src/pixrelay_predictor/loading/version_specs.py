"""What a model's config files say, and the spec that they give each version."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from pixrelay.errors import StartupError
from pixrelay.model.config_file import FileKeys, ModelKeys, Section, parse_config
from pixrelay.model.text_files import read_text
from pixrelay.settings import ModelSettings
from pixrelay.stores import Entry
from pixrelay_predictor.formats import likely_formats
from pixrelay_predictor.formats.hub import Hub
from pixrelay_predictor.loading.specs import locations_in, pipeline_spec, spec_for
from pixrelay_predictor.spec import MODEL_NAME, ModelSpec, PipelineSpec
from pixrelay_predictor.storage.layout import CONFIG, TRITON_CONFIG, VERSION, Listing
from pixrelay_predictor.storage.pbtxt import TritonConfig, VersionPolicy, read_pbtxt

_AS_PERCENT = BeforeValidator(lambda share: str(share).removesuffix("%").strip())


class _VersionKeys(FileKeys):
    model: str | None = None  # as for --model, relative to the version's folder


class _ModelKeys(_VersionKeys):
    traffic: dict[int, Annotated[float, Field(ge=0, le=1e9), _AS_PERCENT]] | None = None


@dataclass(frozen=True)
class ModelConfig:
    """The settings that all of a model's versions share."""

    triton: TritonConfig
    keys: _VersionKeys
    traffic: dict[str, float]

    @property
    def load_settings(self) -> object:
        """The settings whose change requires a reload. Traffic and the version policy don't."""
        return replace(self.triton, policy=VersionPolicy(), ignored=()), self.keys


def read_model_config(name: str, listing: Listing, pbtxt: str, yaml: str) -> ModelConfig:
    """Parses the texts of the model's two config files."""
    _check_spelling([entry.path for entry in listing.shared])
    triton = read_pbtxt(pbtxt, f"{name}/{TRITON_CONFIG}")
    keys = parse_config(yaml, _ModelKeys, f"{name}/{CONFIG}")
    if keys.traffic is not None and not any(keys.traffic.values()):
        raise StartupError(f"{name}/{CONFIG}: traffic: no version has a share")
    traffic = {str(version): share for version, share in (keys.traffic or {}).items()}
    for file, text in ((CONFIG, yaml), (TRITON_CONFIG, pbtxt)):
        # An empty file may be a failed upload of one that kept the traffic on an older version.
        is_empty = listing.shared_file(file) and not text.strip()
        if is_empty and len(listing.versions) > 1 and not traffic:
            raise StartupError(
                f"{name}/{file} is empty; restore it, or delete it to serve the newest version"
            )
    others = _VersionKeys(**keys.model_dump(exclude={"traffic"}))
    return ModelConfig(triton, others, traffic)


def read_version_config(text: str, file: object) -> ModelKeys:
    return parse_config(text, _VersionKeys, file)


def _check_spelling(paths: list[str]) -> None:
    """A misnamed config would be ignored, and leave the model with the wrong recipe."""
    names = CONFIG, TRITON_CONFIG
    for path in paths:
        file = path.rpartition("/")[2]
        if file not in names and file.lower() in (*names, "config.yml"):
            raise StartupError(f"{path}: a config is called {CONFIG} or {TRITON_CONFIG}")


def spec_of_version(folder: Path, settings: ModelSettings) -> ModelSpec | None:
    """What `serve` loads for a local REPOSITORY/NAME/VERSION. None for any other place."""
    folder = Path(os.path.normpath(folder.expanduser().absolute()))
    model, name = folder.parent, folder.parent.name
    if not (folder.is_dir() and VERSION.fullmatch(folder.name) and MODEL_NAME.fullmatch(name)):
        return None
    shared = [Entry(f"{name}/{file.name}", 0, "") for file in model.iterdir() if file.is_file()]
    listing = Listing(shared)
    pbtxt, yaml = (
        read_text(model / file) if listing.shared_file(file) else ""
        for file in (TRITON_CONFIG, CONFIG)
    )
    config = read_model_config(name, listing, pbtxt, yaml)
    spec = version_spec(model.parent, name, folder.name, config, settings)
    if isinstance(spec, PipelineSpec):
        raise StartupError(f"{folder} is a pipeline, which has no weights; name one of its models")
    return spec


def version_spec(
    copy: Path, name: str, version: str, config: ModelConfig, settings: ModelSettings
) -> ModelSpec | PipelineSpec:
    """`copy` holds the version's files, as they lie in the repository."""
    folder, triton = copy / name / version, config.triton
    _check_spelling([str(file) for file in folder.iterdir()])
    if (folder / TRITON_CONFIG).exists():
        raise StartupError(f"{folder / TRITON_CONFIG} belongs beside the versions' folders")
    own = _VersionKeys()
    if (file := folder / CONFIG).is_file():
        own = parse_config(read_text(file), _VersionKeys, file)
    said = {f"{name}/{TRITON_CONFIG}": triton.keys, f"{name}/{CONFIG}": config.keys}
    said[f"{name}/{version}/{CONFIG}"] = own
    sections = [Section(said[path], copy / path, f"--model-repository's {path}") for path in said]
    if pipeline := pipeline_spec(name, settings, sections, version):
        for file in filter(likely_formats, [folder, *folder.iterdir()]):
            raise StartupError(f"{name} is a pipeline, so it can't hold a model too, as in {file}")
        return pipeline
    written = own.model or config.keys.model or triton.file_name
    location, *others = locations_in(_model_of(folder, written, triton.suffix)).values()
    if others:
        raise StartupError(f"{folder} holds several archives; give each a model of its own")
    spec = spec_for(name, location, settings, sections)
    run = replace(spec.run, max_batch_size=triton.max_batch_size or settings.max_batch_size)
    inputs = tuple(str(tensor.name) for tensor in triton.keys.inputs or ())
    return replace(spec, run=run, version=version, reshapes=triton.reshapes, triton_inputs=inputs)


def _model_of(folder: Path, written: str | None, suffix: str) -> str:
    if written:
        path = folder / written.partition(":")[0]
        is_name = written.startswith("torchvision:") or (
            path.parent != folder and not path.exists()
        )
        return written if is_name else str(folder / written)
    # Any model file may have a config.json beside it, so that alone doesn't decide.
    if any(not isinstance(each, Hub) for each in likely_formats(folder)):
        return str(folder)
    if (folder / "model.py").is_file() and "TritonPythonModel" in read_text(folder / "model.py"):
        raise StartupError(
            "Triton's Python back end is not supported; a Preprocess class can take its code"
        )
    # Checkpoints often lie beside the model, under other names.
    named = [path for path in folder.glob("model.*") if likely_formats(path)]
    named = [path for path in named if path.suffix == suffix] or named
    if (folder / "model.py").is_file() and not named:
        raise StartupError(
            f"name the function that builds it in {CONFIG}, as model: model.py:build"
        )
    return str(named[0] if len(named) == 1 else folder)

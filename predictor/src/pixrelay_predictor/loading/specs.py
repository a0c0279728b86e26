"""Makes each model's spec from the settings. It uses no network, and imports no torch."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pixrelay.errors import StartupError, first_line
from pixrelay.model.config_file import (
    WEIGHTS_OPTIONS,
    Section,
    file_for,
    pipeline_names,
    sections_for,
)
from pixrelay.model.overrides import Overrides, read_overrides
from pixrelay.process.user_code import split_name
from pixrelay.resolver.pipelines import pipeline_in
from pixrelay.settings import DEFAULT_MODEL, ModelSettings
from pixrelay_predictor.formats import format_of, likely_formats
from pixrelay_predictor.formats.torchserve.model_store import stored_archives
from pixrelay_predictor.spec import (
    MODEL_NAME,
    ModelSpec,
    PipelineSpec,
    RunOptions,
    Weights,
    cache_folder,
)


def model_specs(settings: ModelSettings) -> list[ModelSpec]:
    """For --model, or else STORAGE_URI, or else the default model."""
    texts = settings.model or (storage_path() or DEFAULT_MODEL,)
    found = [each for text in texts for each in _named_models(text, settings.model_name)]
    if len(found) > 1 and settings.model_name:
        raise StartupError("--model-name names one model; name several with --model NAME=SPEC")
    if len(found) > 1 and settings.weights:
        raise StartupError("--weights needs exactly one --model; in --config, each has its weights")
    specs: dict[str, ModelSpec] = {}
    for name, location in found:
        if name in specs:
            raise StartupError(
                f"{specs[name].location} and {location} are both called {name!r}; "
                "name them with --model NAME=SPEC"
            )
        specs[name] = spec_for(name, location, settings, is_only_model=len(found) == 1)
    for name in specs.keys() & pipeline_names(settings):
        raise StartupError(f"{name} is a pipeline in {settings.config}, so it takes no --model")
    return list(specs.values())


def pipeline_spec(
    name: str, settings: ModelSettings, own_sections: Sequence[Section] = (), version: str = "1"
) -> PipelineSpec | None:
    """None unless the model's config defines a pipeline."""
    sections = [*sections_for(name, settings), *own_sections]
    if not (info := pipeline_in(name, sections, version)):
        return None
    _check_name(name)
    return PipelineSpec(info, file_for("preprocess", sections))


def spec_for(
    name: str,
    location: str,
    settings: ModelSettings,
    own_sections: Sequence[Section] = (),
    *,
    is_only_model: bool = False,
) -> ModelSpec:
    """`own_sections` come from the model's files in a repository, and win over --config."""
    model_format, sections = format_of(location), [*sections_for(name, settings), *own_sections]
    if (weights := _weights(sections, settings)) and not model_format.takes_weights:
        given = "--weights" if settings.weights else "the config's weights"
        raise StartupError(f"{location} holds its own weights; leave {given} out")
    overrides = Overrides()
    if not model_format.is_handler:
        overrides = read_overrides(sections, settings, is_only_model=is_only_model)
    run = RunOptions(
        settings.engine,
        settings.device,
        settings.precision,
        settings.max_batch_size,
        cache_folder(settings),
        settings.cache_limit,
    )
    hook, trial_photo = file_for("preprocess", sections), file_for("trial_photo", sections)
    return ModelSpec(
        name, location, overrides, run, weights, hook, trial_photo, is_only_model=is_only_model
    )


def locations_in(text: str) -> dict[str | None, str]:
    """Maps None to the model's location, or each name to its archive in a TorchServe store."""
    file, _, function = text.rpartition(":")
    # Paths become absolute because an archive changes the working folder.
    if file and (path := Path(file).expanduser()).is_file():
        return {None: f"{path.absolute()}:{function}"}
    if not (text and (path := Path(text).expanduser().absolute()).exists()):
        return {None: text}
    if archives := stored_archives(path):
        return {name: str(archive) for name, archive in archives.items()}
    return {None: str(_model_in(path) if path.is_dir() and not likely_formats(path) else path)}


def storage_path() -> str | None:
    uri = os.environ.get("STORAGE_URI", "").removeprefix("file://")
    return str(Path(uri).absolute()) if uri else None


def _named_models(text: str, given_name: str | None) -> Iterator[tuple[str, str]]:
    prefix, rest = split_name(text)
    if prefix is not None and given_name not in (None, prefix):
        raise StartupError(f"--model-name {given_name} contradicts --model {text}")
    if len(locations := locations_in(rest)) > 1 and prefix:
        raise StartupError(f"--model {text}: it holds several archives, which keep their own names")
    for own_name, location in locations.items():
        name = next((each for each in (prefix, given_name, own_name) if each is not None), None)
        if name is None:
            default = format_of(location).default_name(location)
            name = re.sub(r"[^\w.-]+", "-", default, flags=re.ASCII).strip(".-") or "model"
        _check_name(name)
        yield name, location


def _check_name(name: str) -> None:
    if not MODEL_NAME.fullmatch(name):
        raise StartupError(f"{name!r} can't name a model: use letters, digits, '_', '.' and '-'")


def _model_in(folder: Path) -> Path:
    """A storage initializer leaves the model inside the folder that it mounts."""
    try:
        visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise StartupError(f"can't read {folder}: {first_line(error)}") from None
    models = {path: formats[0] for path in visible if (formats := likely_formats(path))}
    found = [path for path, kind in models.items() if not kind.is_export] or [*models]
    if len(found) != 1:
        held = f"several models ({', '.join(path.name for path in found)})" if found else "no model"
        raise StartupError(f"{folder} holds {held}; choose one with --model")
    return found[0]


def _weights(sections: Sequence[Section], settings: ModelSettings) -> Weights | None:
    said: dict[str, Any] = {}
    for keys in (section.keys for section in sections):
        said |= keys.model_dump(include={"weights_key", *WEIGHTS_OPTIONS}, exclude_none=True)
    stated_key = said.pop("weights_key", None)
    key = settings.weights_key or stated_key
    if file := settings.weights or file_for("weights", sections):
        return Weights(file, key, **said)
    if key or said:
        what = "--weights-key" if key else next(iter(said))
        raise StartupError(f"{what} needs --weights, or weights in the config file")
    return None

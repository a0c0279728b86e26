"""The form of a config file, and which of its sections apply to a model."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pixrelay.errors import StartupError, quoted
from pixrelay.imaging.geometry import MAX_SIDE
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.pipelines import Pipeline
from pixrelay.model.text_files import parse_yaml, read_text
from pixrelay.settings import BoxLayout, DescriptionSettings, Scores, TaskName

FORMAT_VERSION = 1
WEIGHTS_OPTIONS = "transform_input", "batch_norm_eps"  # what a file of weights doesn't record
_RECIPE_FIELDS = f"a recipe has {', '.join(Recipe.model_fields)}"
_IN_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

RecipeKeys = dict[str, Any] | Literal["imagenet"]


def recipe_keys(written: object) -> RecipeKeys:
    """The fields' values are checked later, as they may depend on the model's own recipe."""
    if isinstance(written, str) and written.lower() == "imagenet":
        return "imagenet"
    if not isinstance(written, dict):
        raise ValueError(
            "expected imagenet, or fields such as {size: 112, mean: 0.5, std: 0.5}; "
            f"got {quoted(written)}"
        )
    for name in written:
        if name not in Recipe.model_fields:
            hint = "put a space after its colon" if ":" in str(name) else _RECIPE_FIELDS
            raise ValueError(f"{name}: unknown key; {hint}")
    return written


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class TensorKeys(_Keys):
    name: str | None = None
    dtype: str | None = None
    shape: list[int] | None = None
    sample: list[Any] | str | None = None  # a batch, or the name of a .npy file
    enforce_dtype: bool | None = None
    enforce_shape: bool | None = None


class ModelKeys(_Keys):
    task: Annotated[TaskName | None, _IN_ANY_CASE] = None
    scores: Annotated[Scores | None, _IN_ANY_CASE] = None
    labels: Any = None  # names, a map, or the name of a file
    recipe: Annotated[RecipeKeys, BeforeValidator(recipe_keys)] | None = None
    inputs: list[TensorKeys] | None = None
    outputs: list[TensorKeys] | None = None
    box_layout: Annotated[BoxLayout | None, _IN_ANY_CASE] = None
    nms_iou: Annotated[float, Field(ge=0, le=1)] | None = None
    preprocess: Path | None = None
    weights: Path | None = None
    weights_key: str | None = None
    transform_input: bool | None = None
    batch_norm_eps: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    trial_photo: Path | None = None
    tile: Annotated[int, Field(ge=0, le=MAX_SIDE)] | None = None
    overlap: Annotated[float, Field(ge=0, lt=1)] | None = None
    pipeline: Pipeline | None = None

    @property
    def tiling(self) -> dict[str, str]:
        """These keys are defaults for the options of the same names."""
        said = self.model_dump(include={"tile", "overlap"}, exclude_none=True)
        return {name: str(value) for name, value in said.items()}


class FileKeys(ModelKeys):
    version: Literal["1"] = "1"


class _Config(FileKeys):
    models: dict[str, ModelKeys] = {}


class Section(NamedTuple):
    """What one config file, or one section of it, says about a model."""

    keys: ModelKeys
    file: Path  # paths in it start from this file's folder
    origin: str = "--config"
    is_shared: bool = False  # it applies to every model of the service

    def path(self, written: Path | str) -> Path:
        return self.file.parent / Path(written).expanduser()


Keys = TypeVar("Keys", bound=FileKeys)


@cache
def read_config(path: Path) -> _Config:
    """Reads the file of --config, once for the life of the process."""
    if (config := parse_config(read_text(path), _Config, path)).pipeline:
        raise StartupError(f"{path}: a pipeline needs a name: write it under models.NAME")
    return config


def sections_for(name: str, settings: DescriptionSettings) -> list[Section]:
    """The top level of --config, and then this model's own section."""
    if not (file := settings.config):
        return []
    config = read_config(file)
    shared, own = Section(config, file, is_shared=True), config.models.get(name)
    return [shared, Section(own, file)] if own else [shared]


def section_names(settings: DescriptionSettings) -> list[str]:
    return list(read_config(settings.config).models) if settings.config else []


def pipeline_names(settings: DescriptionSettings) -> list[str]:
    sections = read_config(settings.config).models if settings.config else {}
    return [name for name, keys in sections.items() if keys.pipeline]


def check_sections(settings: DescriptionSettings, names: Sequence[str]) -> None:
    """A section under a misspelt name would otherwise be ignored."""
    for name in section_names(settings):
        if name not in names:
            raise StartupError(
                f"{settings.config}: models.{name}: no such model; there is {', '.join(names)}"
            )


def file_for(
    key: Literal["preprocess", "weights", "trial_photo"], sections: Sequence[Section]
) -> Path | None:
    """The file that the last section with this key names."""
    for section in reversed(sections):
        if written := getattr(section.keys, key):
            if not (file := section.path(written)).is_file():
                raise StartupError(f"{section.file}: {key}: there is no file {file}")
            return file
    return None


def hook_for(name: str, settings: DescriptionSettings) -> Path | None:
    """The file of the Preprocess class that --config gives this model."""
    return file_for("preprocess", sections_for(name, settings))


def has_hooks(settings: DescriptionSettings) -> bool:
    return any(hook_for(name, settings) for name in ("", *section_names(settings)))


def parse_config(text: str, kind: type[Keys], file: object) -> Keys:
    try:
        document = parse_yaml(text) or {}
        version = document.get("version", "1") if isinstance(document, dict) else "1"
        if version != str(FORMAT_VERSION):
            raise ValueError(
                f"version {version} is unknown; this release reads {FORMAT_VERSION} "
                "(it is the version of the file's format, and not of the model)"
            )
        return kind.model_validate(document)
    except ValueError as error:
        raise StartupError(f"{file}: {explain(error)}") from None


def explain(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or (
            "recipe" if error.title == Recipe.__name__ else "top level"
        )
        plainer = {"extra_forbidden": "unknown key", "model_type": "expected keys and values"}
        cause = plainer.get(first["type"], first["msg"]).removeprefix("Value error, ")
        return f"{where}: {cause}"
    return " ".join(str(error).split())

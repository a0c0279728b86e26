"""The form of a config file. config.py lays what it says over a model."""

from collections import Counter
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.labels import read_text
from pixrelay.settings import BoxLayout, Scores, TaskName

FORMAT_VERSION = 1
_IN_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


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
    recipe: dict[str, Any] | None = None
    inputs: list[TensorKeys] | None = None
    outputs: list[TensorKeys] | None = None
    box_layout: Annotated[BoxLayout | None, _IN_ANY_CASE] = None
    nms_iou: Annotated[float, Field(ge=0, le=1)] | None = None
    preprocess: Path | None = None
    weights: Path | None = None
    weights_key: str | None = None
    transform_input: bool | None = None


class FileKeys(ModelKeys):
    version: Literal["1"] = "1"


class _Config(FileKeys):
    models: dict[str, ModelKeys] = {}


class Section(NamedTuple):
    """What one place says about a model."""

    keys: ModelKeys
    file: Path  # paths in it start from this file's folder
    origin: str = "--config"

    def path(self, written: Path | str) -> Path:
        return self.file.parent / Path(written).expanduser()


Keys = TypeVar("Keys", bound=FileKeys)


@cache
def read_config(path: Path) -> _Config:
    """The file of --config, which holds for the life of the process."""
    return parse_config(read_text(path), _Config, path)


def parse_config(text: str, kind: type[Keys], file: object) -> Keys:
    import yaml  # most starts have no config file

    class Loader(yaml.SafeLoader):
        """Reads every scalar but null as text: the label `no` or `007` stays as it was written."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            keys = Counter(str(key.value) for key, _ in node.value)
            if twice := [key for key, count in keys.items() if count > 1]:
                raise yaml.MarkedYAMLError(None, None, f"{twice[0]} is set twice", node.start_mark)
            return super().construct_mapping(node, deep)

    for tag in ("bool", "int", "float", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: node.value)
    try:
        document = yaml.load(text, Loader) or {}
        version = document.get("version", "1") if isinstance(document, dict) else "1"
        if version != str(FORMAT_VERSION):
            raise ValueError(
                f"version {version} is unknown; this release reads {FORMAT_VERSION} "
                "(it is the version of the file's format, and not of the model)"
            )
        return kind.model_validate(document)
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"{file}: {explain(error)}") from None


def explain(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or (
            "recipe" if error.title == Recipe.__name__ else "top level"
        )
        plainer = {"extra_forbidden": "unknown key", "model_type": "expected keys and values"}
        return f"{where}: {plainer.get(first['type'], first['msg'])}"
    return " ".join(str(error).replace('in "<unicode string>", ', "at ").split())

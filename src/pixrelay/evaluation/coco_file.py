"""Reads a file of annotations in COCO's format."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, WrapValidator

from pixrelay.errors import StartupError, quoted
from pixrelay.model.config_file import explain
from pixrelay.model.text_files import read_text


def _whole(value: Any) -> Any:
    """Ids that went through pandas or numpy are often floats, so 1.0 is the id 1."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _or_none(value: Any, validate: Callable[[Any], Any]) -> Any:
    with suppress(ValueError):
        return validate(value)
    return None


_Id = Annotated[str, BeforeValidator(_whole)]


class _Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class Image(_Record):
    id: _Id
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class Category(_Record):
    id: _Id
    name: str


class Annotation(_Record):
    image_id: _Id
    category_id: _Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False
    # Odd details must not spoil the boxes' mAP, so they are refused only if a model needs them.
    area: Annotated[FiniteFloat | None, WrapValidator(_or_none)] = None
    segmentation: Any = None
    keypoints: Annotated[list[FiniteFloat] | Any, Field(union_mode="left_to_right")] = None


class DataSet(_Record):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation]


_Listed = TypeVar("_Listed", bound=Image | Category)


def read_coco(file: Path) -> DataSet:
    try:
        stated = DataSet.model_validate_json(read_text(file))
    except ValueError as error:
        raise StartupError(f"{file} is not in COCO's format: {explain(error)}") from None
    if orphans := {a.image_id for a in stated.annotations} - {i.id for i in stated.images}:
        raise StartupError(f"{file}: the image {quoted(min(orphans))} is not listed")
    stated.images = _once_each(stated.images, "photos", file)
    stated.categories = _once_each(stated.categories, "categories", file)
    return stated


def _once_each(entries: Sequence[_Listed], kind: str, file: Path) -> list[_Listed]:
    """Merged files may repeat an entry, which is harmless, or give its id to another."""
    by_id: dict[str, _Listed] = {}
    for each in entries:
        if by_id.setdefault(each.id, each) != each:
            raise StartupError(f"{file}: several {kind} have the id {quoted(each.id)}")
    return [*by_id.values()]

"""What the user says about one model, gathered from the flags and from config files."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pixrelay.errors import StartupError
from pixrelay.model.config_file import RecipeKeys, Section, TensorKeys, explain, recipe_keys
from pixrelay.model.contract import TensorSpec
from pixrelay.model.labels import labels_from, read_labels
from pixrelay.model.text_files import parse_yaml
from pixrelay.settings import BoxLayout, DescriptionSettings, TaskName

Fields = dict[str, Any]


@dataclass(frozen=True)
class TensorEdit:
    """One config section's changes to the tensors and the recipe. None changes nothing."""

    inputs: list[Fields] | None
    outputs: list[Fields] | None
    recipe: Fields | None
    origin: str
    source: Path | str = field(repr=False)  # the file or the flag, for messages


@dataclass(frozen=True)
class Overrides:
    """The user's settings for one model, with every file already read, so that they need no I/O.

    The repr is part of the conversion cache's key.
    """

    values: Fields = field(default_factory=dict)  # task, labels, scores, box_layout and nms_iou
    origins: dict[str, str] = field(default_factory=dict, repr=False)
    edits: tuple[TensorEdit, ...] = ()  # each applies to the result of the one before
    imagenet_origin: str = ""  # the setting that asks for ImageNet's recipe, if any does
    drops_stated_recipe: bool = False  # that setting is for this model alone, so it wins
    has_hook: bool = False  # a hook may make the tensors, so no recipe is needed
    tiling: dict[str, str] = field(default_factory=dict, repr=False)  # it needs no new conversion
    must_tile: bool = field(default=False, repr=False)  # `tile` is set for this model alone

    @property
    def task(self) -> TaskName | None:
        return self.values.get("task")

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self.values.get("labels")

    @property
    def box_layout(self) -> BoxLayout | None:
        return self.values.get("box_layout")

    @property
    def lists_outputs(self) -> bool:
        return any(edit.outputs for edit in self.edits)

    def allows(self, task: TaskName) -> bool:
        """Whether a model may get this task. If the user lists outputs, callers expect tensors."""
        return self.task == task if self.task else not self.lists_outputs


def read_overrides(
    sections: Sequence[Section], settings: DescriptionSettings, *, is_only_model: bool = True
) -> Overrides:
    """A later section wins over an earlier one, and the flags win over all of them.

    The exception is an `imagenet` that applies to several models. It is then only a fallback for
    those with no recipe of their own, since it would make the others' answers wrong.
    """
    said: list[tuple[str, Any, str]] = []  # key, value and origin
    overrides = Overrides(has_hook=any(section.keys.preprocess for section in sections))
    if any(section.keys.box_layout for section in sections):
        said.append(("task", "detection", "it has a box_layout"))
    for section in sections:
        try:
            said += [(key, value, section.origin) for key, value in _values(section).items()]
            edit = _edit(section)
        except ValueError as error:
            raise StartupError(f"{section.file}: {explain(error)}") from None
        is_own = is_only_model or not section.is_shared
        overrides = _with_edit(overrides, edit, section.keys.recipe, is_own=is_own)
        overrides = replace(
            overrides,
            tiling=overrides.tiling | section.keys.tiling,
            must_tile=overrides.must_tile or bool(is_own and section.keys.tile),
        )
    if (recipe := read_recipe_flag(settings)) is not None:
        edit = TensorEdit(None, None, None, "--recipe", "--recipe")
        overrides = _with_edit(overrides, edit, recipe, is_own=is_only_model)
    labels = settings.labels and read_labels(settings.labels)
    flags = {"task": settings.task, "scores": settings.scores, "labels": labels}
    said += [(key, value, f"--{key}") for key, value in flags.items() if value]
    values = {key: value for key, value, _ in said}
    return replace(overrides, values=values, origins={key: origin for key, _, origin in said})


def read_recipe_flag(settings: DescriptionSettings) -> RecipeKeys | None:
    if not (text := (settings.recipe or "").strip()):
        return None
    try:
        written = parse_yaml(text)
        if isinstance(written, str) and written.lower().endswith((".yaml", ".yml", ".json")):
            raise ValueError(
                "it takes no file; give that to --config, with its fields under recipe"
            )
        return recipe_keys(text if written is None else written)
    except ValueError as error:
        raise StartupError(f"--recipe: {error}") from None


def _with_edit(
    before: Overrides, edit: TensorEdit, recipe: RecipeKeys | None, *, is_own: bool
) -> Overrides:
    if not isinstance(recipe, str):
        return replace(before, edits=(*before.edits, replace(edit, recipe=recipe)))
    if not is_own:
        origin = before.imagenet_origin or edit.origin
        return replace(before, edits=(*before.edits, edit), imagenet_origin=origin)
    edits = tuple(replace(each, recipe=None) for each in (*before.edits, edit))
    return replace(before, edits=edits, imagenet_origin=edit.origin, drops_stated_recipe=True)


def _values(section: Section) -> Fields:
    keys = section.keys
    values = keys.model_dump(include={"task", "scores", "box_layout", "nms_iou"}, exclude_none=True)
    if isinstance(keys.labels, str):
        values["labels"] = read_labels(section.path(keys.labels))
    elif keys.labels is not None:
        values["labels"] = labels_from(keys.labels)
    return values


def _edit(section: Section) -> TensorEdit:
    """The section's changes to the tensors. `_with_edit` adds the recipe."""

    def tensors(role: str, written: list[TensorKeys] | None) -> list[Fields] | None:
        read = []
        for index, tensor in enumerate(written or ()):
            try:
                read.append(_tensor_fields(tensor, section))
            except (ValueError, OSError) as error:
                raise ValueError(f"{role}.{index}: {error}") from None
        return None if written is None else read

    keys = section.keys
    inputs, outputs = tensors("inputs", keys.inputs), tensors("outputs", keys.outputs)
    return TensorEdit(inputs, outputs, None, section.origin, section.file)


def _tensor_fields(tensor: TensorKeys, section: Section) -> Fields:
    fields = tensor.model_dump(exclude_none=True, exclude={"sample"})
    if isinstance(tensor.sample, str):
        if not isinstance(array := np.load(section.path(tensor.sample)), np.ndarray):
            raise ValueError(f"{tensor.sample} must hold one array, as numpy.save writes it")
        sampled = TensorSpec.from_sample(array)
        return {"dtype": sampled.dtype, "shape": sampled.shape} | fields
    if tensor.sample is not None:  # YAML numbers have no dtype, so take only the shape
        return {"shape": TensorSpec.from_sample(tensor.sample).shape} | fields
    return fields

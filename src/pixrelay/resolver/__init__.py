"""Decides how a model is served. These functions are pure.

Each trait comes from the first source that has it: the user, the model's own files, trial runs, and
then our default. Format modules read the user's task only to build the right model for it.
"""

from dataclasses import replace

from pixrelay.errors import ModelError, StartupError, redact
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec, with_names
from pixrelay.model.facts import Facts
from pixrelay.model.info import NO_REGIONS, ModelInfo
from pixrelay.model.overrides import Overrides
from pixrelay.resolver.edits import edited
from pixrelay.resolver.recipes import (
    how_to_state_one,
    recipe_for_new_task,
    with_default_recipe,
    with_imagenet,
    without_stated_recipe,
)
from pixrelay.resolver.scores import with_scores
from pixrelay.settings import TaskName
from pixrelay.tasks import TASK_CLASSES, task_of


def resolve(name: str, facts: Facts, overrides: Overrides) -> ModelInfo:
    """The model as it will be served. It must have been run, so that its outputs are known."""
    return with_tiling(_resolved(name, facts, overrides), overrides)


def with_tiling(info: ModelInfo, overrides: Overrides) -> ModelInfo:
    """A `tile` that several models share applies to the detectors among them that can use it."""
    if info.task == "detection" and info.takes_regions:
        return replace(info, tiling={**info.tiling, **overrides.tiling})
    if overrides.must_tile and info.task == "detection":
        raise StartupError(f"for tile, a detector {NO_REGIONS}")
    if overrides.must_tile:
        raise StartupError(f"tile needs a detector, and this model's task is {info.task}")
    return info


def _resolved(name: str, facts: Facts, overrides: Overrides) -> ModelInfo:
    model, stated_task = resolve_task(facts, overrides), _stated_task(facts, overrides)
    if not (model.recipe_problem or model.has_unknown_levels):
        return _fitted(name, model)
    if facts.observed.recognises_sample and not model.recipe_problem:
        evidence = "it recognises the sample photo under ImageNet's recipe"
        return _fitted(name, model.noting(recipe=evidence))
    problem = model.recipe_problem or "the model neither states nor shows how to prepare a photo"
    # A model with labels or a task is meant for photos, so it must not start without a recipe.
    is_for_photos = model.labels or stated_task not in (None, "raw")
    if is_for_photos and not (model.has_stated_inputs or overrides.has_hook):
        _fitted(name, model)  # its error comes first: stating a box_layout may supply a recipe
        raise StartupError(f"{problem}. {_state_a_recipe(model)}")
    model = replace(model, recipe=None, task=model.task if is_for_photos else "raw")
    return _fitted(name, model.noting(recipe=f"photos are refused, as {problem}"))


def resolve_task(facts: Facts, overrides: Overrides) -> Facts:
    """The part of `resolve` that settles the task and the labels, but not yet the recipe."""
    model, observed = resolve_inputs(facts, overrides), facts.observed.outputs
    if not overrides.labels and (problem := task_of(model).label_problem(model, observed)):
        facts = facts.decided(f"its own are left out, as {problem}", labels=None)
        model = resolve_inputs(facts, overrides)
    if _stated_task(facts, overrides):
        return model
    return with_defaults(overridden(facts, overrides, _shown_task(model, overrides)))


def resolve_inputs(facts: Facts, overrides: Overrides) -> Facts:
    """The part of `resolve` that a first run of the model needs. The recipe may be a guess."""
    return with_defaults(overridden(facts, overrides))


def overridden(facts: Facts, overrides: Overrides, shown: TaskName | None = None) -> Facts:
    """Applies the user's settings, but no defaults. `shown` is the task that the outputs imply."""
    if overrides.drops_stated_recipe:
        facts = without_stated_recipe(facts, overrides.imagenet_origin)
    model = replace(facts, **overrides.values).noting(**overrides.origins)
    if not _stated_task(facts, overrides):
        task = shown or ("classification" if model.labels else "raw")
        model = model.decided(TASK_CLASSES[task].evidence, task=task)
    _check_conflicts(facts, model)
    if task_of(model).is_spatial and not task_of(facts).is_spatial:
        model = replace(model, recipe=recipe_for_new_task(facts, model))
    for edit in overrides.edits:
        model = edited(model, edit)
    return with_imagenet(model, overrides.imagenet_origin) if overrides.imagenet_origin else model


def with_defaults(model: Facts) -> Facts:
    if model.recipe_problem and not model.inputs:
        raise StartupError(f"{model.recipe_problem}. {_state_a_recipe(model)}")
    if not model.recipe:
        model = with_default_recipe(model)
    inputs = model.inputs or (TensorSpec("FP32", (-1, *(model.recipe or Recipe()).free_shape)),)
    inputs, outputs = with_names(inputs, "input"), with_names(model.outputs, "output")
    return replace(model, inputs=inputs, outputs=outputs)


def _fitted(name: str, model: Facts) -> ModelInfo:
    task, observed = model.task or "raw", model.observed
    info = ModelInfo(
        name,
        task,
        recipe_problem=redact(model.recipe_problem),  # callers see it
        has_built_in_labels=model.has_built_in_labels,
        **model.traits(),
    )
    try:
        info = task_of(info).fit(info, observed.outputs)
        if task not in ("embedding", "raw") or len(info.outputs) != 1:
            info = replace(info, text_tower=None)  # texts need a model that answers with a vector
        return with_scores(info, observed)
    except ModelError as error:
        raise StartupError(str(error)) from None


def _state_a_recipe(model: Facts) -> str:
    return (
        f"{how_to_state_one(model)}. If it is sent only tensors, as by a transformer's hook, "
        "state its inputs in a file for --config"
    )


def _stated_task(facts: Facts, overrides: Overrides) -> TaskName | None:
    """The user's task, else the model's. New labels reset the model's, unless it is spatial."""
    is_reopened = overrides.labels and not task_of(facts).is_spatial
    return overrides.task or (None if is_reopened else facts.task)


def _shown_task(model: Facts, overrides: Overrides) -> TaskName:
    for name, task in TASK_CLASSES.items():
        # A classifier keeps its outputs, so listing them doesn't rule it out.
        may_have_it = overrides.allows(name) or not task.drops_outputs
        if may_have_it and task.recognises(model, model.observed.outputs):
            return name
    return "raw"


def _check_conflicts(facts: Facts, model: Facts) -> None:
    if facts.has_built_in_labels and model.labels != facts.labels:
        raise StartupError(
            "its labels are encoded in it; give new ones to what loads the original model, "
            "or to pixrelay optimize"
        )
    if model.task != facts.task:
        scores_classes = facts.has_classifier_head or facts.labels or facts.task == "classification"
        if scores_classes and task_of(model).wants_features:
            raise StartupError(
                f"the model gives the scores of classes, which are no {model.task}; give --task "
                f"{model.task} to what loads or optimizes the original model, or take its head off"
            )
    elif facts.box_layout and facts.labels and model.labels:  # box outputs may hide the class count
        counts = len(model.labels), len(facts.labels)
        if counts[0] != counts[1]:
            raise StartupError("there are {} labels, but the model has {} classes".format(*counts))

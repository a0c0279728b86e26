"""Reads an export's sidecars: the config files beside it, such as those that Optimum writes."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from pixrelay.errors import StartupError, first_line
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.text_files import read_json
from pixrelay.process.optional import how_to_install
from pixrelay.resolver.doubted_levels import with_doubted_levels
from pixrelay.resolver.recipes import default_recipe, recipe_fits, recipe_for_new_inputs
from pixrelay.settings import BoxLayout
from pixrelay.tensors import FLOATS
from pixrelay_predictor.formats.hub import timm_config
from pixrelay_predictor.formats.hub.files import CONFIG, PROCESSORS, labels_in, with_scores_in
from pixrelay_predictor.formats.hub.sentence_files import MODULES
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec
from pixrelay_predictor.storage import sidecars_of

_FEATURES = {"last_hidden_state", "pooler_output", "image_embeds", "sentence_embedding"}


def files_beside(path: Path) -> tuple[Path, ...]:
    """The sidecars that exist, the nearest first."""
    places = sidecars_of(Path(os.path.normpath(path)))  # for a link, its own folder counts
    return tuple(place for place in places if place.is_file())


def described_by_files(
    facts: Facts, spec: ModelSpec, outputs: Collection[str] = ()
) -> Facts | None:
    """Adds what the sidecars say to `facts`. Returns None if none describes the model.

    `facts` already has a recipe if the model was seen to preprocess photos itself. `outputs` are
    the export's output names, if it has any.
    """
    files = {file.name: file for file in reversed(files_beside(Path(spec.location)))}
    config = _config_in(files.get(CONFIG))
    is_for_images = len(facts.inputs) < 2 and all(len(s.shape) in (3, 4) for s in facts.inputs)
    lacks_steps = MODULES in files and "sentence_embedding" not in outputs
    if is_for_images and lacks_steps and spec.overrides.allows("embedding"):
        raise StartupError(
            f"the {MODULES} beside it lists steps of sentence-transformers that the export lacks. "
            "Serve the folder of the original model, or the export's own tensors with --task raw"
        )
    processor = next((files[name] for name in PROCESSORS if name in files), None)
    if not (processor or config):
        return _without_its_processor(facts, spec)
    file = files[CONFIG] if "architecture" in config or not processor else processor
    if not is_for_images:
        problem = f"the {file.name} beside it can be followed only for a model of one image input"
        return replace(facts, recipe_problem=problem)
    facts = _with_recipe(facts, spec, file, config)
    has_head = "logits" in outputs or not _FEATURES.intersection(outputs)
    return _with_head(facts, spec, config, processor) if has_head else facts


def described_module(model: TorchModel, spec: ModelSpec, device: str) -> TorchModel:
    """`described_by_files` for a saved torch graph. A recipe in the model's own file wins."""
    if model.facts.recipe or not files_beside(Path(spec.location)):
        return model
    facts = described_by_files(_with_own_steps(model, device), spec)
    return replace(model, facts=facts) if facts else model


def _with_own_steps(model: TorchModel, device: str) -> Facts:
    import torch

    from pixrelay_predictor.analysis.torch_preprocessing import with_own_preprocessing

    facts = model.facts
    (image, *_) = facts.inputs or (TensorSpec("FP32", (-1, 3, -1, -1)),)
    if not (recipe := default_recipe(facts)) or image.dtype != "FP32":
        return facts
    (shape, *_) = model.example_shapes or ((1, *recipe.shape),)
    example = torch.zeros(shape, device=device)
    return with_own_preprocessing(facts, recipe, image, model.module, example)


def _config_in(file: Path | None) -> dict[str, Any]:
    """Empty unless timm or transformers wrote it. Training scripts also write a config.json."""
    try:
        config = read_json(file) if file else {}
    except StartupError:  # neither library could read it
        return {}
    is_timm = (
        "architecture" in config
        and {"input_size", "mean", "std"} <= timm_config.flattened(config).keys()
    )
    if is_timm:
        return config
    is_transformers = "model_type" in config and (
        {"architectures", "transformers_version", "id2label"} & config.keys()
    )
    return {k: v for k, v in config.items() if k != "architecture"} if is_transformers else {}


def _without_its_processor(facts: Facts, spec: ModelSpec) -> Facts | None:
    """Flags a transformers export with no sidecars, as most don't use ImageNet's normalisation."""
    if facts.recipe or [each.name for each in facts.inputs] != ["pixel_values"]:
        return None
    problem = (
        "its input is pixel_values, as in the exports of transformers, and the "
        f"{PROCESSORS[0]} that has its recipe does not lie beside it"
    )
    return with_doubted_levels(facts, spec.overrides, problem)


def _with_recipe(facts: Facts, spec: ModelSpec, file: Path, config: dict[str, Any]) -> Facts:
    def doubted(reason: str) -> Facts:
        problem = f"the {file.name} beside it can't be followed, as {reason}"
        return with_doubted_levels(facts, spec.overrides, problem)

    if "architecture" not in config and file.name == CONFIG:
        return doubted(f"there is no {PROCESSORS[0]}")
    try:
        recipe, problem = _recipe_in(file, config)
    except Exception as error:  # transformers raises many kinds
        return doubted(how_to_install(error) or first_line(error))
    normalises = any(recipe.mean) or {*recipe.std} != {1}
    takes_bytes = any(each.dtype not in FLOATS for each in facts.inputs)
    if takes_bytes or (facts.recipe and (normalises or facts.recipe.scale > recipe.scale)):
        return doubted("the model also prepares photos by itself")
    if recipe.mode == "corner" and not problem:
        problem = f"the {file.name} beside it pads photos, and no mask shows the model where"
    if facts.inputs and not recipe_fits(recipe, facts.inputs[0]):
        made, taken = list(recipe.free_shape), facts.inputs[0]
        problem = f"the {file.name} beside it makes {made}, but the model takes {taken}"
        recipe = recipe_for_new_inputs(recipe, facts.inputs) or recipe  # keep its normalisation
    facts = replace(facts, recipe_problem=facts.recipe_problem or problem, has_unknown_levels=False)
    return facts.decided(f"the {file.name} beside it", recipe=recipe)


def _recipe_in(file: Path, config: dict[str, Any]) -> tuple[Recipe, str]:
    if file.name == CONFIG:
        return timm_config.recipe_of(timm_config.flattened(config)), ""
    from pixrelay_predictor.formats.hub.processors import recipe_of

    return recipe_of(file.parent, config.get("num_channels", 3))


def _with_head(
    facts: Facts, spec: ModelSpec, config: dict[str, Any], processor: Path | None
) -> Facts:
    """Adds the labels, the scores and the task of the model that the config describes."""
    origin, kind = f"the {CONFIG} beside it", str(config.get("architectures"))
    if "architecture" in config:
        # timm's exports don't name their outputs, so only the user can say that it has no head.
        labels = (
            None if spec.wants_features else timm_config.labels_of(timm_config.flattened(config))
        )
        return with_scores_in(config, facts.decided(origin, labels=labels)) if labels else facts
    names = config.get("id2label") or {}
    labels = labels_in(names, len(names)) or None
    if "ForImageClassification" in kind:
        if len(names) == 1:
            facts = facts.decided("as in its pipeline", scores="sigmoid")
        return with_scores_in(config, facts.decided(origin, labels=labels))
    if "ForSemanticSegmentation" in kind and spec.overrides.allows("segmentation"):
        return facts.decided(origin, labels=labels, task="segmentation")
    if "ForObjectDetection" in kind and spec.overrides.allows("detection"):
        if layout := processor and _box_layout(processor, len(names) or 2):
            facts = facts.decided("as its image processor reads them", box_layout=layout)
        elif not spec.overrides.box_layout:
            if spec.overrides.task:
                raise StartupError(
                    f"the files beside it don't show how {kind} makes its boxes; state its "
                    "box_layout in --config, or use --task raw and a hook"
                )
            return facts
        return facts.decided(origin, labels=labels, task="detection")
    return facts


def _box_layout(processor: Path, classes: int) -> BoxLayout | None:
    """`box_layout_of` reads only the shapes of a model's outputs, so a stand-in will do."""
    try:
        import torch
        from transformers.utils.generic import ModelOutput

        from pixrelay_predictor.formats.hub.detectors import box_layout_of
        from pixrelay_predictor.formats.hub.processors import processor_in

        def stand_in(**_: object) -> Any:
            logits, boxes = torch.zeros(1, 300, classes + 1), torch.zeros(1, 300, 4)
            return ModelOutput(logits=logits, pred_boxes=boxes)  # type: ignore[no-untyped-call]

        return box_layout_of(stand_in, processor_in(processor.parent), (1,))
    except Exception:  # transformers is missing, or this processor reads other outputs too
        return None

"""Hugging Face transformers vision models, with the recipe of their image processor."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import transformers

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.info import ModelInfo
from pixrelay.model.labels import labels_by_key
from pixrelay_predictor.formats import TorchModel
from pixrelay_predictor.formats.hub import Repository
from pixrelay_predictor.formats.processors import processor_in, recipe_of
from pixrelay_predictor.formats.transformers_detectors import box_layout_of
from pixrelay_predictor.formats.two_towers import TEMPLATE, ZeroShot, image_features
from pixrelay_predictor.sources import ModelSource

# For each of these tasks, what its models are called, and the outputs that it reads.
_SPATIAL: dict[str, tuple[str, tuple[str, ...]]] = {
    "detection": ("ForObjectDetection", ("logits", "pred_boxes")),
    "segmentation": ("ForSemanticSegmentation", ("logits",)),
}


class Vision(torch.nn.Module):
    """Gives a classifier's logits, a two-tower model's embedding, or its named tensors."""

    def __init__(self, model: Any, is_classifier: bool, names: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.model = model
        self.is_classifier = is_classifier
        self.names = names  # empty: all

    def forward(self, images: torch.Tensor) -> Any:
        if self.is_classifier:
            outputs = self.model(pixel_values=images)
            return outputs.logits if "logits" in outputs else outputs[0]
        if hasattr(self.model, "get_image_features"):
            return {"image_embeds": image_features(self.model, images)}
        outputs = self.model(pixel_values=images)
        names = self.names or outputs
        return {name: outputs[name] for name in names if isinstance(outputs[name], torch.Tensor)}


def load_transformers(source: ModelSource, repository: Repository) -> TorchModel:
    if source.weights:
        raise StartupError("--weights does not apply to transformers; use save_pretrained's folder")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    model = _model(repository)
    is_classifier = "ForImageClassification" in type(model).__name__
    head, served = _SPATIAL.get(source.task, ("", ()))
    if head not in type(model).__name__:
        raise StartupError(f"--task {source.task} needs a model {head}, not {type(model).__name__}")
    labels = None
    if is_classifier and source.embeds:
        if not hasattr(model, "classifier") or hasattr(model, "classifier_distill"):
            raise StartupError(f"{type(model).__name__} has no one head to take off; use FILE.py")
        model.classifier = torch.nn.Identity()
    elif is_classifier or served:
        labels = labels_by_key(model.config.id2label, model.config.num_labels)
        if len(labels) == 1000 and labels[0].startswith("tench,"):  # ImageNet's lists of synonyms
            labels = tuple(label.partition(",")[0] for label in labels)
    recipe, problem = recipe_of(repository.folder, getattr(model.config, "num_channels", 3))
    stated = ModelInfo(source.name, recipe=recipe, labels=labels, recipe_problem=problem)
    if recipe:
        stated = stated.noting(recipe="its image processor")
    if repository.texts and hasattr(model, "get_text_features"):
        zero_shot = ZeroShot(model, repository.folder, repository.texts).eval()
        shape = recipe.shape if recipe else (3, *[model.config.vision_config.image_size] * 2)
        zero_shot.check(torch.linspace(-2, 2, math.prod(shape)).view(1, *shape))
        stated = stated.decided("as in its pipeline", scores=zero_shot.scores)
        stated = stated.decided("--labels", labels=repository.texts).noting(texts=TEMPLATE)
        return TorchModel(zero_shot, stated)
    if served:
        stated = replace(stated, task=source.task)
    elif labels:
        stated = repository.with_its_scores(stated)
    if source.task == "detection":
        shape = (recipe or Recipe(mode="fit")).sample_shape
        layout = box_layout_of(model, processor_in(repository.folder), shape)
        stated = stated.decided("as its image processor reads them", box_layout=layout)
    is_detector = "ForObjectDetection" in type(model).__name__
    module = Vision(model, is_classifier, served).eval()
    return TorchModel(module, stated, reads_only_to_skip=is_detector)


def _model(repository: Repository) -> Any:
    name = (repository.config.get("architectures") or [""])[0]
    known = getattr(transformers, name, None) if name else None
    if not known:  # a trainer's subclass, say for another loss. The pipeline goes by `model_type`
        with suppress(ValueError):  # this type has no classifier
            model, report = _loaded(transformers.AutoModelForImageClassification, repository)
            if not (report["missing_keys"] or report["unexpected_keys"]):
                return model
    model, report = _loaded(known or transformers.AutoModel, repository)
    built = type(model).__name__
    if name and not known and (unused := sorted(report["unexpected_keys"])):
        raise StartupError(
            f"transformers has no {name}, and its {built} would leave out {unused[0]}; "
            "build the model in FILE.py, or export it"
        )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise StartupError(f"the weights lack {len(missing)} of {built}'s: {missing[0]}")
    return model


def _loaded(builder: Any, repository: Repository) -> Any:
    return builder.from_pretrained(
        repository.folder,
        dtype=torch.float32,
        weights_only=True,
        output_loading_info=True,
        local_files_only=True,
        trust_remote_code=False,
    )
